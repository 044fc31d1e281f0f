package hostnet_test

import (
	"fmt"
	"net/netip"
	"testing"

	"go.uber.org/zap"

	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

func follow(t *testing.T, host *testenv.Host) (network *hostnet.Network) {
	xrocetest.Do(t, host.Namespace, func() (err error) {
		network, err = hostnet.Open(host.Index, new(speedometer), zap.NewNop())
		return err
	})
	t.Cleanup(network.Close)
	return network
}

// Allocations stand for the messages read: a link takes dozens, and an address a few.
func TestOtherLinksAreNotReadAgain(t *testing.T) {
	const pairs, perLink = 50, 10
	cost := func(pairs int) float64 {
		host := testenv.StartPair(t, testenv.Options{}).A
		commands := []string{"link set lo up"}
		for i := range pairs {
			commands = append(commands, fmt.Sprintf("link add a%d type veth peer name b%[1]d", i),
				fmt.Sprintf("address add 198.51.100.%d/32 dev a%[1]d", i))
		}
		xrocetest.IP(t, host.Namespace, commands...)
		network := follow(t, host)
		return testing.AllocsPerRun(20, func() {
			if err := network.Refresh(); err != nil {
				t.Fatal(err)
			}
		})
	}
	if few, many := cost(0), cost(pairs); many-few > 2*pairs*perLink {
		t.Errorf("a reading takes %v allocations, and %v beside %d more links", few, many, 2*pairs)
	}
}

func TestRouteFollowsAnotherInterfacesMAC(t *testing.T) {
	host := testenv.StartPair(t, testenv.Options{}).A
	xrocetest.IP(t, host.Namespace, "link add other type veth", "address add 198.51.100.1/24 dev other")
	follower := follow(t, host).NewFollower(func(hostnet.Route) {})
	defer follower.Close()
	for _, last := range []byte{1, 2} {
		xrocetest.IP(t, host.Namespace, fmt.Sprintf("link set other address 02:00:00:00:00:%02x", last))
		xrocetest.Eventually(t, "the new MAC", func() bool {
			route, err := follower.Resolve(t.Context(), driver.Ends{Peer: netip.MustParseAddr("198.51.100.1")})
			return err == nil && route.NextHop == wire.MAC{0: 2, 5: last}
		})
	}
}
