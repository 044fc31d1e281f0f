package hostnet

import (
	"context"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/driver"
)

const (
	// resolveTime is how long a neighbour has to answer, as in the kernel.
	resolveTime = 3 * time.Second
	// MaxRoutes is how many routes one Follower may hold.
	MaxRoutes = 1 << 16
)

// Route is a driver.Route with a number that is larger in any newer one.
type Route struct {
	driver.Route
	Version uint64
}

// A path is a route that somebody follows.
type path struct {
	way
	neighbor  *neighbor     // nil if the way needs none
	published Route         // the last complete route, which stands until there is a better
	ready     chan struct{} // closed at the first publication
	blocked   bool          // by the firewall
	followers map[*Follower]struct{}
}

// A Follower holds routes and hears when they change. It is safe for concurrent use.
type Follower struct {
	network *Network
	changed func(Route)
	holds   map[driver.Ends]int // guarded by network.mu
}

// NewFollower returns a Follower that reports to changed, which must neither
// block nor call the Network.
func (n *Network) NewFollower(changed func(Route)) *Follower {
	return &Follower{network: n, changed: changed, holds: map[driver.Ends]int{}}
}

// Resolve finds a route, waiting for its neighbour if need be, and holds it
// until Forget. It picks ends.Local if that is zero.
func (f *Follower) Resolve(ctx context.Context, ends driver.Ends) (Route, error) {
	p, err := f.hold(driver.Ends{Local: ends.Local.Unmap().WithZone(""), Peer: ends.Peer.Unmap().WithZone("")})
	if err != nil {
		return Route{}, err
	}
	ctx, cancel := context.WithTimeout(ctx, resolveTime)
	defer cancel()
	n := f.network
	n.await(ctx, p)

	n.mu.Lock()
	defer n.mu.Unlock()
	if p.published.Version != 0 {
		return p.published, nil
	}
	f.release(p.Ends, 1)
	silent := "it"
	if p.hop.addr != p.Peer {
		silent = "its gateway " + p.hop.addr.String()
	}
	return Route{}, fmt.Errorf("%s is unreachable: %s does not answer on %s; check the address and that the link is up at both ends",
		p.Peer, silent, n.state.Name)
}

func (f *Follower) hold(ends driver.Ends) (*path, error) {
	n := f.network
	n.mu.Lock()
	defer n.mu.Unlock()
	w, err := n.findWay(ends)
	if err != nil && n.refresh() == nil { // the address may be newer than the view
		w, err = n.findWay(ends)
	}
	if err != nil {
		return nil, err
	}
	if f.holds[w.Ends] == 0 && len(f.holds) >= MaxRoutes {
		return nil, fmt.Errorf("a context can reach at most %d peers at once; close unused QPs and address handles: %w", MaxRoutes, unix.ENOMEM)
	}
	p := n.paths[w.Ends]
	if p == nil {
		p = &path{ready: make(chan struct{}), followers: map[*Follower]struct{}{}}
		n.paths[w.Ends] = p
	}
	n.steer(p, w)
	n.judge(p)
	p.followers[f] = struct{}{}
	f.holds[w.Ends]++
	return p, nil
}

// await keeps asking for the path's neighbour until it answers or ctx ends.
func (n *Network) await(ctx context.Context, p *path) {
	for {
		select {
		case <-p.ready:
			return
		case <-ctx.Done():
			return
		case <-time.After(probeInterval):
			n.mu.Lock()
			n.probe(p.neighbor, p.Local)
			n.mu.Unlock()
		}
	}
}

// Forget undoes count calls of Resolve.
func (f *Follower) Forget(ends driver.Ends, count int) {
	f.network.mu.Lock()
	defer f.network.mu.Unlock()
	f.release(ends, count)
}

// Suspect has the neighbour of a held route probed again.
func (f *Follower) Suspect(ends driver.Ends) {
	n := f.network
	n.mu.Lock()
	defer n.mu.Unlock()
	if f.holds[ends] > 0 {
		n.probe(n.paths[ends].neighbor, ends.Local)
	}
}

// Close forgets every route.
func (f *Follower) Close() {
	f.network.mu.Lock()
	defer f.network.mu.Unlock()
	for ends, count := range f.holds {
		f.release(ends, count)
	}
}

func (f *Follower) release(ends driver.Ends, count int) {
	if f.holds[ends] == 0 || count <= 0 {
		return
	}
	if f.holds[ends] -= count; f.holds[ends] > 0 {
		return
	}
	delete(f.holds, ends)
	n := f.network
	p := n.paths[ends]
	if delete(p.followers, f); len(p.followers) == 0 {
		n.leaveNeighbor(p)
		delete(n.paths, ends)
	}
}

// steer makes a path take the given way.
func (n *Network) steer(p *path, w way) {
	moved := p.hop != w.hop
	p.way = w
	if moved {
		n.leaveNeighbor(p)
		n.joinNeighbor(p)
	}
}

// publish tells a path's followers of its route, if that is complete and new.
func (n *Network) publish(p *path) {
	route := p.Route
	route.Blocked = p.blocked
	if p.neighbor != nil {
		if !p.neighbor.known {
			return
		}
		route.NextHop = p.neighbor.mac
	}
	if route == p.published.Route {
		return
	}
	first := p.published.Version == 0
	n.version++
	p.published = Route{route, n.version}
	if first {
		close(p.ready)
		return
	}
	for f := range p.followers {
		f.changed(p.published)
	}
}
