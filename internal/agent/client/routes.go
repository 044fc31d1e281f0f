package client

import (
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/driver"
)

type heldRoute struct {
	protocol.Route
	users int // the library's calls of protocol.Resolve
	holds int // how many of those reached the agent
}

// A routeTable holds the newest version of each route that a context follows.
// It is not safe for concurrent use.
type routeTable struct {
	held map[driver.Ends]*heldRoute
	// recent keeps the changes heard while calls of Resolve are under way, because
	// a change can overtake the reply that it corrects.
	recent    map[driver.Ends]protocol.Route
	resolving int
}

func newRouteTable() routeTable {
	return routeTable{held: map[driver.Ends]*heldRoute{}, recent: map[driver.Ends]protocol.Route{}}
}

func (t *routeTable) begin() { t.resolving++ }

func (t *routeTable) end() {
	if t.resolving--; t.resolving == 0 {
		clear(t.recent)
	}
}

// share adds a user to a route that is already held.
func (t *routeTable) share(ends driver.Ends) (driver.Route, bool) {
	r := t.held[ends]
	if r == nil {
		return driver.Route{}, false
	}
	r.users++
	return r.Route.Route, true
}

// add records the agent's reply to Resolve, and returns the newest version of it.
func (t *routeTable) add(route protocol.Route) driver.Route {
	r := t.held[route.Ends]
	if r == nil {
		r = &heldRoute{}
		t.held[route.Ends] = r
	}
	for _, heard := range []protocol.Route{route, t.recent[route.Ends]} {
		if heard.Version > r.Version {
			r.Route = heard
		}
	}
	r.users++
	r.holds++
	return r.Route.Route
}

// orphan forgets all that tied the routes to an agent that has gone.
func (t *routeTable) orphan() {
	for _, r := range t.held {
		r.Version, r.holds = 0, 0
	}
}

// orphans returns the routes that no agent follows.
func (t *routeTable) orphans() (orphans []driver.Ends) {
	for ends, r := range t.held {
		if r.holds == 0 {
			orphans = append(orphans, ends)
		}
	}
	return orphans
}

// update records a change, and reports whether it is news about a held route.
func (t *routeTable) update(route protocol.Route) bool {
	if t.resolving > 0 {
		t.recent[route.Ends] = route
	}
	r := t.held[route.Ends]
	if r == nil || r.Version >= route.Version {
		return false
	}
	r.Route = route
	return true
}

// release removes a user. After the last it returns the holds to give back.
func (t *routeTable) release(ends driver.Ends) (holds int) {
	r := t.held[ends]
	if r == nil {
		return 0
	}
	if r.users--; r.users > 0 {
		return 0
	}
	delete(t.held, ends)
	return r.holds
}
