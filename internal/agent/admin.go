package agent

import (
	"cmp"
	"context"
	"fmt"
	"os"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

func startAdminSession(a *Agent, p *peer) func() {
	protocol.GetStatus.Handle(p.conn, func(context.Context, ipc.None) (protocol.Status, error) {
		return a.Status(), nil
	})
	protocol.GetCounters.Handle(p.conn, func(context.Context, ipc.None) (map[string]uint64, error) {
		return a.Counters()
	})
	protocol.Detach.Handle(p.conn, func(_ context.Context, request protocol.DetachRequest) (ipc.None, error) {
		if !p.Privileged() {
			return ipc.None{}, fmt.Errorf("only root may detach xroce from %s; use sudo", a.name())
		}
		return ipc.None{}, a.detach(p, request.Force)
	})
	protocol.HandOver.HandleWithFiles(p.conn, func(_ context.Context, build protocol.Build) (ipc.None, []*os.File, error) {
		listener, err := a.handOver(p, build)
		return ipc.None{}, []*os.File{listener}, err
	})
	return a.serveInspection(p)
}

// Counters returns the device's counters, which include those of contexts that
// have closed. It must not be called after Close.
func (a *Agent) Counters() (map[string]uint64, error) { return a.backend.counters() }

// Status describes the device. It must not be called after Close.
func (a *Agent) Status() protocol.Status {
	a.warn("cannot read the interface's configuration", a.network.Refresh())
	status := a.commonStatus()
	a.backend.describe(&status)
	return status
}

// IdleStatus describes the device that an agent would make of an interface on demand.
func IdleStatus(name string) (protocol.Status, error) {
	iface, err := client.FindInterface(name)
	if err != nil {
		return protocol.Status{}, err
	}
	a := &Agent{index: iface.Index}
	if a.config, err = (Config{OnDemand: true}).withDefaults(); err != nil {
		return protocol.Status{}, err
	}
	if a.state, err = hostnet.ReadStateForSockets(iface.Index); err != nil {
		return protocol.Status{}, err
	}
	a.updatePort()
	status := a.commonStatus()
	status.AgentPID = 0
	describeSockets(&status, a.config)
	return status, nil
}

// IdleCounters returns the counters of that device.
func IdleCounters() (map[string]uint64, error) { return new(counts).byName() }

func (a *Agent) commonStatus() protocol.Status {
	a.mu.Lock()
	defer a.mu.Unlock()
	port := a.port
	status := protocol.Status{
		Interface:     a.state.Name,
		Index:         a.index,
		AgentPID:      os.Getpid(),
		SupervisorPID: a.config.Supervision.livingPID(),
		Log:           a.config.Supervision.Log,
		Group:         a.config.Group,
		Up:            port.Up,
		MAC:           port.MAC.String(),
		LinkMTU:       port.LinkMTU,
		PathMTU:       wire.MTUForLink(port.LinkMTU),
		Addresses:     []protocol.AddressStatus{},
		PKeys:         port.PKeys,
		Congestion:    cmp.Or(port.Congestion, "default"),
		Paths:         max(port.Paths, 1),
		Contexts:      a.contexts(),
	}
	for gid, addr := range port.Addresses {
		if addr.IsValid() {
			status.Addresses = append(status.Addresses, protocol.AddressStatus{GID: gid, Address: addr, VLAN: a.state.VLANs[addr]})
		}
	}
	return status
}

// contexts needs a.mu.
func (a *Agent) contexts() []protocol.ContextStatus {
	contexts := []protocol.ContextStatus{}
	for _, t := range a.sortedTenants() {
		if t.peer.own || t.transmit == "" {
			continue
		}
		status := protocol.ContextStatus{
			Slot: t.slot, PID: t.peer.PID, UID: t.peer.UID, Command: t.command,
			Transmit: t.transmit, DeviceMemory: maps.FirstSegmentSize, Memory: t.memory,
		}
		for _, block := range t.context.Segments() {
			status.DeviceMemory += block.Size
		}
		if t.queue != noQueue {
			status.Queue = new(t.queue)
		}
		contexts = append(contexts, status)
	}
	return contexts
}

func (a *Agent) detach(p *peer, force bool) error {
	if err := a.stopUnlessUsed(p, force); err != nil {
		return err
	}
	<-a.released
	return a.releaseErr
}

func (a *Agent) stopUnlessUsed(p *peer, force bool) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	var users []holder
	for _, t := range a.sortedTenants() {
		if !force && !t.peer.own && t.alive.Err() == nil {
			users = append(users, holder{command: t.command, pid: t.peer.PID, process: t.peer.process})
		}
	}
	if len(users) > 0 {
		return inUse(a.state.Name, users)
	}
	return a.stopFor(p)
}

// stopFor stops the agent for a peer that then waits for a.released. It needs a.mu.
func (a *Agent) stopFor(p *peer) error {
	if a.stopped {
		return fmt.Errorf("the agent of %s is stopping already; try again", a.state.Name)
	}
	a.stopper = p
	a.stopLocked(nil)
	return nil
}
