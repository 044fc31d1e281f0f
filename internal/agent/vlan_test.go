//go:build full

package agent_test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
)

const insideGuest = "XROCE_TEST_INSIDE_GUEST"

// TestVLANs runs its cases in the guest, whose kernel is known to have 802.1Q.
func TestVLANs(t *testing.T) {
	if os.Getenv(insideGuest) == "" {
		runInGuest(t)
		return
	}
	t.Run("native parent", func(t *testing.T) {
		pair := testenv.StartPair(t, testenv.Options{})
		a, b := xrocetest.AttachPairIn(t, pair, loader.Native, loader.Native)
		addVLAN(t, pair.Hosts)
		exchange(t, pair.A, pair.B)
		if counter(t, b, "answered_in_xdp") == 0 {
			t.Error("XDP answered nothing")
		}
		if !slices.ContainsFunc(a.Status().Addresses, func(s protocol.AddressStatus) bool { return s.Address == pair.A.IPv4 && s.VLAN == 10 }) {
			t.Errorf("the addresses are %v", a.Status().Addresses)
		}
	})
	// The far end's kernel accepts only frames with exactly the right tag, and
	// the bridge leaves that tag in the socket buffer's metadata.
	t.Run("generic parent and the VLAN itself", func(t *testing.T) {
		hosts := testenv.StartBridge(t, 2, testenv.Options{MTU: 1500}).Hosts
		addVLAN(t, hosts)
		parent := xrocetest.Attach(t, hosts[0], agent.Config{Mode: loader.Generic})
		vlan := xrocetest.Attach(t, hosts[1], agent.Config{Interface: "vlan10"})
		awaitMode(t, parent, "generic", false, "tag them twice")
		awaitMode(t, vlan, "tc", true, "no native XDP")
		exchange(t, hosts[0], hosts[1])
	})
	t.Run("tc parent and the VLAN itself", func(t *testing.T) {
		hosts := testenv.StartBridge(t, 2, testenv.Options{MTU: 1500}).Hosts
		addVLAN(t, hosts)
		parent := xrocetest.Attach(t, hosts[0], agent.Config{})
		xrocetest.Attach(t, hosts[1], agent.Config{Interface: "vlan10"})
		exchange(t, hosts[0], hosts[1])
		if counter(t, parent, "answered_in_xdp") == 0 {
			t.Error("the hook answered nothing")
		}
	})
	t.Run("native parent and a VLAN with its own device", func(t *testing.T) {
		pair := testenv.StartPair(t, testenv.Options{})
		addVLAN(t, pair.Hosts)
		_, parent := xrocetest.AttachPair(t, pair)
		device := attachAndOpen(t, pair.B, "vlan10")
		xrocetest.Eventually(t, "the parent to leave the VLAN alone", func() bool {
			return !slices.ContainsFunc(parent.Status().Addresses, func(s protocol.AddressStatus) bool { return s.VLAN != 0 })
		})
		xrocetest.Connect(t, xrocetest.Open(t, pair.A), pair.A.IPv4, device, pair.B.IPv4)
	})
}

// addVLAN puts the hosts on VLAN 10, and makes its addresses theirs.
func addVLAN(t *testing.T, hosts []*testenv.Host) {
	t.Helper()
	for i, host := range hosts {
		host.IPv4, host.IPv6 = addr(fmt.Sprint("10.0.10.", i+1)), addr(fmt.Sprint("2001:db8:10::", i+1))
		xrocetest.IP(t, host.Namespace, "link add vlan10 link xr0 up type vlan id 10",
			fmt.Sprintf("address add %s/24 dev vlan10", host.IPv4), fmt.Sprintf("address add %s/64 dev vlan10 nodad", host.IPv6))
	}
}

func runInGuest(t *testing.T) {
	t.Helper()
	t.Parallel()
	program, err := os.Executable()
	check(t, err)
	result, err := guest.Boot(t, guest.Options{}).Run(t.Context(), fmt.Sprintf("%s=1 %q -test.v -test.run '^%s$'", insideGuest, program, t.Name()))
	check(t, err)
	if !strings.Contains(result.Stdout, "--- PASS: "+t.Name()+" ") {
		t.Fatalf("the test did not run:\n%s", result.Stdout)
	}
	t.Log(result.Stdout)
}
