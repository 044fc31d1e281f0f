package roce

import (
	"net/netip"
	"testing"

	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
)

// movingControl has one route, whose next hop a test changes.
type movingControl struct {
	driver.Control
	route driver.Route
	users int
}

func (c *movingControl) Route(driver.Ends) driver.Route { return c.route }
func (c *movingControl) Forget(driver.Ends)             { c.users-- }

// The news of a change can come before the path is added, or after news of a later one.
func TestPathsTakeTheNewestRoute(t *testing.T) {
	ends := driver.Ends{Local: netip.MustParseAddr("192.0.2.1"), Peer: netip.MustParseAddr("192.0.2.2")}
	control := &movingControl{route: driver.Route{Ends: ends}, users: 2}
	table := newPathTable(control)
	var paths []*path
	for hop := range byte(2) {
		control.route.NextHop = wire.MAC{2, hop}
		table.refresh(ends)
		paths = append(paths, table.add(rdma.Path{Peer: ends.Peer}, ends))
		for i, p := range paths {
			if got := p.envelope().DestMAC; got != control.route.NextHop {
				t.Errorf("path %d goes to %s, want %s", i, got, control.route.NextHop)
			}
		}
	}
	for _, p := range paths {
		p.Release()
	}
	if control.users != 0 || len(table.byEnds) != 0 {
		t.Errorf("%d users and %d routes are left", control.users, len(table.byEnds))
	}
}
