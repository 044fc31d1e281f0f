package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/maps"
)

var errContextClosed = errors.New("the context is closed")

// A tenant is one context and all that the agent holds for it.
type tenant struct {
	agent   *Agent
	peer    *peer
	command string
	slot    maps.Slot
	context contextMaps
	secret  maps.Secret
	routes  *hostnet.Follower
	// steered keeps anyone else from taking the port to which the hook steers. It may be nil.
	steered *os.File
	trains  bool

	// alive is cancelled when the context starts to close.
	alive  context.Context
	cancel context.CancelFunc
	// busy is shared by the requests in progress; reclaiming waits for it.
	busy sync.RWMutex
	// disabled is closed once XDP drops the context's packets, and reclaimed once
	// everything is given back.
	disabled, reclaimed chan struct{}
	reclaim             func()
	// stays says, once disabled is closed, that the context is left for the next agent instead.
	stays bool

	// turn is held by a request that changes the context, and is taken before busy.
	turn sync.Mutex

	// Guarded by agent.mu.
	transmit protocol.Transmit // empty until the context is open
	queue    int
	memory   int // what it counts against its user
}

// newTenant returns a tenant with no context yet, that lives no longer than life.
func newTenant(life context.Context, a *Agent, p *peer) *tenant {
	t := &tenant{
		agent:     a,
		peer:      p,
		command:   commandOf(p.PID),
		disabled:  make(chan struct{}),
		reclaimed: make(chan struct{}),
		queue:     noQueue,
	}
	t.alive, t.cancel = context.WithCancel(life)
	t.reclaim = func() {}
	return t
}

func startContextSession(a *Agent, p *peer) func() {
	t := newTenant(p.conn.Context(), a, p)
	var asked atomic.Bool
	protocol.OpenContext.HandleWithFiles(p.conn, func(_ context.Context, request protocol.OpenRequest) (protocol.Grant, []*os.File, error) {
		if request.Layout != maps.LayoutVersion {
			return protocol.Grant{}, nil, a.versionError()
		}
		if asked.Swap(true) {
			return protocol.Grant{}, nil, errors.New("a connection can open only one context")
		}
		return t.open()
	})
	return func() { t.reclaim() }
}

func (t *tenant) open() (protocol.Grant, []*os.File, error) {
	a := t.agent
	// The caller may have added an address a moment ago.
	if err := a.network.Refresh(); err != nil {
		return protocol.Grant{}, nil, err
	}
	if err := a.register(t); err != nil {
		return protocol.Grant{}, nil, err
	}
	t.reclaim = sync.OnceFunc(t.free)
	t.followRoutes()
	files, err := a.backend.newContext(t)
	if err != nil {
		t.reclaim()
		return protocol.Grant{}, nil, fmt.Errorf("open a context on %s: %w", a.name(), err)
	}
	t.handleRequests()
	a.log.Info("context opened", t.logFields()...)
	return protocol.Grant{Name: a.name(), Slot: t.slot, Secret: t.secret, Transmit: t.transmit, Trains: t.trains}, files, nil
}

func (t *tenant) followRoutes() {
	t.routes = t.agent.network.NewFollower(func(route hostnet.Route) {
		protocol.RouteChanged.Update(t.peer.conn, fmt.Sprint(route.Ends), protocol.Route(route))
	})
}

// disableAtEnd does not wait for requests in progress, which can take seconds.
func (t *tenant) disableAtEnd() {
	context.AfterFunc(t.alive, func() {
		if t.stays = t.agent.leaving.Load() && !t.peer.own; !t.stays {
			t.agent.warn("cannot disable a context", t.context.Disable())
		}
		close(t.disabled)
	})
}

// evict ends the tenant because the agent is stopping.
func (t *tenant) evict() {
	if t.orphaned() {
		t.cancel()
	} else {
		t.agent.hangUp(t.peer)
	}
}

func (t *tenant) free() {
	a := t.agent
	t.cancel()
	if t.queue != noQueue {
		a.queues.release(t.queue)
	}
	t.busy.Lock()
	defer t.busy.Unlock()
	t.routes.Close()
	var releases []release
	if t.context != nil {
		if <-t.disabled; !t.stays {
			releases = t.closeContext()
		}
	}
	_ = t.steered.Close()
	a.unregister(t, releases)
	close(t.reclaimed)
}

// closeContext returns the maps that the process may still be holding on to.
func (t *tenant) closeContext() []release {
	a := t.agent
	t.keepFailures()
	base, err := t.context.Base()
	releases := []release{{Block: base, isContext: true}}
	for _, block := range t.context.Segments() {
		releases = append(releases, release{Block: block})
	}
	a.warn("cannot free a context", errors.Join(err, a.groups.leaveAll(t.slot), t.context.Close()))
	a.log.Info("context closed", t.logFields()...)
	return releases
}

func (t *tenant) logFields() []zap.Field {
	return []zap.Field{
		zap.Uint32("slot", uint32(t.slot)), zap.Int("pid", t.peer.PID),
		zap.String("command", t.command), zap.String("transmit", string(t.transmit)),
	}
}
