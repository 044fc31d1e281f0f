package cm

import (
	"context"
	"errors"
	"io"
	"maps"
	"net"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ondemand"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/namespace"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/verbs"
)

// Host is a program's link to the connection managers of a network namespace.
// One is enough for any number of connections.
type Host struct {
	namespace *namespace.Handle
	// onDemand is set if nothing was attached at first. Only then does Watch start agents.
	onDemand bool
	// iwarp is nil for RoCE.
	iwarp     *tcpManager
	followers sync.WaitGroup
	life      context.Context
	hangUp    context.CancelFunc

	// scanning guards scanned, which is when Watch last looked for agents.
	scanning sync.Mutex
	scanned  time.Time

	// opening guards devices, which is nil once the host is closed, and the removed ones.
	opening sync.Mutex
	devices map[string]sharedDevice
	removed []sharedDevice

	// mu guards the rest, the links' IDs, and each ID's mailbox. Nothing blocks under it.
	mu         sync.Mutex
	closed     bool
	lastHandle cmcore.Handle
	// streamOutage is 0 for the default.
	streamOutage time.Duration
	// dependents use the shared devices, and must close before those do.
	dependents map[io.Closer]struct{}
	// links is never empty: one whose device is removed stays until another is added.
	links []*link
	// holders are the IDs that may be listening on every device. It is nil until Watch.
	holders map[cmcore.Handle]*ID
}

type sharedDevice struct {
	device  *verbs.Device
	release func() error
}

func newHost() *Host {
	return &Host{lastHandle: 1, devices: map[string]sharedDevice{}, dependents: map[io.Closer]struct{}{}}
}

// Open reaches the agents of the named interfaces, in the calling thread's network
// namespace, or with no names those of all verbs.Devices. It starts any that are
// missing, as verbs.Open does.
func Open(interfaces ...string) (_ *Host, err error) {
	h := newHost()
	if len(interfaces) == 0 {
		var attached bool
		if interfaces, attached, err = ondemand.Devices(); err != nil {
			return nil, err
		}
		h.onDemand = !attached
	}
	if len(interfaces) == 0 {
		return nil, fail(unix.ENODEV, "%v", ondemand.ErrNoDevice)
	}
	if h.namespace, err = namespace.Current(); err != nil {
		return nil, err
	}
	// An agent that refuses this user must not hide those that do not.
	sessions, err := ondemand.Dial(interfaces, protocol.CMSession)
	if err != nil {
		return nil, errors.Join(err, h.namespace.Close())
	}
	for _, session := range sessions {
		h.links = append(h.links, newLink(h, session))
	}
	h.life, h.hangUp = context.WithCancel(context.Background())
	for _, l := range h.links {
		h.followers.Go(func() { l.follow(h.life) })
	}
	return h, nil
}

const (
	// watchPeriod is how long a listener may go without a new device.
	watchPeriod = time.Second
	// scanLife keeps a burst of connections from listing the interfaces for each.
	scanLife = 50 * time.Millisecond
)

// Watch has the host also use devices that are attached later, or attached again, as
// the kernel does. A later listener on an unspecified address takes each up within a
// second, and outlasts them all. Call it at most once.
func (h *Host) Watch() {
	if h.iwarp != nil { // TCP's ports belong to no device
		return
	}
	h.mu.Lock()
	h.holders = map[cmcore.Handle]*ID{}
	h.mu.Unlock()
	h.followers.Go(func() {
		ticker := time.NewTicker(watchPeriod)
		defer ticker.Stop()
		for {
			select {
			case <-h.life.Done():
				return
			case <-ticker.C:
				h.spreadListeners()
			}
		}
	})
}

func (h *Host) spreadListeners() {
	h.mu.Lock()
	ids := slices.Collect(maps.Values(h.holders))
	h.mu.Unlock()
	if ids = slices.DeleteFunc(ids, (*ID).leaveHolders); len(ids) == 0 {
		return
	}
	links, _ := h.liveLinks() // with none, there is nowhere to spread
	for _, id := range ids {
		id.listenOn(links)
	}
}

// scan, after Watch, adds a link to each agent that has none. What fails is tried at
// the next scan.
func (h *Host) scan() {
	if !h.watches() {
		return
	}
	h.scanning.Lock()
	defer h.scanning.Unlock()
	if time.Since(h.scanned) < scanLife {
		return
	}
	_ = h.namespace.Do(func() error {
		names, attached, err := ondemand.Devices()
		if err != nil || !attached && !h.onDemand {
			return err
		}
		sessions, err := ondemand.Dial(slices.DeleteFunc(names, h.reaches), protocol.CMSession)
		for _, session := range sessions {
			h.addLink(session)
		}
		return err
	})
	h.scanned = time.Now()
}

func (h *Host) watches() bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.holders != nil && !h.closed
}

// reaches also counts a link that is between two agents.
func (h *Host) reaches(name string) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.ContainsFunc(h.links, func(l *link) bool { return l.name == name && !l.removed })
}

func (h *Host) addLink(session *client.Session) {
	l := newLink(h, session)
	h.mu.Lock()
	closed := h.closed
	if !closed {
		h.links = append(slices.DeleteFunc(h.links, func(old *link) bool { return old.removed }), l)
		h.followers.Go(func() { l.follow(h.life) })
	}
	h.mu.Unlock()
	if closed {
		session.Close()
	}
}

// Device returns a context on one of the host's interfaces, which all callers
// share. Only the host's Close closes it; its own does nothing. QPs from the program's other contexts serve as well.
func (h *Host) Device(name string) (*verbs.Device, error) {
	h.opening.Lock()
	defer h.opening.Unlock()
	if h.devices == nil {
		return nil, errClosed
	}
	if shared, open := h.devices[name]; open {
		return shared.device, nil
	}
	var device *verbs.Device
	err := h.namespace.Do(func() (err error) {
		device, err = verbs.Open(name, verbs.Options{IWARP: h.iwarp != nil})
		return err
	})
	if err == nil {
		h.devices[name] = sharedDevice{device, device.Retain()}
	}
	return device, err
}

// retire has Device open the interface anew. The old context stays open for its users.
func (h *Host) retire(name string) {
	h.opening.Lock()
	defer h.opening.Unlock()
	if shared, open := h.devices[name]; open {
		h.removed = append(h.removed, shared)
		delete(h.devices, name)
	}
}

// Close ends every connection and listener of the host, and closes its devices.
// It fails if a stream's data may have been lost.
func (h *Host) Close() error {
	h.mu.Lock()
	wasClosed, dependents := h.closed, slices.Collect(maps.Keys(h.dependents))
	h.closed = true
	h.mu.Unlock()
	if wasClosed {
		return nil
	}
	var closing sync.WaitGroup
	lost := make([]error, len(dependents))
	for i, dependent := range dependents {
		closing.Go(func() {
			if err := dependent.Close(); !errors.Is(err, net.ErrClosed) {
				lost[i] = err
			}
		})
	}
	closing.Wait()
	h.hangUp()
	h.followers.Wait()

	h.opening.Lock()
	defer h.opening.Unlock()
	err := errors.Join(errors.Join(lost...), h.namespace.Close())
	for _, shared := range slices.AppendSeq(h.removed, maps.Values(h.devices)) {
		err = errors.Join(err, shared.release())
	}
	h.devices = nil
	return err
}

// adopt has Close close a dependent first.
func (h *Host) adopt(dependent io.Closer) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.closed {
		return errClosed
	}
	h.dependents[dependent] = struct{}{}
	return nil
}

func (h *Host) disown(dependent io.Closer) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.dependents, dependent)
}

func (h *Host) newHandle() cmcore.Handle {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.lastHandle += 2
	return h.lastHandle
}

// liveLinks returns the links whose agents are still there.
func (h *Host) liveLinks() ([]*link, error) {
	h.scan()
	h.mu.Lock()
	defer h.mu.Unlock()
	live := slices.DeleteFunc(slices.Clone(h.links), (*link).lost)
	if len(live) == 0 {
		return nil, h.links[0].lostErrorLocked()
	}
	return live, nil
}
