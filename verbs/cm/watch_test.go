package cm_test

import (
	"net/netip"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

func TestWatchFollowsADeviceThatReturns(t *testing.T) {
	a, b := startSides(t)
	b.Watch()
	ours, theirs := must(b.Listen(":7471"))(t), must(a.Listen(":7471"))(t)
	channel := newChannel(t)
	for range 2 { // the second time, the link is one that Watch added
		bound := must(b.NewID(channel, cm.TCP, verbs.RC))(t)
		check(t, bound.Bind(netip.AddrPortFrom(b.net.IPv4, 0)))
		check(t, b.agent.Close())
		expect(t, channel, cm.EventDeviceRemoval)

		b.agent = xrocetest.Attach(t, b.net, agent.Config{})
		device := must(b.Device(b.net.Interface))(t)
		b.pd, b.cq = must(device.NewPD())(t), must(device.NewCQ(256))(t)
		xrocetest.Eventually(t, "the listener to take the device up", func() bool { return b.agent.CMStats().Ports > 0 })
		active, _ := connect(t, b, a, theirs, a.at(7471).String(), cm.Options{}, cm.Options{})
		exchange(t, b, a, active.QP())
		connect(t, a, b, ours, b.at(7471).String(), cm.Options{}, cm.Options{})
	}
}

func TestWatchKeepsAnIDWithALaterDevice(t *testing.T) {
	_, b := startSides(t)
	b.Watch()
	xrocetest.IP(t, b.net.Namespace, "link add xr2 type veth peer name xr3", "address add 198.51.100.1/24 dev xr2",
		"link set xr2 up", "link set xr3 up")
	xrocetest.Attach(t, b.net, agent.Config{Interface: "xr2"})
	bind := func(channel *cm.Channel, address string) error {
		return must(b.NewID(channel, cm.TCP, verbs.RC))(t).Bind(netip.MustParseAddrPort(address))
	}
	both, first := newChannel(t), newChannel(t)
	xrocetest.Eventually(t, "the host to reach the device", func() bool { return bind(newChannel(t), "198.51.100.1:0") == nil })
	check(t, bind(both, "0.0.0.0:0"))
	check(t, bind(first, b.at(0).String()))

	check(t, b.agent.Close())
	expect(t, first, cm.EventDeviceRemoval)
	if readable(both, 100) {
		t.Fatal("an ID was told of a removal while it had another device")
	}
}
