package client

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/link/udp"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/setup"
	"github.com/xroce/xroce/maps"
)

// Open asks the agent of an interface in the calling thread's network namespace
// for a context. The name "" picks the only interface that has an agent.
func Open(iface string) (driver.Context, error) {
	session, err := Dial(iface, protocol.ContextSession)
	if err != nil {
		return driver.Context{}, err
	}
	return OpenOn(session)
}

// OpenOn asks for a context in a ContextSession, and takes the session.
func OpenOn(session *Session) (driver.Context, error) {
	// The responder will need it, and the agent should judge the cgroup's room with it taken.
	if _, err := setup.SharedSpec(); err != nil {
		session.Close()
		return driver.Context{}, err
	}
	c := newControl(session)
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	grant, files, err := protocol.OpenContext.CallForFiles(ctx, session.Conn, protocol.OpenRequest{Layout: maps.LayoutVersion})
	if err != nil {
		c.hangUp()
		return driver.Context{}, session.Explain(err)
	}
	shared, err := c.openShared(grant.Slot)
	if err != nil {
		ipc.CloseFiles(files)
		c.hangUp()
		return driver.Context{}, err
	}
	opened, release, err := assemble(grant, c.Port().Index, files)
	if err != nil {
		c.hangUp()
		return driver.Context{}, errors.Join(fmt.Errorf("open a context on %s: %w", grant.Name, err), shared.Close())
	}
	opened.Shared = shared
	c.claim = protocol.Claim{Slot: grant.Slot, Secret: grant.Secret}
	opened.Control = heldControl{Control: c, release: sync.OnceValue(release)}
	opened.Prober = newProber(c)
	opened.Name = grant.Name
	go c.followAgents(c.alive)
	return opened, nil
}

// heldControl lets go of what else a context holds, when it is given back.
type heldControl struct {
	driver.Control
	release func() error
}

func (c heldControl) Close() error { return errors.Join(c.release(), c.Control.Close()) }

// assemble takes the files, and closes them if it fails. release frees what is no part
// of the driver.Context.
func assemble(grant protocol.Grant, index int, files []*os.File) (_ driver.Context, release func() error, _ error) {
	own := protocol.HookedFiles
	if grant.Transmit == protocol.UDPSocket {
		own = protocol.SocketFiles
	}
	if len(files) != own+maps.FileCount {
		ipc.CloseFiles(files)
		return driver.Context{}, nil, fmt.Errorf("the agent sent %d descriptors, not %d", len(files), own+maps.FileCount)
	}
	shared, err := maps.FilesFrom(files[own:])
	var state *maps.State
	if err == nil {
		state, err = maps.Open(grant.Slot, shared)
	}
	if err != nil {
		ipc.CloseFiles(files)
		return driver.Context{}, nil, err
	}
	if grant.Transmit == protocol.UDPSocket {
		return assembleSockets(state, index, files[0], files[1])
	}
	wire, err := newWire(grant.Transmit, files[0], state)
	if err != nil {
		ipc.CloseFiles(files[:own])
		return driver.Context{}, nil, errors.Join(err, state.Close())
	}
	liveness, err := maps.HoldLiveness(shared)
	if err != nil {
		ipc.CloseFiles(files[1:own])
		return driver.Context{}, nil, errors.Join(err, wire.Close(), state.Close())
	}
	return driver.Context{
		State: state, Wire: wire, Local: link.NewLocal(files[1], maps.NewTicket(grant.Slot, grant.Secret)),
		Trains: link.NewTrains(files[2], grant.Trains), Steered: udp.NewSteered(files[3], state.Inbox.Steering()),
	}, liveness.Close, nil
}

func newWire(how protocol.Transmit, socket *os.File, state *maps.State) (link.Link, error) {
	if how == protocol.PacketSocket {
		return link.NewPacket(socket), nil
	}
	return link.NewXSK(socket, state.FirstSegment()[:maps.FrameAreaSize])
}
