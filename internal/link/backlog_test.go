package link

import (
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/xroce/xroce/testenv"
)

const (
	shapedFrame = 150
	// stalled is a rate, in bytes a second, at which a batch outlasts any test.
	stalled = 100
)

// shapedRig returns a link on a macvlan above a token bucket. Like a NIC's ring,
// that keeps frames charged to their socket, and refuses more when it is full.
// Release empties and removes it.
func shapedRig(t *testing.T, kind string, rate uint64, frames uint32) (r *rig, release func()) {
	pair := testenv.StartPair(t, testenv.Options{})
	shaper := &netlink.Tbf{
		QdiscAttrs: netlink.QdiscAttrs{LinkIndex: pair.A.Index, Parent: netlink.HANDLE_ROOT},
		Rate:       rate, Limit: frames * shapedFrame, Buffer: netlink.Xmittime(rate, 2*shapedFrame),
	}
	upper := &netlink.Macvlan{LinkAttrs: netlink.NewLinkAttrs()}
	upper.Name, upper.ParentIndex = "upper", pair.A.Index
	must(t, pair.A.Do(func() error {
		must(t, netlink.QdiscAdd(shaper))
		must(t, netlink.LinkAdd(upper))
		return netlink.LinkSetUp(upper)
	}))
	r = rigBetween(t, kind, &testenv.Host{Namespace: pair.A.Namespace, Index: upper.Index}, pair.B)
	return r, func() { must(t, pair.A.Do(func() error { return netlink.QdiscDel(shaper) })) }
}

func (r *rig) queueShaped(frames int) {
	for i := range frames {
		r.queue(i, shapedFrame)
	}
}

func TestUnflushedFramesLeaveALinkDrained(t *testing.T) {
	eachWire(t, 0, func(t *testing.T, r *rig) {
		r.queue(0, 5000)
		if !r.Drained() {
			t.Error("not drained, though nothing was flushed")
		}
	})
}

func TestNotDrainedWhileTheKernelHoldsAFrame(t *testing.T) {
	for kind := range wireLinks {
		t.Run(kind, func(t *testing.T) {
			r, release := shapedRig(t, kind, stalled, 2*batchSize)
			r.queueShaped(batchSize)
			if flushed, drained := r.Flush(), r.Drained(); !flushed || drained {
				t.Errorf("flushed: %t, drained: %t", flushed, drained)
			}
			release()
			r.drain()
		})
	}
}

func TestFullQueueLosesNothing(t *testing.T) {
	r, _ := shapedRig(t, "packet", 1000*shapedFrame, 8)
	expect := r.listen()
	r.queueShaped(batchSize)
	r.drain()
	for i := range batchSize {
		expect(i, shapedFrame)
	}
}

func TestStuckQueueDoesNotWedgeTheLink(t *testing.T) {
	r, _ := shapedRig(t, "packet", stalled/10, 8)
	r.queueShaped(batchSize)
	if r.Flush() {
		t.Error("the frames were dropped at once")
	}
	r.flush()
}
