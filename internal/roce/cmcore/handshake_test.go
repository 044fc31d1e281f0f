package cmcore

import (
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

func TestEachMessageMayBeLost(t *testing.T) {
	for _, kind := range []mad.Kind{mad.REQ, mad.REP, mad.RTU, mad.DREQ, mad.DREP} {
		t.Run(kind.String(), func(t *testing.T) {
			w := newWorld(t)
			w.lose(kind, 1)
			step := func(n *node, command Command) {
				n.do(command)
				w.run(2 * firstResend)
			}
			w.dial(w.connectCommand(1, 5))
			w.run(2 * firstResend)
			passive := w.b.expect(Requested).ID
			step(w.b, acceptCommand(passive))
			w.a.expect(Replied)
			w.a.do(Command{Op: Establish, ID: 1})
			w.run(time.Second)
			w.b.expect(Established)
			step(w.a, Command{Op: Disconnect, ID: 1})
			w.b.expect(Disconnected)
			step(w.b, Command{Op: Disconnect, ID: passive})
			w.run(2 * time.Second)
			w.a.expect(Disconnected, TimeWaitOver)
			w.b.expect(TimeWaitOver)
			w.wantEmpty()
		})
	}
}

func TestClosedPortIsRefusedAtOnce(t *testing.T) {
	w := newWorld(t)
	w.b.do(Command{Op: Close, ID: server})
	w.dial(w.connectCommand(1, 5))
	if e := w.a.expect(Rejected); e.Reason != mad.NoListener || w.b.Stats().IDs != 0 {
		t.Errorf("got %+v, and the server holds %+v", e, w.b.Stats())
	}
}

func TestConnectedPeerMayBeatTheListener(t *testing.T) {
	w := newWorld(t)
	w.establish(1, 5)
	w.b.do(Command{Op: Close, ID: server})
	w.dial(w.connectCommand(3, 6))
	w.run(earlyWait)
	if e := w.a.expect(Rejected); e.Reason != mad.NoListener {
		t.Errorf("with no listener in time, got %+v", e)
	}
	w.dial(w.connectCommand(5, 7))
	w.b.do(Command{Op: Bind, ID: server, Binding: bindingOf("[::]:7471")})
	w.b.do(Command{Op: Listen, ID: server})
	w.b.expect(Requested)
	w.a.expect()
	w.wantEmpty()
}

func TestSilenceEndsInUnreachable(t *testing.T) {
	w := newWorld(t)
	w.lose(mad.REQ, 1000)
	w.dial(w.connectCommand(1, 5))
	w.run(answerTimeout - time.Second)
	w.a.expect()
	w.run(time.Second)
	w.a.expect(Unreachable)
	if count := w.a.count(mad.REQ); count < 10 || count > 1+maxResends {
		t.Errorf("sent %d REQs", count)
	}
	w.wantEmpty()
}

func TestMRAKeepsASlowPeerAlive(t *testing.T) {
	w := newWorld(t)
	w.dial(w.connectCommand(1, 5))
	w.run(3 * answerTimeout)
	w.b.do(acceptCommand(w.b.expect(Requested).ID))
	w.run(3 * answerTimeout)
	w.a.expect(Replied)
	w.a.do(Command{Op: Establish, ID: 1})
	w.b.expect(Established)

	w.dial(w.connectCommand(3, 6))
	w.run(5 * answerTimeout)
	w.b.expect(Requested, Rejected)
	if e := w.a.expect(Rejected); e.Reason != mad.TimedOut {
		t.Errorf("a request that nobody reads ended in %+v", e)
	}
}

func TestLostRejectionIsRepeated(t *testing.T) {
	w := newWorld(t)
	w.lose(mad.REJ, 1)
	w.dial(w.connectCommand(1, 5))
	passive := w.b.expect(Requested).ID
	w.b.do(Command{Op: Reject, ID: passive, Private: []byte("no")})
	w.b.do(Command{Op: Close, ID: passive})
	w.run(time.Second)
	w.b.expect()
	if e := w.a.expect(Rejected); e.Reason != mad.ByApplication || string(e.Private[:3]) != "no\x00" {
		t.Errorf("got %+v", e)
	}
}

func TestWithdrawnRequest(t *testing.T) {
	w := newWorld(t)
	w.dial(w.connectCommand(1, 5))
	w.a.do(Command{Op: Close, ID: 1})
	w.b.do(acceptCommand(w.b.expect(Requested, Rejected).ID))
	if w.b.count(mad.REP) != 0 {
		t.Error("a withdrawn request was answered")
	}
}

func TestSimultaneousDisconnect(t *testing.T) {
	w := newWorld(t)
	passive := w.establish(1, 5)
	if err := w.a.try(Command{Op: Disconnect, ID: 1}); err != nil {
		t.Fatal(err)
	}
	w.b.do(Command{Op: Disconnect, ID: passive})
	w.a.expect(Disconnected)
	w.b.expect(Disconnected)
	w.wantEmpty()
}

func TestDeadClientIsDisconnectedAndMayReturn(t *testing.T) {
	w := newWorld(t)
	w.establish(1, 5)
	w.a.Drop(w.now, w.a.client)
	w.run(10 * delay)
	w.b.expect(Disconnected)
	w.establish(1, 5)
}

func TestRestartedHostMeetsItsStaleConnection(t *testing.T) {
	w := newWorld(t)
	w.establish(1, 5)
	w.a = w.newNode("192.0.2.1", 1)
	w.dial(w.connectCommand(1, 5))
	w.b.expect(Disconnected)
	w.run(2 * staleDelay)
	w.b.do(acceptCommand(w.b.expect(Requested).ID))
	w.a.expect(Replied)
	if w.b.sent[2].Reason != mad.Stale {
		t.Errorf("the server sent %+v", w.b.sent)
	}
}

func TestRestartedServerReusesAQP(t *testing.T) {
	w := newWorld(t)
	old := acceptCommand(w.establish(1, 5))
	w.b = w.newNode("192.0.2.2", 2)
	w.b.do(Command{Op: Bind, ID: server, Binding: bindingOf("[::]:7471")})
	w.b.do(Command{Op: Listen, ID: server})
	w.dial(w.connectCommand(3, 6))
	old.ID = w.b.expect(Requested).ID
	w.b.do(old)
	if e := w.a.expect(Disconnected); e.ID != 1 {
		t.Errorf("got %+v", e)
	}
	w.run(2 * staleDelay)
	w.b.do(acceptCommand(w.b.expect(Rejected, Requested).ID))
	w.a.expect(Replied)
}

func TestDREQWaitsForATakeover(t *testing.T) {
	w := newWorld(t)
	w.dial(w.connectCommand(1, 5))
	request := w.b.expect(Requested)
	restore := acceptCommand(request.ID)
	w.b.do(restore)
	w.a.do(Command{Op: Establish, ID: 1})

	w.b = w.newNode("192.0.2.2", 2)
	w.b.TakeOver(w.now)
	w.a.do(Command{Op: Disconnect, ID: 1})
	w.run(takeoverGrace / 2)
	restore.Op, restore.Memo = Restore, request.Memo
	w.b.do(restore)
	w.run(takeoverGrace)
	w.b.expect(Disconnected)
	w.wantEmpty()
}

func TestTermsAreLoweredToSuitThePeer(t *testing.T) {
	w := newWorld(t)
	w.b.mtu = 1024
	command := w.connectCommand(1, 5)
	command.Offer.ECE = mad.ECE{Vendor: 1, Options: 2}
	w.dial(command)
	w.b.do(Command{Op: Reject, ID: w.b.expect(Requested).ID, Reason: mad.VendorOptionDenied})
	request := w.b.expect(Requested)
	w.b.do(acceptCommand(request.ID))
	if reply := w.a.expect(Replied); reply.Offer.MTU != 1024 || request.Offer.MTU != 1024 || request.Offer.ECE != (mad.ECE{}) {
		t.Errorf("agreed on %+v and %+v", request.Offer, reply.Offer)
	}
}

func TestLookupSurvivesALostReply(t *testing.T) {
	w := newWorld(t)
	binding := bindingOf("0.0.0.0:9000")
	binding.Datagram = true
	w.b.do(Command{Op: Bind, ID: 3, Binding: binding})
	w.b.do(Command{Op: Listen, ID: 3})
	w.lose(mad.SIDRREP, 1)
	command := w.connectCommand(1, 0)
	command.Peer, command.Offer.Transport = netip.AddrPortFrom(w.b.addr, 9000), mad.UD
	w.dial(command)
	passive := w.b.expect(Requested).ID
	w.b.do(acceptCommand(passive))
	w.run(time.Second)
	w.b.expect()
	if e := w.a.expect(Replied); e.Offer.QPN != acceptCommand(passive).Offer.QPN {
		t.Errorf("got %+v", e)
	}
	w.wantEmpty()
}

func TestDREQMustComeFromThePeerAndNameTheQP(t *testing.T) {
	w := newWorld(t)
	passive := w.establish(1, 5)
	rtu := w.a.sent[1]
	send := func(from netip.Addr, qpn wire.QPN) {
		b := mad.Message{Kind: mad.DREQ, LocalID: rtu.LocalID, RemoteID: rtu.RemoteID, Offer: mad.Offer{QPN: qpn}}.Encode()
		w.deliver(Route{Local: w.b.addr, Peer: from}, b[:])
	}
	qpn := acceptCommand(passive).Offer.QPN
	send(netip.MustParseAddr("192.0.2.3"), qpn)
	send(w.a.addr, qpn+1)
	w.b.expect()
	send(w.a.addr, qpn)
	w.b.expect(Disconnected)
}

func TestLossDuplicatesAndReordering(t *testing.T) {
	const connections = 20
	for seed := range uint64(50) {
		w, random := newWorld(t), rand.New(rand.NewPCG(seed, 0))
		w.fate = func(*mad.Message) (delays []time.Duration) {
			for range [...]int{0, 1, 1, 1, 1, 1, 1, 2, 2, 3}[random.IntN(10)] {
				delays = append(delays, time.Duration(random.Int64N(int64(200*time.Millisecond))))
			}
			return delays
		}
		for i := range connections {
			w.dial(w.connectCommand(Handle(2*i+1), wire.QPN(i+2)))
		}
		seen := map[*node]map[EventType]int{w.a: {}, w.b: {}}
		for range 3000 {
			w.run(10 * time.Millisecond)
			for _, n := range []*node{w.a, w.b} {
				events := n.events
				n.events = nil
				for _, e := range events {
					seen[n][e.Type]++
					n.react(e)
				}
			}
		}
		for _, got := range []int{
			seen[w.b][Requested], seen[w.a][Replied], seen[w.b][Established],
			seen[w.a][Disconnected], seen[w.b][Disconnected], seen[w.a][TimeWaitOver], seen[w.b][TimeWaitOver],
		} {
			if got != connections {
				t.Fatalf("seed %d: the events by type were %v and %v", seed, seen[w.a], seen[w.b])
			}
		}
		w.wantEmpty()
	}
}

// react is an application that accepts, and disconnects once established.
func (n *node) react(e Event) {
	switch e.Type {
	case Requested:
		n.do(acceptCommand(e.ID))
	case Replied:
		n.do(Command{Op: Establish, ID: e.ID})
	case Established, Disconnected:
		n.do(Command{Op: Disconnect, ID: e.ID})
	default:
	}
}
