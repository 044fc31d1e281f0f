package cm_test

import (
	"net/netip"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

func newChannel(t *testing.T) *cm.Channel {
	t.Helper()
	channel := must(cm.NewChannel())(t)
	t.Cleanup(func() { check(t, channel.Close()) })
	return channel
}

// readable waits up to so many milliseconds for the channel's descriptor.
func readable(channel *cm.Channel, wait int) bool {
	for {
		if n, err := unix.Poll([]unix.PollFd{{Fd: int32(channel.FD()), Events: unix.POLLIN}}, wait); err == nil {
			return n > 0
		}
	}
}

// expect gets the next event as an event loop would.
func expect(t *testing.T, channel *cm.Channel, want cm.EventType) *cm.Event {
	t.Helper()
	readable(channel, int(xrocetest.Patience.Milliseconds()))
	e, ok := channel.Next()
	if !ok || e.Type != want {
		t.Fatalf("got %+v, want %q", e, want)
	}
	return e
}

func (s *side) listenID(t *testing.T, channel *cm.Channel) *cm.ID {
	t.Helper()
	id := must(s.NewID(channel, cm.TCP, verbs.RC))(t)
	check(t, id.Listen(1))
	return id
}

func (s *side) resolve(t *testing.T, channel *cm.Channel, qpType verbs.QPType, peer netip.AddrPort) *cm.ID {
	t.Helper()
	id := must(s.NewID(channel, cm.TCP, qpType))(t)
	check(t, id.ResolveAddr(netip.AddrPort{}, peer, 0))
	expect(t, channel, cm.EventAddrResolved)
	check(t, id.ResolveRoute())
	expect(t, channel, cm.EventRouteResolved)
	return id
}

func drive(t *testing.T, id *cm.ID, qp *verbs.QP) {
	t.Helper()
	for state := verbs.Init; state <= verbs.ReadyToSend; state++ {
		attr, mask, err := id.QPAttr(state)
		check(t, err)
		check(t, qp.Modify(attr, mask))
	}
}

func TestIDsWithoutQPs(t *testing.T) {
	a, b := startSides(t)
	client, server := newChannel(t), newChannel(t)
	listener := b.listenID(t, server)
	active := a.resolve(t, client, verbs.RC, b.at(listener.LocalAddr().Port()))
	qpA, qpB := a.newQP(t, verbs.RC), b.newQP(t, verbs.RC)
	_, _, err := active.QPAttr(verbs.ReadyToReceive)
	wantError(t, err, syscall.EINVAL)
	offer, answer := cm.ECE{Vendor: 0x123456, Options: 0xdeadbeef}, cm.ECE{Vendor: 0xabcdef, Options: 7}
	check(t, active.SetECE(offer))
	check(t, active.Connect(&cm.Params{QPN: qpA.Number(), ResponderResources: 2, InitiatorDepth: 3, Retries: 5, RNRRetries: 4}))

	request := expect(t, server, cm.EventConnectRequest)
	passive := request.ID
	if p := request.Params; request.Listener != listener || p.ResponderResources != 3 || p.InitiatorDepth != 2 || p.QPN != qpA.Number() {
		t.Errorf("the request is %+v", request)
	}
	drive(t, passive, qpB)
	check(t, passive.SetECE(answer))
	check(t, passive.Accept(&cm.Params{QPN: qpB.Number(), ResponderResources: 1, InitiatorDepth: 2, RNRRetries: 6}))
	expect(t, client, cm.EventConnectResponse)
	if passive.RemoteECE() != offer || active.RemoteECE() != answer {
		t.Errorf("ECE arrived as %+v and %+v", passive.RemoteECE(), active.RemoteECE())
	}
	drive(t, active, qpA)
	check(t, active.Establish())
	expect(t, server, cm.EventEstablished)
	infoA, infoB := must(qpA.Query())(t), must(qpB.Query())(t)
	if infoA.MaxReads != 1 || infoA.RNRRetries != 6 || infoB.RNRRetries != 4 || infoB.Retries != 5 || infoA.Extensions|infoB.Extensions != 0 {
		t.Errorf("the QPs have %+v and %+v", infoA.Attr, infoB.Attr)
	}
	exchange(t, a, b, qpA)

	check(t, passive.Disconnect())
	expect(t, client, cm.EventDisconnected)
	check(t, active.Disconnect())
	expect(t, server, cm.EventDisconnected)
	expect(t, client, cm.EventTimeWaitExit)
	expect(t, server, cm.EventTimeWaitExit)
	if readable(client, 0) {
		t.Error("an empty channel is readable")
	}
}

func TestDataStandsInForTheRTU(t *testing.T) {
	a, b := startSides(t)
	client, server := newChannel(t), newChannel(t)
	active, qp := a.resolve(t, client, verbs.RC, b.at(b.listenID(t, server).LocalAddr().Port())), a.newQP(t, verbs.RC)
	check(t, active.Connect(&cm.Params{QPN: qp.Number(), InitiatorDepth: 1, Retries: 7}))
	passive := expect(t, server, cm.EventConnectRequest).ID
	check(t, passive.SetQP(b.newQP(t, verbs.RC)))
	check(t, passive.Accept(nil))
	expect(t, client, cm.EventConnectResponse)
	drive(t, active, qp)
	exchange(t, a, b, qp)
	expect(t, server, cm.EventEstablished)
}

func TestOtherTransports(t *testing.T) {
	a, b := startSides(t)
	client, server := newChannel(t), newChannel(t)
	port := b.listenID(t, server).LocalAddr().Port()
	domain := must(b.pd.Device().NewXRCDomain())(t)
	for _, qpType := range []verbs.QPType{verbs.UC, verbs.XRCInitiator} {
		active, qpA := a.resolve(t, client, qpType, b.at(port)), a.newQP(t, qpType)
		check(t, active.SetQP(qpA))
		check(t, active.Connect(nil))
		passive := expect(t, server, cm.EventConnectRequest).ID
		wantError(t, passive.SetQP(b.newQP(t, verbs.RC)), syscall.EINVAL)
		qpB := must(b.pd.NewQP(verbs.QPConfig{Type: passive.Type(), SendCQ: b.cq, RecvCQ: b.cq, Domain: domain}))(t)
		check(t, passive.SetQP(qpB))
		check(t, passive.Accept(nil))
		expect(t, client, cm.EventEstablished)
		expect(t, server, cm.EventEstablished)
		if must(qpA.Query())(t).PeerQPN != qpB.Number() || must(qpB.Query())(t).PeerQPN != qpA.Number() {
			t.Errorf("the %s QPs do not point at each other", qpType)
		}
	}
}

func TestMigrateAndClose(t *testing.T) {
	a, b := startSides(t)
	client, first, second := newChannel(t), newChannel(t), newChannel(t)
	listener := b.listenID(t, first)
	active := a.resolve(t, client, verbs.RC, b.at(listener.LocalAddr().Port()))
	check(t, active.SetQP(a.newQP(t, verbs.RC)))
	check(t, active.Connect(nil))
	readable(first, int(xrocetest.Patience.Milliseconds()))
	listener.Migrate(second)
	if readable(first, 0) || !readable(second, 0) {
		t.Error("the request did not move with its listener")
	}
	check(t, listener.Close())
	if readable(second, 0) {
		t.Error("the request outlived its listener")
	}
	if e := expect(t, client, cm.EventRejected); e.Status() != int(cm.ByApplication) {
		t.Errorf("the status is %d", e.Status())
	}
}

func TestSilentNeighbourDelaysNoOther(t *testing.T) {
	a, b := startSides(t)
	// Replies to this address look for a neighbour that never answers, while a's own
	// requests find their way.
	deaf := netip.MustParseAddr("10.9.0.1")
	xrocetest.IP(t, a.net.Namespace, "address add 10.9.0.1/24 dev "+a.net.Interface)
	xrocetest.IP(t, b.net.Namespace, "route add 10.9.0.0/24 via 10.9.0.7 onlink dev "+b.net.Interface)
	channel := newChannel(t)
	id := must(a.NewID(channel, cm.TCP, verbs.RC))(t)
	l := must(b.Listen(":7471"))(t)
	connect(t, a, b, l, b.at(7471).String(), cm.Options{}, cm.Options{})
	check(t, id.ResolveAddr(netip.AddrPortFrom(deaf, 0), b.at(1), 0))
	expect(t, channel, cm.EventAddrResolved)
	check(t, id.ResolveRoute())
	expect(t, channel, cm.EventRouteResolved)
	check(t, id.SetQP(a.newQP(t, verbs.RC)))
	check(t, id.Connect(nil))
	xrocetest.Eventually(t, "a resend", func() bool { return a.agent.CMStats().Resent > 0 })
	// Were each to wait for the search, these would outlast the first request.
	for range 30 {
		connect(t, a, b, l, b.at(7471).String(), cm.Options{}, cm.Options{})
	}
	if e, ok := channel.Next(); ok {
		t.Errorf("the request from the deaf address has ended in %+v", e)
	}
}

func TestWildcardSpansDevices(t *testing.T) {
	a, b := startSides(t)
	xrocetest.IP(t, b.net.Namespace, "link add one type veth peer name two", "address add 10.8.0.1/24 dev one", "link set one up", "link set two up")
	xrocetest.Attach(t, b.net, agent.Config{Interface: "one"})
	both := openSide(t, b.net, b.agent)

	taken := must(b.Listen(b.at(7471).String()))(t)
	_, err := both.Listen(":7471")
	wantError(t, err, syscall.EADDRINUSE)
	check(t, must(both.Listen("10.8.0.1:7471"))(t).Close())
	check(t, taken.Close())

	l := must(both.ListenStream(":0"))(t)
	port := l.Addr().(cm.Addr).Port()
	for from, addr := range map[*side]netip.Addr{a: b.net.IPv4, both: netip.MustParseAddr("10.8.0.1")} {
		to := netip.AddrPortFrom(addr, port).String()
		must(from.DialStream(patiently(t), to))(t)
		if got := must(l.Accept())(t).LocalAddr().String(); got != to {
			t.Errorf("dialled %s and reached %s", to, got)
		}
	}
}

func TestMulticast(t *testing.T) {
	a, b := startSides(t)
	channel, group := newChannel(t), netip.MustParseAddr("239.1.2.3")
	join := func(s *side, sendOnly bool) (*verbs.QP, *cm.Event) {
		id, qp := must(s.NewID(channel, cm.UDP, verbs.UD))(t), s.newQP(t, verbs.UD)
		check(t, id.Bind(s.at(0)))
		check(t, id.SetQP(qp))
		check(t, id.JoinMulticast(group, sendOnly))
		return qp, expect(t, channel, cm.EventMulticastJoin)
	}
	receiver, _ := join(b, false)
	sender, e := join(a, true)
	buffer := must(b.pd.Alloc(verbs.GRHLen+3, verbs.LocalWrite))(t)
	must(receiver.PostRecv(verbs.RecvWR{Local: buffer.Slice(0, verbs.GRHLen+3)}))(t)
	to := verbs.Destination{AH: must(a.pd.NewAH(e.Path))(t), QPN: e.Params.QPN, QKey: e.Params.QKey}
	must(sender.PostSend(verbs.SendWR{Inline: []byte("all"), To: to}))(t)
	if c := b.complete(t); c.Err() != nil || string(buffer.Bytes()[verbs.GRHLen:]) != "all" {
		t.Errorf("received %q and %v", buffer.Bytes()[verbs.GRHLen:], c.Err())
	}
}
