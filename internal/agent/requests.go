package agent

import (
	"context"
	"fmt"
	"net/netip"
	"os"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/setup"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

// handleRequests serves an open context. Nothing that arrives is trusted.
func (t *tenant) handleRequests() {
	conn := t.peer.conn
	protocol.CloseContext.Handle(conn, func(context.Context, ipc.None) (ipc.None, error) {
		t.reclaim()
		return ipc.None{}, nil
	})
	protocol.Resolve.Handle(conn, func(_ context.Context, ends driver.Ends) (route protocol.Route, err error) {
		err = t.whileAlive(func() error {
			found, err := t.agent.resolve(t.alive, t.routes, ends)
			route = protocol.Route(found)
			return err
		})
		return route, err
	})
	protocol.Forget.Handle(conn, func(r protocol.Release) { t.routes.Forget(r.Ends, r.Count) })
	protocol.Suspect.Handle(conn, t.routes.Suspect)
	t.agent.serveProbes(t.peer)
	protocol.AddSegment.HandleWithFiles(conn, func(_ context.Context, r protocol.SegmentRequest) (_ ipc.None, files []*os.File, err error) {
		err = t.inTurn(func() error {
			file, err := t.addSegment(r.Segment, r.Size)
			files = []*os.File{file}
			return err
		})
		return ipc.None{}, files, err
	})
	protocol.Meet.HandleWithFiles(conn, t.meet)
	handle(t, protocol.RemoveSegment, t.removeSegment)
	handle(t, protocol.Join, func(m protocol.Membership) error {
		if err := t.agent.backend.reachesNetwork(); err != nil {
			return err
		}
		return t.changeGroup(m, t.agent.groups.join)
	})
	handle(t, protocol.Leave, func(m protocol.Membership) error { return t.changeGroup(m, t.agent.groups.leave) })
}

// resolve is routes.Resolve for a peer that the backend can reach.
func (a *Agent) resolve(ctx context.Context, routes *hostnet.Follower, ends driver.Ends) (hostnet.Route, error) {
	route, err := routes.Resolve(ctx, ends)
	if err != nil || route.Loopback {
		return route, err
	}
	if err := a.backend.reachesNetwork(); err != nil {
		routes.Forget(route.Ends, 1)
		return hostnet.Route{}, fmt.Errorf("%s is unreachable: %w", route.Peer, err)
	}
	return route, nil
}

func handle[Request any](t *tenant, method ipc.Method[Request, ipc.None], serve func(Request) error) {
	method.Handle(t.peer.conn, func(_ context.Context, request Request) (ipc.None, error) {
		return ipc.None{}, t.inTurn(func() error { return serve(request) })
	})
}

// whileAlive runs f unless the context is closing, and keeps it from being reclaimed meanwhile.
func (t *tenant) whileAlive(f func() error) error {
	t.busy.RLock()
	defer t.busy.RUnlock()
	if t.alive.Err() != nil {
		return errContextClosed
	}
	return f()
}

// inTurn is whileAlive for one request at a time. Each can take seconds, so those
// that still wait when the context starts to close are not served.
func (t *tenant) inTurn(f func() error) error {
	t.turn.Lock()
	defer t.turn.Unlock()
	return t.whileAlive(f)
}

func (t *tenant) addSegment(segment maps.Segment, size int) (file *os.File, err error) {
	if err := setup.CheckSegmentSize(size); err != nil {
		return nil, err
	}
	cost := loader.SegmentCost(size)
	if err := t.agent.charge(t, cost); err != nil {
		return nil, err
	}
	err = t.allocate(cost, func(maker loader.MapMaker) (err error) {
		file, err = t.context.AddSegmentBy(maker, segment, size)
		return err
	})
	if err != nil {
		t.agent.refund(t, loader.Block{Cost: cost})
	}
	return file, err
}

func (t *tenant) removeSegment(segment maps.Segment) error {
	block := t.context.Segments()[segment]
	if err := t.context.RemoveSegment(segment); err != nil {
		return err
	}
	t.agent.refund(t, block)
	t.agent.admission.Freed()
	return nil
}

func (t *tenant) changeGroup(m protocol.Membership, change func(netip.Addr, wire.QPN) error) error {
	if maps.SlotOf(m.QPN) != t.slot {
		return fmt.Errorf("QP %#x belongs to another context", uint32(m.QPN))
	}
	return change(m.Group.Unmap().WithZone(""), m.QPN)
}
