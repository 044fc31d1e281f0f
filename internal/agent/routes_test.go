package agent_test

import (
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

func TestResolve(t *testing.T) {
	t.Parallel()
	pair, _ := attached(t, agent.Config{})
	a, b := pair.A, pair.B
	xrocetest.IP(t, a.Namespace,
		"route add 198.51.100.0/24 via 192.0.2.2",
		"route add 203.0.113.0/24 via inet6 2001:db8::2",
		"route add 2001:db8:1::/64 via 2001:db8::2",
		"neighbour add 192.0.2.77 lladdr 02:00:00:00:00:77 dev xr0",
		// The kernel would rather reach B through this other interface.
		"link add other address 02:00:00:00:00:88 up type veth",
		"address add 10.0.0.1/24 dev other",
		"route add 192.0.2.2/32 dev other",
	)
	c := open(t, a)
	own, peer := wire.MAC(a.MAC), wire.MAC(b.MAC)
	for _, want := range []struct {
		local, peer netip.Addr
		nextHop     wire.MAC
	}{
		{a.IPv4, b.IPv4, peer},
		{a.IPv6, b.IPv6, peer},
		{a.IPv4, a.IPv4, own},
		{a.IPv4, addr("198.51.100.9"), peer},
		{a.IPv4, addr("203.0.113.9"), peer},
		{a.IPv6, addr("2001:db8:1::9"), peer},
		{a.IPv4, addr("192.0.2.77"), wire.MAC{2, 0, 0, 0, 0, 0x77}},
		{a.IPv4, addr("10.0.0.1"), wire.MAC{2, 0, 0, 0, 0, 0x88}},
		{a.IPv4, addr("239.1.2.3"), wire.MAC{1, 0, 0x5e, 1, 2, 3}},
	} {
		ends := driver.Ends{Local: want.local, Peer: want.peer}
		route := driver.Route{Ends: ends, Loopback: want.peer == want.local, SourceMAC: own, NextHop: want.nextHop}
		if got, err := c.Resolve(ends); got != route {
			t.Errorf("got %+v, %v; want %+v", got, err, route)
		}
		if got, err := c.Resolve(driver.Ends{Peer: want.peer}); got != route {
			t.Errorf("with no local address, got %+v, %v; want %+v", got, err, route)
		}
	}
	if entry := xrocetest.Run(t, a.Namespace, "ip", "neighbour", "show", "192.0.2.77"); !strings.Contains(entry, "PERMANENT") {
		t.Errorf("the administrator's entry became %q", entry)
	}
}

func TestLinkLocalPeer(t *testing.T) {
	t.Parallel()
	pair, _ := attached(t, agent.Config{})
	xrocetest.IP(t, pair.B.Namespace, "address add fe80::b/64 dev xr0 nodad")
	route := open(t, pair.A).resolve(t, addr("fe80::b"))
	if !route.Local.IsLinkLocalUnicast() || route.NextHop != wire.MAC(pair.B.MAC) {
		t.Errorf("got %+v", route)
	}
}

func TestUnreachable(t *testing.T) {
	t.Parallel()
	pair, _ := attached(t, agent.Config{})
	xrocetest.IP(t, pair.A.Namespace, "route add 198.51.100.0/24 via 192.0.2.99")
	c := open(t, pair.A)
	var silent sync.WaitGroup
	for peer, words := range map[string]string{
		"192.0.2.98":   "unreachable: it does not answer",
		"2001:db8::98": "unreachable: it does not answer",
		"198.51.100.1": "gateway 192.0.2.99 does not answer",
		"203.0.113.1":  "unreachable: no route",
		"0.0.0.0":      "unspecified",
	} {
		silent.Go(func() {
			_, err := c.Resolve(driver.Ends{Peer: addr(peer)})
			wantError(t, err, words)
		})
	}
	_, err := c.Resolve(driver.Ends{Local: pair.B.IPv4, Peer: pair.B.IPv4})
	wantError(t, err, "not an address of")
	_, err = c.Resolve(driver.Ends{Local: pair.A.IPv4, Peer: pair.B.IPv6})
	wantError(t, err, "same IP version")
	silent.Wait()
}

func TestRoutesFollowTheNetwork(t *testing.T) {
	t.Parallel()
	bridge := testenv.StartBridge(t, 3, testenv.Options{})
	host := bridge.Hosts[0]
	xrocetest.Attach(t, host, agent.Config{})
	xrocetest.IP(t, host.Namespace, "route add 198.51.100.0/24 via 192.0.2.2")
	c := open(t, host)
	ends := c.resolve(t, addr("198.51.100.9")).Ends

	xrocetest.IP(t, host.Namespace, "route replace 198.51.100.0/24 via 192.0.2.3")
	c.await(t, "the new gateway", func() bool { return c.routes[ends].NextHop == wire.MAC(bridge.Hosts[2].MAC) })
	xrocetest.IP(t, host.Namespace, "neighbour replace 192.0.2.3 lladdr 02:00:00:00:00:03 dev xr0")
	c.await(t, "the new neighbour", func() bool { return c.routes[ends].NextHop == wire.MAC{2, 0, 0, 0, 0, 3} })
	xrocetest.IP(t, host.Namespace, "link set xr0 address 02:00:00:00:00:01")
	c.await(t, "the new source", func() bool { return c.routes[ends].SourceMAC == wire.MAC{2, 0, 0, 0, 0, 1} })
}

// neverExpire leaves Suspect as the only way to learn of a silent change.
func neverExpire(t *testing.T, host *testenv.Host) {
	t.Helper()
	for _, table := range []string{"arp_cache", "ndisc_cache"} {
		xrocetest.IP(t, host.Namespace, "ntable change name "+table+" dev xr0 base_reachable 3600000")
	}
}

func TestSuspectFindsASilentlyChangedNeighbour(t *testing.T) {
	t.Parallel()
	pair, _ := attached(t, agent.Config{})
	neverExpire(t, pair.A)
	c := open(t, pair.A)
	routes := []driver.Route{c.resolve(t, pair.B.IPv4), c.resolve(t, pair.B.IPv6)}
	xrocetest.IP(t, pair.B.Namespace, "link set xr0 address 02:00:00:00:00:02")
	for _, route := range routes {
		c.await(t, "the new MAC of "+route.Peer.String(), func() bool {
			c.Suspect(route.Ends)
			return c.routes[route.Ends].NextHop == wire.MAC{2, 0, 0, 0, 0, 2}
		})
	}
}

func TestFollowedNeighbourIsKeptInTheKernel(t *testing.T) {
	t.Parallel()
	pair, _ := attached(t, agent.Config{})
	open(t, pair.A).resolve(t, pair.B.IPv4)
	xrocetest.IP(t, pair.A.Namespace, "neighbour flush all")
	xrocetest.Eventually(t, "the entry to return", func() bool {
		return strings.Contains(xrocetest.Run(t, pair.A.Namespace, "ip", "neighbour", "show", "192.0.2.2"), "REACHABLE")
	})
}

func TestPortFollowsTheInterface(t *testing.T) {
	t.Parallel()
	pair, a := attached(t, agent.Config{})
	host := pair.A
	c := open(t, host)
	first := c.Port()
	if len(first.Addresses) != 3 || first.Addresses[0] != host.IPv4 || first.Addresses[1] != host.IPv6 ||
		!first.Up || first.LinkMTU != testenv.DefaultMTU || first.MAC != wire.MAC(host.MAC) {
		t.Fatalf("got %+v", first)
	}
	linkLocal, added := first.Addresses[2], addr("10.0.0.1")
	awaitTable := func(want ...netip.Addr) {
		t.Helper()
		c.await(t, "the new GID table", func() bool { return slices.Equal(c.port.Addresses, want) })
	}
	xrocetest.IP(t, host.Namespace, "address add 10.0.0.1/24 dev xr0")
	awaitTable(host.IPv4, host.IPv6, linkLocal, added)
	xrocetest.IP(t, host.Namespace, "address delete 192.0.2.1/24 dev xr0")
	awaitTable(netip.Addr{}, host.IPv6, linkLocal, added)

	xrocetest.IP(t, host.Namespace, "link set xr0 mtu 1500")
	c.await(t, "the new MTU", func() bool { return c.port.LinkMTU == 1500 })
	xrocetest.IP(t, pair.B.Namespace, "link set xr0 down")
	c.await(t, "the loss of carrier", func() bool { return !c.port.Up })
	xrocetest.IP(t, pair.B.Namespace, "link set xr0 up")
	c.await(t, "the carrier", func() bool { return c.port.Up })

	check(t, c.close())
	if got := a.Status().Addresses[0]; got.GID != 0 || got.Address != added {
		t.Errorf("with no context open, the table starts with %+v", got)
	}
}
