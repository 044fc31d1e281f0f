package link

import (
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/xroce/xroce/testenv"
)

func TestUnflushedFramesLeaveALinkDrained(t *testing.T) {
	eachWire(t, 0, func(t *testing.T, r *rig) {
		r.queue(0, 5000)
		if !r.Drained() {
			t.Error("not drained, though nothing was flushed")
		}
	})
}

// A shaper on the bridge's far port keeps frames, and their charge to the
// socket, as a NIC's ring does.
func TestNotDrainedWhileTheKernelHoldsAFrame(t *testing.T) {
	for kind := range wireLinks {
		t.Run(kind, func(t *testing.T) {
			bridge := testenv.StartBridge(t, 2, testenv.Options{})
			r := rigBetween(t, kind, bridge.Hosts[0], bridge.Hosts[1])
			shaper := &netlink.Tbf{Rate: 100, Limit: 1 << 20, Buffer: netlink.Xmittime(100, 200)}
			must(t, bridge.Switch.Do(func() error {
				port, err := netlink.LinkByName(r.to.Port)
				if err != nil {
					return err
				}
				shaper.QdiscAttrs = netlink.QdiscAttrs{LinkIndex: port.Attrs().Index, Parent: netlink.HANDLE_ROOT}
				return netlink.QdiscAdd(shaper)
			}))
			for i := range batchSize {
				r.queue(i, 150)
			}
			if flushed, drained := r.Flush(), r.Drained(); !flushed || drained {
				t.Errorf("flushed: %t, drained: %t", flushed, drained)
			}
			must(t, bridge.Switch.Do(func() error { return netlink.QdiscDel(shaper) }))
			r.drain()
		})
	}
}
