package loader

import (
	"strings"
	"testing"

	"github.com/safchain/ethtool"
	"golang.org/x/sys/unix"
)

func TestRefusalNamesTheRemedy(t *testing.T) {
	combined := func(used, most uint32) ethtool.Channels {
		return ethtool.Channels{CombinedCount: used, MaxCombined: most}
	}
	separate := func(rx, tx uint32) ethtool.Channels {
		return ethtool.Channels{RxCount: rx, TxCount: tx, MaxRx: 16, MaxTx: 16}
	}
	for _, c := range []struct {
		nic    nic
		errno  unix.Errno
		ending string
	}{
		{nic{driver: "ena", mtu: 1500, channels: combined(8, 8)}, unix.EINVAL, "run `ethtool -L eth0 combined 4`"},
		{nic{driver: "ena", mtu: 9001, channels: combined(8, 8)}, unix.EINVAL, "run `ethtool -L eth0 combined 4` and `ip link set eth0 mtu 3000`"},
		{nic{driver: "ena", mtu: 9001, basic: true, channels: combined(4, 8)}, unix.EINVAL, "run `ip link set eth0 mtu 3000`"},
		{nic{driver: "ena", mtu: 1500, channels: combined(1, 1)}, unix.EINVAL, "more queues"},
		{nic{driver: "gve", mtu: 1460, basic: true, channels: separate(16, 16)}, unix.EINVAL, "run `ethtool -L eth0 rx 8 tx 8`"},
		{nic{driver: "gve", mtu: 1460, basic: true, channels: separate(2, 4)}, unix.EINVAL, "run `ethtool -L eth0 rx 8 tx 8`"},
		{nic{driver: "gve", mtu: 3000, basic: true, channels: separate(8, 8)}, unix.EOPNOTSUPP, "run `ip link set eth0 mtu 1500`"},
		{nic{driver: "gve", mtu: 1460, channels: separate(16, 16)}, unix.EOPNOTSUPP, "no native XDP here (operation not supported)"},
		{nic{driver: "hv_netvsc", mtu: 1500, basic: true, lro: true}, unix.EOPNOTSUPP, "run `ethtool -K eth0 lro off`"},
		{nic{driver: "igb", mtu: 1500, basic: true}, unix.ENOMEM, "see `dmesg` for its reason"},
		{nic{driver: "igb", mtu: 3400, basic: true}, unix.EINVAL, "may be MTU 3400"},
	} {
		c.nic.name = "eth0"
		got := c.nic.explain(c.errno).Error()
		if !strings.HasSuffix(got, c.ending) || c.nic.mtu <= standardMTU && strings.Contains(got, "MTU") {
			t.Errorf("%+v:\n%s\nwant it to end in %q", c.nic, got, c.ending)
		}
	}
}
