package hostnet_test

import (
	"net"
	"sync/atomic"
	"testing"

	"go.uber.org/zap"

	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

type speedometer struct{ atomic.Uint32 }

func (s *speedometer) StateChanged(state hostnet.State) { s.Store(state.Speed) }
func (*speedometer) LinkChanged()                       {}
func (*speedometer) Lost(error)                         {}

func TestSpeedFollowsTheLink(t *testing.T) {
	host := testenv.StartPair(t, testenv.Options{}).A
	xrocetest.IP(t, host.Namespace, "tuntap add tap0 mode tap")
	var speed speedometer
	xrocetest.Do(t, host.Namespace, func() error {
		tap, err := net.InterfaceByName("tap0")
		if err != nil {
			return err
		}
		network, err := hostnet.Open(tap.Index, &speed, zap.NewNop())
		if err == nil {
			t.Cleanup(network.Close)
		}
		return err
	})
	xrocetest.Run(t, host.Namespace, "ethtool", "-s", "tap0", "speed", "100000")
	xrocetest.IP(t, host.Namespace, "link set tap0 up")
	xrocetest.Eventually(t, "the new speed", func() bool { return speed.Load() == 100_000 })
}
