// Package client reaches an agent: it finds devices, opens sessions and contexts,
// and moves them to the next agent when one dies.
package client

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/link/shm"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// segmentTimeout allows for the kernel clearing gigabytes on a slow machine.
const segmentTimeout = 5 * time.Minute

// control is the driver.Control of a context that an agent serves. If the agent
// dies, the port and the routes stay as they were last heard, until another comes.
type control struct {
	suspects chan driver.Ends
	news     chan struct{}
	alive    context.Context
	cancel   context.CancelFunc
	close    func() error
	claim    protocol.Claim
	shared   atomic.Pointer[shm.Link]

	// calls is shared by the calls in progress, and is taken before mu. Replacing
	// the session takes both.
	calls   sync.RWMutex
	session *Session
	// The keys are each maps.Segment and Membership that the library holds.
	segments, groups sync.Map

	mu      sync.Mutex
	resumed bool
	port    driver.Port
	routes  routeTable
	watcher driver.Watcher
	// What the watcher has yet to hear.
	portChanged, removed bool
	changedRoutes        map[driver.Ends]struct{}
}

func newControl(session *Session) *control {
	c := &control{
		session:       session,
		suspects:      make(chan driver.Ends, 64),
		news:          make(chan struct{}, 1),
		routes:        newRouteTable(),
		changedRoutes: map[driver.Ends]struct{}{},
	}
	c.alive, c.cancel = context.WithCancel(context.Background())
	c.close = sync.OnceValue(c.free)
	c.listen(session)
	go c.relay()
	return c
}

func (c *control) listen(session *Session) {
	c.listenForPeers(session)
	protocol.PortChanged.Handle(session.Conn, func(port driver.Port) {
		c.record(func() {
			if c.resumed { // this agent never knew which GID indices the library has seen
				port.Addresses = protocol.UpdateTable(c.port.Addresses, port.Addresses)
			}
			c.portChanged = c.port.Index != 0 // the first is no change
			c.port = port
		})
	})
	protocol.RouteChanged.Handle(session.Conn, func(route protocol.Route) {
		c.record(func() {
			if c.routes.update(route) {
				c.changedRoutes[route.Ends] = struct{}{}
			}
		})
	})
}

// record applies a change and has the watcher told. The watcher runs on another
// goroutine, since it may wait for a caller who waits for a reply.
func (c *control) record(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	select {
	case c.news <- struct{}{}:
	default:
	}
}

func (c *control) relay() {
	for {
		select {
		case <-c.alive.Done():
			return
		case ends := <-c.suspects:
			protocol.Suspect.Update(c.current().Conn, fmt.Sprint(ends), ends)
		case <-c.news:
			c.tellWatcher()
		}
	}
}

func (c *control) tellWatcher() {
	c.mu.Lock()
	watcher, port, portChanged, removed := c.watcher, c.port, c.portChanged, c.removed
	if watcher == nil {
		c.mu.Unlock()
		return
	}
	var routes []driver.Route
	for ends := range c.changedRoutes {
		routes = append(routes, c.routes.held[ends].Route.Route)
	}
	c.portChanged, c.removed = false, false
	clear(c.changedRoutes)
	c.mu.Unlock()

	if portChanged {
		watcher.PortChanged(port)
	}
	for _, route := range routes {
		watcher.RouteChanged(route)
	}
	if removed {
		watcher.Removed()
	}
}

func (c *control) Watch(w driver.Watcher) {
	c.record(func() { c.watcher = w })
}

func (c *control) Port() driver.Port {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.port
}

func (c *control) Resolve(ends driver.Ends) (driver.Route, error) {
	route, ok := c.share(ends)
	if ok {
		return route, nil
	}
	err := c.withRetry(func(s *Session) (err error) {
		route, err = c.ask(s, ends)
		return err
	})
	if errors.Is(err, ErrNoAgent) && !ends.Local.IsValid() {
		for _, ends.Local = range c.Port().Addresses {
			if route, ok := c.share(ends); ok {
				return route, nil
			}
		}
	}
	return route, err
}

func (c *control) share(ends driver.Ends) (driver.Route, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.routes.share(ends)
}

// ask has the agent resolve a route, which gains a user.
func (c *control) ask(s *Session, ends driver.Ends) (route driver.Route, err error) {
	c.mu.Lock()
	c.routes.begin()
	c.mu.Unlock()
	reply, err := Call(s, protocol.Resolve, ends)
	c.record(func() {
		defer c.routes.end()
		if err != nil {
			return
		}
		if c.routes.held[reply.Ends] != nil { // its other users may know an older way
			c.changedRoutes[reply.Ends] = struct{}{}
		}
		route = c.routes.add(reply)
	})
	return route, err
}

func (c *control) Route(ends driver.Ends) driver.Route {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.routes.held[ends].Route.Route
}

func (c *control) Forget(ends driver.Ends) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if count := c.routes.release(ends); count > 0 {
		protocol.Forget.Send(c.session.Conn, protocol.Release{Ends: ends, Count: count})
	}
	if c.routes.held[ends] == nil {
		delete(c.changedRoutes, ends)
	}
}

func (c *control) Suspect(ends driver.Ends) {
	select {
	case c.suspects <- ends:
	default: // the next timeout will say it again
	}
}

func (c *control) AddSegment(segment maps.Segment, size int) (file *os.File, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), segmentTimeout)
	defer cancel()
	err = c.withRetry(func(s *Session) error {
		_, files, err := protocol.AddSegment.CallForFiles(ctx, s.Conn, protocol.SegmentRequest{Segment: segment, Size: size})
		if err != nil {
			return s.Explain(err)
		}
		if len(files) != 1 {
			ipc.CloseFiles(files)
			return fmt.Errorf("the agent sent %d descriptors for one segment", len(files))
		}
		file = files[0]
		c.segments.Store(segment, nil)
		return nil
	})
	return file, err
}

func (c *control) RemoveSegment(segment maps.Segment) error {
	return undo(c, protocol.RemoveSegment, &c.segments, segment)
}

func (c *control) Join(group netip.Addr, qpn wire.QPN) error {
	return c.withRetry(func(s *Session) error {
		_, err := Call(s, protocol.Join, protocol.Membership{Group: group, QPN: qpn})
		if err == nil {
			c.groups.Store(protocol.Membership{Group: group, QPN: qpn}, nil)
		}
		return err
	})
}

func (c *control) Leave(group netip.Addr, qpn wire.QPN) error {
	return undo(c, protocol.Leave, &c.groups, protocol.Membership{Group: group, QPN: qpn})
}

func (c *control) Close() error { return c.close() }

func (c *control) free() error {
	c.cancel()
	defer c.hangUp()
	return ignoreNoAgent(c.withRetry(func(s *Session) error {
		_, err := Call(s, protocol.CloseContext, ipc.None{})
		return err
	}))
}

func (c *control) hangUp() {
	c.cancel()
	c.current().Close() // which ends the calls in progress
	c.calls.Lock()
	defer c.calls.Unlock()
	c.session.Close()
}

// undo gives something back. With no agent, it is enough that the next one
// finds it missing from held.
func undo[Request any](c *control, method ipc.Method[Request, ipc.None], held *sync.Map, request Request) error {
	return ignoreNoAgent(c.once(func(s *Session) error {
		held.Delete(request)
		_, err := Call(s, method, request)
		return err
	}))
}

// ignoreNoAgent lets an application wind down with no agent.
func ignoreNoAgent(err error) error {
	if errors.Is(err, ErrNoAgent) {
		return nil
	}
	return err
}
