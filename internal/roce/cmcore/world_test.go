package cmcore

import (
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	port   = 7471
	server = Handle(1)
	delay  = 100 * time.Microsecond
)

// A world is two managers on a wire, with a clock that moves only in run.
type world struct {
	t      *testing.T
	now    mono.Time
	a, b   *node
	flying []flight
	// fate returns when each copy of a message arrives. The default is one, promptly.
	fate func(*mad.Message) []time.Duration
}

type flight struct {
	at    mono.Time
	from  Route
	bytes [mad.Size]byte
}

// A node is a manager and its one client.
type node struct {
	*Manager
	world  *world
	addr   netip.Addr
	mtu    wire.MTU
	client *Client
	events []Event
	sent   []mad.Message
}

// newWorld has b listen on the port.
func newWorld(t *testing.T) *world {
	w := &world{t: t, now: mono.Time(time.Hour)}
	w.a, w.b = w.newNode("192.0.2.1", 1), w.newNode("192.0.2.2", 2)
	w.b.do(Command{Op: Bind, ID: server, Binding: bindingOf("[::]:7471")})
	w.b.do(Command{Op: Listen, ID: server})
	return w
}

func bindingOf(addr string) Binding {
	return Binding{Space: mad.SpaceTCP, Addr: netip.MustParseAddrPort(addr)}
}

func (w *world) newNode(addr string, guid mad.GUID) *node {
	n := &node{world: w, addr: netip.MustParseAddr(addr), mtu: wire.MaxMTU}
	n.Manager = New(n, guid, rand.NewPCG(uint64(guid), uint64(w.now)))
	n.client = &Client{
		User: 1000, OwnsQP: func(qpn wire.QPN) bool { return qpn > 1 },
		Notify: func(e Event) { n.events = append(n.events, e) },
	}
	return n
}

func (n *node) Owns(addr netip.Addr) bool { return addr == n.addr }
func (n *node) MTU() wire.MTU             { return n.mtu }

func (n *node) Send(route Route, message *mad.Message, _ bool) {
	w := n.world
	n.sent = append(n.sent, *message)
	delays := []time.Duration{delay}
	if w.fate != nil {
		delays = w.fate(message)
	}
	for _, d := range delays {
		w.flying = append(w.flying, flight{w.now.Add(d), Route{Local: route.Peer, Peer: route.Local}, message.Encode()})
	}
	slices.SortStableFunc(w.flying, func(x, y flight) int { return int(x.at - y.at) })
}

// lose drops the next count messages of a kind.
func (w *world) lose(kind mad.Kind, count int) {
	w.fate = func(m *mad.Message) []time.Duration {
		if m.Kind == kind && count > 0 {
			count--
			return nil
		}
		return []time.Duration{delay}
	}
}

func (w *world) run(d time.Duration) {
	end := w.now.Add(d)
	for {
		next := min(w.a.Deadline(), w.b.Deadline())
		if len(w.flying) > 0 {
			next = min(next, w.flying[0].at)
		}
		if w.now = min(next, end); next > end {
			return
		}
		w.a.Expire(w.now)
		w.b.Expire(w.now)
		if len(w.flying) > 0 && w.flying[0].at <= w.now {
			f := w.flying[0]
			w.flying = w.flying[1:]
			w.deliver(f.from, f.bytes[:])
		}
	}
}

func (w *world) deliver(from Route, b []byte) {
	message, err := mad.Parse(b)
	for _, n := range []*node{w.a, w.b} {
		if err == nil && n.addr == from.Local {
			n.Receive(w.now, from, message)
		}
	}
}

func (n *node) try(command Command) *Error {
	_, err := n.Do(n.world.now, n.client, command)
	return err
}

// do runs a command, and lets the messages that follow at once arrive.
func (n *node) do(command Command) {
	n.world.t.Helper()
	if err := n.try(command); err != nil {
		n.world.t.Fatal(err)
	}
	n.world.run(20 * delay)
}

func (w *world) connectCommand(id Handle, qpn wire.QPN) Command {
	offer := mad.Offer{QPN: qpn, Terms: mad.Terms{MTU: wire.MaxMTU}}
	return Command{Op: Connect, ID: id, Local: w.a.addr, Peer: netip.AddrPortFrom(w.b.addr, port), Offer: offer}
}

func (w *world) dial(command Command) {
	w.t.Helper()
	w.a.do(Command{Op: Bind, ID: command.ID, Binding: bindingOf("0.0.0.0:0")})
	w.a.do(command)
}

func acceptCommand(id Handle) Command {
	return Command{Op: Accept, ID: id, Offer: mad.Offer{QPN: 100 + wire.QPN(id%1_000_003)}}
}

// establish connects a's ID, and returns b's.
func (w *world) establish(id Handle, qpn wire.QPN) Handle {
	w.t.Helper()
	w.dial(w.connectCommand(id, qpn))
	passive := w.b.expect(Requested).ID
	w.b.do(acceptCommand(passive))
	w.a.expect(Replied)
	w.a.do(Command{Op: Establish, ID: id})
	w.b.expect(Established)
	return passive
}

// expect requires that exactly these events have come, Unconfirmed aside, and returns the last.
func (n *node) expect(types ...EventType) (last Event) {
	n.world.t.Helper()
	var got []EventType
	for _, e := range n.events {
		if e.Type != Unconfirmed {
			got, last = append(got, e.Type), e
		}
	}
	if !slices.Equal(got, types) {
		n.world.t.Fatalf("%s has events %+v, want types %v", n.addr, n.events, types)
	}
	n.events = nil
	return last
}

func (n *node) count(kind mad.Kind) (count int) {
	for _, m := range n.sent {
		if m.Kind == kind {
			count++
		}
	}
	return count
}

// wantEmpty drops both clients, and requires that in time nothing at all is left.
func (w *world) wantEmpty() {
	w.t.Helper()
	w.a.Drop(w.now, w.a.client)
	w.b.Drop(w.now, w.b.client)
	w.run(2 * answerTimeout)
	for _, n := range []*node{w.a, w.b} {
		if left := len(n.ports) + len(n.users) + len(n.byID) + len(n.byRequest) + len(n.byPeerQP) + len(n.timers) + len(n.peerPorts) + len(n.early); left != 0 || n.stats.TimeWait != 0 {
			w.t.Fatalf("%s still holds %+v", n.addr, *n.Manager)
		}
	}
}
