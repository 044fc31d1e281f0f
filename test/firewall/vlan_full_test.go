//go:build full

package firewall_test

import (
	"net"
	"net/netip"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/firewall"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
)

// It runs in the guest, whose kernel is sure to have VLANs.
func TestEgressRulesBeneathAVLAN(t *testing.T) {
	if !guest.Inside() {
		guest.Boot(t, guest.Options{}).Rerun(t)
		return
	}
	host := testenv.StartPair(t, testenv.Options{}).A
	xrocetest.IP(t, host.Namespace, "link add tagged link "+host.Interface+" up type vlan id 7",
		"address add 10.7.0.1/24 dev tagged", "neighbour add 10.7.0.2 lladdr 2:0:0:0:0:2 dev tagged")
	var prober *firewall.Prober
	var tagged *net.Interface
	xrocetest.Do(t, host.Namespace, func() (err error) {
		if tagged, err = net.InterfaceByName("tagged"); err == nil {
			prober, err = firewall.NewProber()
		}
		return err
	})
	defer prober.Close()
	want := func(rules string, wantDrops, wantKnown bool) {
		t.Helper()
		xrocetest.Run(t, host.Namespace, "nft", "flush ruleset; "+rules)
		drops, known := prober.Drops(netip.MustParseAddr("10.7.0.1"), netip.MustParseAddr("10.7.0.2"), tagged.Index, true)
		if drops != wantDrops || known != wantKnown {
			t.Errorf("with %q: drops %v, known %v", rules, drops, known)
		}
	}
	for _, iface := range []string{"tagged", host.Interface} {
		want(onEgress(iface, "udp dport 4791 drop"), true, true)
		want(onEgress(iface, "udp dport 53 drop"), false, true)
	}
	xrocetest.Run(t, host.Namespace, "tc", strings.Fields("qdisc add dev "+host.Interface+" root tbf rate 8bit burst 100 limit 1")...)
	want("", false, false)
}
