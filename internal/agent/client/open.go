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
	"github.com/xroce/xroce/internal/link/busypoll"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/maps"
)

// Open asks the agent of an interface in the calling thread's network namespace
// for a context. The name "" picks the only interface that has an agent.
func Open(iface string) (driver.Context, error) {
	session, err := Dial(iface, protocol.ContextSession)
	if err != nil {
		return driver.Context{}, err
	}
	opened, err := OpenOn(session)
	if err != nil {
		return opened, err
	}
	if poller, err := busypoll.Open(); err == nil { // without it, streams are only slower
		opened.Poller = poller
	}
	return opened, nil
}

// OpenOn asks for a context in a ContextSession, and takes the session.
func OpenOn(session *Session) (driver.Context, error) {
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
	opened, liveness, err := assemble(grant, files)
	if err != nil {
		c.hangUp()
		return driver.Context{}, errors.Join(fmt.Errorf("open a context on %s: %w", grant.Name, err), shared.Close())
	}
	opened.Shared = shared
	c.claim = protocol.Claim{Slot: grant.Slot, Secret: grant.Secret}
	opened.Control = heldControl{Control: c, release: sync.OnceValue(liveness.Close)}
	go c.followAgents(c.alive)
	return opened, nil
}

// heldControl keeps a context alive in the responder's eyes until it is given back.
type heldControl struct {
	driver.Control
	release func() error
}

func (c heldControl) Close() error { return errors.Join(c.release(), c.Control.Close()) }

// assemble takes the files, and closes them if it fails.
func assemble(grant protocol.Grant, files []*os.File) (driver.Context, *maps.Liveness, error) {
	if len(files) != 2+maps.FileCount {
		ipc.CloseFiles(files)
		return driver.Context{}, nil, fmt.Errorf("the agent sent %d descriptors, not %d", len(files), 2+maps.FileCount)
	}
	socket, program := files[0], files[1]
	shared, err := maps.FilesFrom(files[2:])
	var state *maps.State
	if err == nil {
		state, err = maps.Open(grant.Slot, shared)
	}
	if err != nil {
		ipc.CloseFiles(files)
		return driver.Context{}, nil, err
	}
	wire, err := newWire(grant.Transmit, socket, state)
	if err != nil {
		return driver.Context{}, nil, errors.Join(err, state.Close(), socket.Close(), program.Close())
	}
	liveness, err := maps.HoldLiveness(shared)
	if err != nil {
		return driver.Context{}, nil, errors.Join(err, wire.Close(), state.Close(), program.Close())
	}
	local := link.NewLocal(program, maps.NewTicket(grant.Slot, grant.Secret))
	return driver.Context{Name: grant.Name, State: state, Wire: wire, Local: local}, liveness, nil
}

func newWire(how protocol.Transmit, socket *os.File, state *maps.State) (link.Link, error) {
	if how == protocol.PacketSocket {
		return link.NewPacket(socket), nil
	}
	return link.NewXSK(socket, state.FirstSegment()[:maps.FrameAreaSize])
}
