package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/xroce/xroce/internal/control"
	"github.com/xroce/xroce/internal/control/ipc"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

var errContextClosed = errors.New("the context is closed")

// A tenant is one context and all that the agent holds for it.
type tenant struct {
	agent   *Agent
	peer    *peer
	command string
	slot    maps.Slot
	context *loader.Context
	routes  *hostnet.Follower

	// alive is cancelled when the context starts to close.
	alive  context.Context
	cancel context.CancelFunc
	// busy is shared by the requests in progress; reclaiming waits for it.
	busy sync.RWMutex
	// disabled is closed once XDP drops the context's packets, and reclaimed once
	// everything is given back.
	disabled, reclaimed chan struct{}
	reclaim             func()

	segmentsMu sync.Mutex
	segments   map[maps.Segment]int

	// Guarded by agent.mu.
	transmit control.Transmit // empty until the context is open
	queue    int
	memory   int
}

func startContextSession(a *Agent, p *peer) func() {
	t := &tenant{
		agent:     a,
		peer:      p,
		command:   commandOf(p.PID),
		disabled:  make(chan struct{}),
		reclaimed: make(chan struct{}),
		segments:  map[maps.Segment]int{},
		queue:     noQueue,
	}
	t.alive, t.cancel = context.WithCancel(p.conn.Context())
	t.reclaim = func() {}
	var asked atomic.Bool
	control.OpenContext.HandleWithFiles(p.conn, func(_ context.Context, request control.OpenRequest) (control.Grant, []*os.File, error) {
		if request.Layout != maps.LayoutVersion {
			return control.Grant{}, nil, a.versionError()
		}
		if asked.Swap(true) {
			return control.Grant{}, nil, errors.New("a connection can open only one context")
		}
		return t.open()
	})
	return func() { t.reclaim() }
}

func commandOf(pid int) string {
	name, err := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
	if err != nil {
		return "unknown" // it is in another PID namespace, or hidden
	}
	return strings.TrimSuffix(string(name), "\n")
}

func (t *tenant) open() (control.Grant, []*os.File, error) {
	a := t.agent
	// The caller may have added an address a moment ago.
	if err := a.network.Refresh(); err != nil {
		return control.Grant{}, nil, err
	}
	if err := a.enrol(t); err != nil {
		return control.Grant{}, nil, err
	}
	t.reclaim = sync.OnceFunc(t.giveBack)
	files, err := t.create()
	if err != nil {
		t.reclaim()
		return control.Grant{}, nil, fmt.Errorf("open a context on %s: %w", a.name(), err)
	}
	t.handleRequests()
	a.log.Info("context opened", t.logFields()...)
	return control.Grant{Name: a.name(), Slot: t.slot, Secret: t.context.Secret, Transmit: t.transmit}, files, nil
}

// create returns the descriptors of a control.Grant.
func (t *tenant) create() ([]*os.File, error) {
	a := t.agent
	t.routes = a.network.NewFollower(func(route hostnet.Route) {
		control.RouteChanged.Update(t.peer.conn, fmt.Sprint(route.Ends), control.Route(route))
	})
	var err error
	if t.context, err = a.device.NewContext(t.slot, loader.Owner{PID: t.peer.PID, UID: int(t.peer.UID), Queue: noQueue}); err != nil {
		return nil, err
	}
	// This must not wait for requests in progress, which can take seconds.
	context.AfterFunc(t.alive, func() {
		a.warn("cannot disable a context", t.context.Disable())
		close(t.disabled)
	})
	shared, err := t.context.Files()
	if err != nil {
		return nil, err
	}
	local, err := loader.Duplicate(a.device.Local.FD())
	if err != nil {
		return nil, errors.Join(err, shared.Close())
	}
	var socket *os.File
	err = a.namespace.Do(func() (err error) {
		socket, err = t.bindSocket(shared.Memory)
		return err
	})
	if err != nil {
		return nil, errors.Join(err, local.Close(), shared.Close())
	}
	return append([]*os.File{socket, local}, shared.List()...), nil
}

// evict tells the application that the device is gone, and has the context reclaimed.
func (t *tenant) evict() {
	control.Removed.Send(t.peer.conn, ipc.None{})
	t.peer.conn.Close()
}

func (t *tenant) giveBack() {
	a := t.agent
	t.cancel()
	if t.queue != noQueue {
		a.queues.release(t.queue)
	}
	t.busy.Lock()
	defer t.busy.Unlock()
	t.routes.Close()
	if t.context != nil {
		<-t.disabled
		a.warn("cannot leave a context's groups", a.groups.leaveAll(t.slot))
		a.warn("cannot free a context", t.context.Close())
	}
	a.dismiss(t)
	a.log.Info("context closed", t.logFields()...)
	close(t.reclaimed)
}

func (t *tenant) logFields() []zap.Field {
	return []zap.Field{
		zap.Uint32("slot", uint32(t.slot)), zap.Int("pid", t.peer.PID),
		zap.String("command", t.command), zap.String("transmit", string(t.transmit)),
	}
}
