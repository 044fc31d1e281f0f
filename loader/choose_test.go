package loader

import (
	"testing"

	"github.com/vishvananda/netlink"
)

func TestOnlyL3SIPVLANsAreRefused(t *testing.T) {
	for mode, refused := range map[netlink.IPVlanMode]bool{
		netlink.IPVLAN_MODE_L2:  false,
		netlink.IPVLAN_MODE_L3:  false,
		netlink.IPVLAN_MODE_L3S: true,
	} {
		if err := checkReceives(&netlink.IPVlan{Mode: mode}); (err != nil) != refused {
			t.Errorf("mode %d: got %v", mode, err)
		}
	}
}
