package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/xroce/xroce/internal/agent/describe"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/maps"
)

// inspection is what the peers that look inside a device share.
type inspection struct {
	// listing is held while a context is mapped, so that many callers cost the memory of one.
	// It is taken after a tenant's busy.
	listing sync.Mutex
	// failures are those of contexts that have closed. listing guards them.
	failures []protocol.QPFailure

	captureMu    sync.Mutex
	capturer     *peer
	missedBefore uint64
}

// serveInspection adds to an admin session. The result runs when that ends.
func (a *Agent) serveInspection(p *peer) (end func()) {
	handleList(a, p, protocol.GetQPs, describe.Context.ListQPs)
	handleList(a, p, protocol.GetMRs, describe.Context.ListMRs)
	protocol.GetFailures.Handle(p.conn, func(context.Context, ipc.None) ([]protocol.QPFailure, error) { return a.failures(), nil })
	protocol.StartCapture.HandleWithFiles(p.conn, func(context.Context, ipc.None) (ipc.None, []*os.File, error) {
		ring, err := a.startCapture(p)
		return ipc.None{}, []*os.File{ring}, err
	})
	protocol.StopCapture.Handle(p.conn, func(context.Context, ipc.None) (uint64, error) { return a.stopCapture(p) })
	return func() {
		_, err := a.stopCapture(p)
		a.warn("cannot stop a capture", err)
	}
}

// handleList answers with nothing for a context that has just closed, or whose
// owner has frozen its maps: one user must not spoil the list for all.
func handleList[T protocol.QPStatus | protocol.MRStatus](a *Agent, p *peer, method ipc.Method[maps.Slot, []T], list func(describe.Context) []T) {
	method.Handle(p.conn, func(ctx context.Context, slot maps.Slot) (found []T, err error) {
		t := a.openTenant(slot)
		if t == nil {
			return nil, nil
		}
		err = t.whileAlive(func() error {
			a.inspection.listing.Lock()
			defer a.inspection.listing.Unlock()
			if ctx.Err() != nil { // the caller left while it waited
				return ctx.Err()
			}
			return t.look(func(state *maps.State) {
				found = list(describe.Context{State: state, ShowKeys: p.Privileged() || p.UID == t.peer.UID})
			})
		})
		if errors.Is(err, errContextClosed) || errors.Is(err, os.ErrPermission) {
			return nil, nil
		}
		return found, err
	})
}

// look maps the context for as long as f runs.
func (t *tenant) look(f func(*maps.State)) error {
	files, err := t.context.Files()
	if err != nil {
		return err
	}
	state, err := maps.Open(t.slot, files)
	if err != nil {
		return err
	}
	f(state)
	return state.Close()
}

// openTenant returns the tenant of a slot, unless its maps are still being made.
func (a *Agent) openTenant(slot maps.Slot) *tenant {
	a.mu.Lock()
	defer a.mu.Unlock()
	if t := a.tenants[slot]; t != nil && t.transmit != "" {
		return t
	}
	return nil
}

func (a *Agent) startCapture(p *peer) (*os.File, error) {
	if !p.Privileged() {
		return nil, fmt.Errorf("only root may capture on %s, since packets hold every user's data and R_Keys; use sudo", a.name())
	}
	in := &a.inspection
	in.captureMu.Lock()
	defer in.captureMu.Unlock()
	if in.capturer != nil {
		return nil, fmt.Errorf("process %d is already capturing on %s, and only one can; end it first", in.capturer.PID, a.name())
	}
	missed, err := a.missedFrames()
	if err != nil {
		return nil, err
	}
	ring, err := a.backend.startCapture()
	if err != nil {
		return nil, err
	}
	in.capturer, in.missedBefore = p, missed
	a.log.Info("capture started")
	return ring, nil
}

// stopCapture does nothing unless p is capturing.
func (a *Agent) stopCapture(p *peer) (missed uint64, err error) {
	in := &a.inspection
	in.captureMu.Lock()
	defer in.captureMu.Unlock()
	if in.capturer != p {
		return 0, nil
	}
	in.capturer = nil
	a.log.Info("capture stopped")
	if err := a.backend.stopCapture(); err != nil {
		return 0, err
	}
	if missed, err = a.missedFrames(); err != nil {
		return 0, err
	}
	return missed - in.missedBefore, nil
}

func (a *Agent) missedFrames() (uint64, error) {
	counters, err := a.Counters()
	return counters["capture_missed"], err
}
