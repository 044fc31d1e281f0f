package main

import (
	"fmt"
	"testing"

	"github.com/xroce/xroce/cmd/xroce/ping"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

// faultyLab returns a bridge whose first two hosts are attached. The second has further
// addresses, from .12 on, each behind a fault of its own.
func faultyLab(t *testing.T, hosts int) *testenv.Bridge {
	t.Helper()
	bridge := testenv.StartBridge(t, hosts, testenv.Options{})
	rules := "add table bridge test; add chain bridge test faults { type filter hook forward priority 0; }"
	for i, match := range []string{"udp dport 4791", "", "meta length > 1500", "ip protocol icmp"} {
		address := fmt.Sprint("192.0.2.", 12+i)
		xrocetest.IP(t, bridge.Hosts[1].Namespace, "address add "+address+"/24 dev xr0")
		for _, end := range []string{"saddr", "daddr"} {
			rules += fmt.Sprintf("; add rule bridge test faults ip %s %s %s drop", end, address, match)
		}
	}
	xrocetest.Run(t, bridge.Switch, "nft", rules)
	for _, host := range bridge.Hosts[:2] {
		xrocetest.Attach(t, host, xrocetest.Config(t, host))
	}
	return bridge
}

// The addresses of faultyLab.
const (
	filteredPeer = "192.0.2.12"
	deadPeer     = "192.0.2.13"
	narrowPeer   = "192.0.2.14"
	echolessPeer = "192.0.2.15"
)

func TestPing(t *testing.T) {
	t.Parallel()
	hosts := faultyLab(t, 4).Hosts
	cases := []struct {
		peer    string
		user    bool // who has nothing attached, and may send no echoes
		verdict ping.Verdict
		mtu     int
		says    string
	}{
		{peer: "192.0.2.2", verdict: ping.OK, mtu: 4096},
		{peer: "2001:db8::2", verdict: ping.OK, mtu: 4096},
		{peer: "2001:db8::2", user: true, verdict: ping.OK, mtu: 4096},
		{peer: echolessPeer, verdict: ping.OK},
		{peer: "198.51.100.1", verdict: ping.NoRoute, says: "ip route add"},
		{peer: "192.0.2.99", verdict: ping.NoNeighbour, says: "192.0.2.99 does not answer ARP"},
		{peer: "192.0.2.99", user: true, verdict: ping.NoNeighbour, says: "192.0.2.99 does not answer ARP"},
		{peer: filteredPeer, verdict: ping.Filtered, says: "open UDP port 4791"},
		{peer: "192.0.2.4", verdict: ping.Closed, says: "xroce attach"},
		{peer: deadPeer, verdict: ping.Silent, says: "neither RoCE nor an echo"},
		{peer: narrowPeer, verdict: ping.MTUHole, mtu: 1024, says: "use path MTU 1024"},
		{peer: narrowPeer, user: true, verdict: ping.MTUHole, mtu: 1024, says: "use path MTU 1024"},
	}
	var running []*xrocetest.Process
	for _, c := range cases {
		host, wrapper := hosts[0], []string(nil)
		if c.user {
			host, wrapper = hosts[2], asUser("4000")
		}
		running = append(running, startTool(t, host, wrapper, "ping %s -c 3 -i 0.01 --json", c.peer))
	}
	for i, c := range cases {
		p := running[i]
		if c.verdict != ping.OK {
			wantFailure(t, p, `\Axroce: `+string(c.verdict)+`: .*`+c.says+`.*\n\z`)
		} else if err := p.Wait(); err != nil {
			t.Error(err)
		}
		r := parseLines[ping.Result](t, p.Stdout())
		if answers := c.verdict == ping.OK || c.verdict == ping.MTUHole; len(r) != 1 || r[0].Verdict != c.verdict || int(r[0].MTU) != c.mtu || (r[0].Median > 0) != answers {
			t.Errorf("for %+v, got %+v", c, r)
		}
	}
	wantMatches(t, succeed(t, hosts[0], "ping 192.0.2.2"), `^192.0.2.2 by xr0: \d of 3 answered; round trip .*; path MTU 4096$`)
}
