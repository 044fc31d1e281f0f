package agent

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

// orphanInterval is how often an orphan is checked for having been closed. Only a
// process that is stopped, or that has not noticed this agent yet, has an orphan.
const orphanInterval = 50 * time.Millisecond

// orphaned reports that the tenant is a context of an earlier agent, which its
// process has yet to resume.
func (t *tenant) orphaned() bool { return t.peer.conn == nil }

// adopt takes over an earlier agent's contexts and groups.
func (a *Agent) adopt(inherited loader.Inherited) error {
	type orphan struct {
		*tenant
		maps    *loader.Context
		process *os.File
	}
	var orphans []orphan
	kept := map[maps.Slot]bool{}
	var closing sync.WaitGroup
	for _, c := range inherited.Contexts {
		if c.InUse() {
			if p, living := findProcess(c.Owner()); living {
				orphans = append(orphans, orphan{a.registerOrphan(c, p.pid), c, p.pidfd})
				kept[c.Slot] = true
				continue
			}
		}
		closing.Go(func() { a.warn("cannot free a context", c.Close()) })
	}
	closing.Wait()

	var err error
	for addr, members := range inherited.Groups {
		members = slices.DeleteFunc(members, func(member wire.QPN) bool { return !kept[maps.SlotOf(member)] })
		err = errors.Join(err, a.groups.restore(addr, members))
	}
	for _, o := range orphans {
		a.serving.Go(func() { o.watchOrphan(o.maps, o.process) })
	}
	return err
}

// registerOrphan counts a context against its user even if that passes a limit.
func (a *Agent) registerOrphan(c *loader.Context, pid int) *tenant {
	owner := c.Owner()
	t := newTenant(context.Background(), a, &peer{
		Credentials: protocol.Credentials{PID: pid, UID: uint32(owner.UID)}, process: owner.Process,
	})
	t.slot, t.context, t.queue, t.memory = c.Slot, c, owner.Queue, a.backend.contextCost()
	t.secret = c.Secret
	for _, block := range c.Segments() {
		t.memory += block.Cost
	}
	switch {
	case t.queue == noQueue:
		t.transmit = protocol.PacketSocket
	case slices.Contains(a.config.ZeroCopyQueues, t.queue):
		t.transmit = protocol.XSKZeroCopy
	default:
		t.transmit = protocol.XSKCopy
	}
	if t.queue != noQueue {
		a.queues.take(t.queue)
	}
	t.followRoutes()

	a.mu.Lock()
	defer a.mu.Unlock()
	a.tenants[t.slot], a.lastSlot = t, t.slot
	user := a.usage(t.peer.UID)
	user.contexts++
	user.memory += t.memory
	a.log.Info("context adopted", t.logFields()...)
	return t
}

// watchOrphan looks after an orphan until it is resumed, or else reclaims it.
func (t *tenant) watchOrphan(c *loader.Context, process *os.File) {
	a := t.agent
	if process != nil {
		defer process.Close()
		a.serving.Go(func() {
			awaitExit(process)
			t.cancel()
		})
	}
	ticker := time.NewTicker(orphanInterval)
	defer ticker.Stop()
	for t.alive.Err() == nil {
		select {
		case <-t.alive.Done():
		case <-ticker.C:
			if !c.InUse() {
				t.cancel()
			}
		}
	}
	a.mu.Lock()
	resumed := a.tenants[t.slot] != t
	a.mu.Unlock()
	if !resumed {
		t.disableAtEnd()
		t.free()
	}
}

// hasOrphan needs a.mu.
func (a *Agent) hasOrphan(process uint64) bool {
	for _, t := range a.tenants {
		if t.orphaned() && t.peer.process == process {
			return true
		}
	}
	return false
}

func startResumeSession(a *Agent, p *peer) func() {
	t := newTenant(p.conn.Context(), a, p)
	var asked atomic.Bool
	protocol.Resume.Handle(p.conn, func(_ context.Context, claim protocol.Claim) (protocol.Resources, error) {
		if asked.Swap(true) {
			return protocol.Resources{}, errors.New("a connection can resume only one context")
		}
		t.followRoutes()
		if err := t.resume(claim); err != nil {
			p.conn.Close()
			if errors.Is(err, errUnknownContext) {
				return protocol.Resources{}, nil
			}
			return protocol.Resources{}, err
		}
		t.reclaim = sync.OnceFunc(t.free)
		t.disableAtEnd()
		t.handleRequests()
		a.log.Info("context resumed", t.logFields()...)
		held := protocol.Resources{Known: true, Groups: a.groups.memberships(t.slot)}
		for segment := range t.context.Segments() {
			held.Segments = append(held.Segments, segment)
		}
		return held, nil
	})
	return func() { t.reclaim() }
}

var errUnknownContext = errors.New("the process has no such context")

// resume puts the tenant in the place of the claimed orphan, which only the
// process that opened it may do. The context stays with the user who did so.
func (t *tenant) resume(claim protocol.Claim) error {
	a := t.agent
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.stopped {
		return errors.New("the agent is stopping")
	}
	orphan := a.tenants[claim.Slot]
	if orphan == nil || !orphan.orphaned() || orphan.alive.Err() != nil ||
		!mayBeSame(orphan.peer.process, t.peer.process) || orphan.secret != claim.Secret {
		return errUnknownContext
	}
	orphan.cancel()
	owner := *t.peer
	owner.UID = orphan.peer.UID
	t.peer, t.slot, t.context = &owner, orphan.slot, orphan.context
	t.secret = orphan.secret
	t.transmit, t.queue, t.memory = orphan.transmit, orphan.queue, orphan.memory
	a.tenants[t.slot] = t
	t.sendPort()
	return nil
}
