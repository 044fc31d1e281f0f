package control

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/control/ipc"
	"github.com/xroce/xroce/internal/driver"
	"github.com/xroce/xroce/internal/wire"
	"github.com/xroce/xroce/maps"
)

// segmentTimeout allows for the kernel clearing gigabytes on a slow machine.
const segmentTimeout = 5 * time.Minute

// client is the driver.Control of a context that an agent serves. If the agent
// dies, the port and the routes stay as they were last heard.
type client struct {
	session  *Session
	suspects chan driver.Ends
	news     chan struct{}
	closed   chan struct{}
	close    func() error

	mu      sync.Mutex
	port    driver.Port
	routes  routeTable
	watcher driver.Watcher
	// What the watcher has yet to hear.
	portChanged, removed bool
	changedRoutes        map[driver.Ends]struct{}
}

func newClient(session *Session) *client {
	c := &client{
		session:       session,
		suspects:      make(chan driver.Ends, 64),
		news:          make(chan struct{}, 1),
		closed:        make(chan struct{}),
		routes:        newRouteTable(),
		changedRoutes: map[driver.Ends]struct{}{},
	}
	c.close = sync.OnceValue(c.giveBack)
	PortChanged.Handle(session.Conn, func(port driver.Port) {
		c.record(func() {
			c.portChanged = c.port.Index != 0 // the first is no change
			c.port = port
		})
	})
	RouteChanged.Handle(session.Conn, func(route Route) {
		c.record(func() {
			if c.routes.update(route) {
				c.changedRoutes[route.Ends] = struct{}{}
			}
		})
	})
	Removed.Handle(session.Conn, func(ipc.None) {
		c.record(func() { c.removed = true })
	})
	go c.relay()
	return c
}

// record applies a change and has the watcher told. The watcher runs on another
// goroutine, since it may wait for a caller who waits for a reply.
func (c *client) record(change func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	change()
	select {
	case c.news <- struct{}{}:
	default:
	}
}

func (c *client) relay() {
	for {
		select {
		case <-c.closed:
			return
		case ends := <-c.suspects:
			Suspect.Update(c.session.Conn, fmt.Sprint(ends), ends)
		case <-c.news:
			c.tellWatcher()
		}
	}
}

func (c *client) tellWatcher() {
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

func (c *client) Watch(w driver.Watcher) {
	c.record(func() { c.watcher = w })
}

func (c *client) Port() driver.Port {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.port
}

func (c *client) Resolve(ends driver.Ends) (driver.Route, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if route, ok := c.routes.share(ends); ok {
		return route, nil
	}
	c.routes.begin()
	defer c.routes.end()

	c.mu.Unlock()
	route, err := Call(c.session, Resolve, ends)
	c.mu.Lock()

	if err == nil {
		return c.routes.add(route), nil
	}
	if errors.Is(err, ErrNoAgent) && !ends.Local.IsValid() {
		for _, ends.Local = range c.port.Addresses {
			if route, ok := c.routes.share(ends); ok {
				return route, nil
			}
		}
	}
	return driver.Route{}, err
}

func (c *client) Forget(ends driver.Ends) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if count := c.routes.release(ends); count > 0 {
		delete(c.changedRoutes, ends)
		Forget.Send(c.session.Conn, Release{ends, count})
	}
}

func (c *client) Suspect(ends driver.Ends) {
	select {
	case c.suspects <- ends:
	default: // the next timeout will say it again
	}
}

func (c *client) AddSegment(segment maps.Segment, size int) (*os.File, error) {
	ctx, cancel := context.WithTimeout(context.Background(), segmentTimeout)
	defer cancel()
	_, files, err := AddSegment.CallForFiles(ctx, c.session.Conn, SegmentRequest{segment, size})
	if err != nil {
		return nil, c.session.Explain(err)
	}
	if len(files) != 1 {
		ipc.CloseFiles(files)
		return nil, fmt.Errorf("the agent sent %d descriptors for one segment", len(files))
	}
	return files[0], nil
}

func (c *client) RemoveSegment(segment maps.Segment) error {
	return undo(c.session, RemoveSegment, segment)
}

func (c *client) Join(group netip.Addr, qpn wire.QPN) error {
	_, err := Call(c.session, Join, Membership{group, qpn})
	return err
}

func (c *client) Leave(group netip.Addr, qpn wire.QPN) error {
	return undo(c.session, Leave, Membership{group, qpn})
}

func (c *client) Close() error { return c.close() }

func (c *client) giveBack() error {
	defer c.hangUp()
	return undo(c.session, CloseContext, ipc.None{})
}

func (c *client) hangUp() {
	close(c.closed)
	c.session.Close()
}

// undo gives something back. With no agent there is nobody to take it, and an
// application must still be able to wind down.
func undo[Request any](s *Session, method ipc.Method[Request, ipc.None], request Request) error {
	if _, err := Call(s, method, request); !errors.Is(err, ErrNoAgent) {
		return err
	}
	return nil
}
