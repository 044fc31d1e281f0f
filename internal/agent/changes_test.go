package agent_test

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
)

// routed returns two hosts on different subnets, and two routers between them.
// The hosts use the first.
func routed(t *testing.T) (a, b *testenv.Host, routers []*testenv.Host) {
	hosts := testenv.StartBridge(t, 4, testenv.Options{}).Hosts
	a, b, routers = hosts[0], hosts[1], hosts[2:]
	for subnet, host := range hosts[:2] {
		host.IPv4, host.IPv6 = addr(fmt.Sprintf("10.0.%d.9", subnet)), addr(fmt.Sprintf("2001:db8:a%d::9", subnet))
		xrocetest.IP(t, host.Namespace, "address flush dev xr0 scope global")
		addAddresses(t, host, host.IPv4, host.IPv6)
		useRouter(t, host, subnet, 1)
		for i, router := range routers {
			addAddresses(t, router, addr(fmt.Sprintf("10.0.%d.%d", subnet, i+1)), addr(fmt.Sprintf("2001:db8:a%d::%d", subnet, i+1)))
		}
		xrocetest.Attach(t, host, agent.Config{Mode: loader.Generic})
	}
	for _, router := range routers {
		xrocetest.Run(t, router.Namespace, "sh", "-ec", "cd /proc/sys/net; echo 1 | tee ipv4/ip_forward ipv6/conf/all/forwarding")
	}
	for _, host := range hosts[:2] { // the routers would point out that the two share a link
		xrocetest.Run(t, host.Namespace, "sh", "-ec", "echo 0 | tee /proc/sys/net/ipv[46]/conf/*/accept_redirects")
	}
	return a, b, routers
}

func addAddresses(t *testing.T, host *testenv.Host, v4, v6 netip.Addr) {
	t.Helper()
	xrocetest.IP(t, host.Namespace, fmt.Sprintf("address add %s/24 dev xr0", v4), fmt.Sprintf("address add %s/64 dev xr0 nodad", v6))
}

func useRouter(t *testing.T, host *testenv.Host, subnet, router int) {
	t.Helper()
	xrocetest.IP(t, host.Namespace,
		fmt.Sprintf("route replace default via 10.0.%d.%d", subnet, router),
		fmt.Sprintf("-6 route replace default via 2001:db8:a%d::%d", subnet, router))
}

// during requires that transfers succeed on each end before, throughout and after a change.
func during(t *testing.T, ends []*xrocetest.End, change func()) {
	t.Helper()
	var changed atomic.Bool
	results := make(chan error)
	for _, end := range ends {
		go func() {
			var err error
			for last := false; err == nil && !last; time.Sleep(time.Millisecond) {
				last = changed.Load()
				err = end.Transfer()
			}
			results <- err
		}()
	}
	defer func() {
		changed.Store(true)
		for range ends {
			if err := <-results; err != nil {
				t.Error(err)
			}
		}
	}()
	change()
}

func TestPeerBehindARouterThatIsReplaced(t *testing.T) {
	t.Parallel()
	a, b, routers := routed(t)
	during(t, exchange(t, a, b), func() {
		useRouter(t, a, 0, 2)
		useRouter(t, b, 1, 2)
		xrocetest.IP(t, routers[0].Namespace, "link set xr0 down")
	})
	var links []struct {
		Stats64 struct{ Tx struct{ Bytes int } }
	}
	check(t, json.Unmarshal([]byte(xrocetest.Run(t, routers[1].Namespace, "ip", "-json", "-statistics", "link", "show", "xr0")), &links))
	if sent := links[0].Stats64.Tx.Bytes; sent < 4*xrocetest.TransferSize {
		t.Errorf("the second router forwarded only %d bytes", sent)
	}
}

func TestNeighbourChangesSilentlyDuringATransfer(t *testing.T) {
	t.Parallel()
	// A router's kernel, unlike XDP, ignores frames for its old MAC.
	a, b, routers := routed(t)
	neverExpire(t, a)
	neverExpire(t, b)
	during(t, exchange(t, a, b), func() {
		xrocetest.IP(t, routers[0].Namespace, "link set xr0 address 02:00:00:00:00:99")
	})
}

func TestAddressAndLinkChangeDuringATransfer(t *testing.T) {
	t.Parallel()
	pair := testenv.StartPair(t, testenv.Options{})
	_, b := xrocetest.AttachPairIn(t, pair, loader.Native, loader.Native)
	deviceA, deviceB := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)
	end, _ := xrocetest.Connect(t, deviceA, pair.A.IPv4, deviceB, pair.B.IPv4)
	outage := func(cut, mend string) {
		during(t, []*xrocetest.End{end}, func() {
			resent := func() uint64 {
				info, err := end.QP.Query()
				check(t, err)
				return info.Resends
			}
			before := resent()
			xrocetest.IP(t, pair.B.Namespace, cut)
			xrocetest.Eventually(t, "the outage to be felt", func() bool { return resent() > before })
			xrocetest.IP(t, pair.B.Namespace, mend)
		})
	}
	outage("address delete 192.0.2.2/24 dev xr0", "address add 192.0.2.2/24 dev xr0")
	outage("link set xr0 down", "link set xr0 up")

	added := addr("192.0.2.200")
	xrocetest.IP(t, pair.B.Namespace, "address add 192.0.2.200/24 dev xr0")
	xrocetest.Eventually(t, "the new address", func() bool { return slices.Contains(deviceB.Port().Addresses, added) })
	xrocetest.Connect(t, deviceA, pair.A.IPv4, deviceB, added)
	awaitMode(t, b, "native", true, "--mode")
}
