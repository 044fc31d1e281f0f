package client

import (
	"net/netip"
	"testing"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
)

var ends = driver.Ends{Local: netip.MustParseAddr("192.0.2.1"), Peer: netip.MustParseAddr("192.0.2.2")}

func version(n byte) protocol.Route {
	return protocol.Route{Route: driver.Route{Ends: ends, NextHop: wire.MAC{n}}, Version: uint64(n)}
}

func TestChangeThatOvertakesTheReplyWins(t *testing.T) {
	table := newRouteTable()
	table.begin()
	table.update(version(2))
	if got := table.add(version(1)); got != version(2).Route {
		t.Errorf("got %v", got)
	}
	table.end()
	if table.update(version(1)) || !table.update(version(3)) {
		t.Error("only a newer version is news")
	}
}

func TestLastUserGivesBackEveryHold(t *testing.T) {
	table := newRouteTable()
	table.add(version(1))
	table.add(version(1))
	table.share(ends)
	for i, want := range []int{0, 0, 2, 0} {
		if got := table.release(ends); got != want {
			t.Errorf("release %d gave %d holds, want %d", i, got, want)
		}
	}
}
