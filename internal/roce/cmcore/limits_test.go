package cmcore

import (
	"maps"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

func TestPorts(t *testing.T) {
	reuse := func(b Binding) Binding { b.Reuse = true; return b }
	v6Only := func(b Binding) Binding { b.V6Only = true; return b }
	udp := func(b Binding) Binding { b.Space = mad.SpaceUDP; return b }
	any4, any6, own := bindingOf("0.0.0.0:2000"), bindingOf("[::]:2000"), bindingOf("192.0.2.1:2000")
	for name, c := range map[string]struct {
		first, second Binding
		user          uint32
		want          unix.Errno
	}{
		"same address":              {own, own, 1000, unix.EADDRINUSE},
		"wildcard over specific":    {own, any4, 1000, unix.EADDRINUSE},
		"specific under dual stack": {any6, own, 1000, unix.EADDRINUSE},
		"dual stack over IPv4":      {any4, any6, 1000, unix.EADDRINUSE},
		"IPv6 only":                 {any4, v6Only(any6), 1000, 0},
		"another space":             {own, udp(own), 1000, 0},
		"reuse":                     {reuse(own), reuse(own), 1000, 0},
		"reuse by one":              {own, reuse(own), 1000, unix.EADDRINUSE},
		"reuse by another user":     {reuse(own), reuse(own), 1001, unix.EADDRINUSE},
		"foreign address":           {own, bindingOf("192.0.2.9:1999"), 1000, unix.EADDRNOTAVAIL},
		"low port":                  {own, bindingOf("0.0.0.0:80"), 1000, unix.EACCES},
		"low port as root":          {own, bindingOf("0.0.0.0:80"), 0, 0},
	} {
		w := newWorld(t)
		w.a.do(Command{Op: Bind, ID: 1, Binding: c.first})
		var got unix.Errno
		if _, err := w.a.Do(w.now, &Client{User: c.user}, Command{Op: Bind, ID: 1, Binding: c.second}); err != nil {
			got = err.Errno
		}
		if got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}

func TestClientsKeepToTheirOwn(t *testing.T) {
	w := newWorld(t)
	if _, _ = w.b.Do(w.now, &Client{}, Command{Op: Close, ID: server}); w.b.Stats().Ports != 1 {
		t.Error("a client closed another's listener")
	}
	w.dial(w.connectCommand(1, 5))
	if err := w.b.try(Command{Op: Accept, ID: w.b.expect(Requested).ID, Offer: mad.Offer{QPN: 1}}); err == nil || err.Errno != unix.EPERM {
		t.Errorf("accepting with a foreign QP gave %v", err)
	}
	binding := bindingOf("0.0.0.0:2000")
	binding.Reuse = true
	w.a.do(Command{Op: Bind, ID: 3, Binding: binding})
	w.a.do(Command{Op: Bind, ID: 5, Binding: binding})
	if err := w.a.try(Command{Op: Listen, ID: 5}); err == nil || err.Errno != unix.EADDRINUSE {
		t.Errorf("listening on a shared port gave %v", err)
	}
}

func TestFloodIsBounded(t *testing.T) {
	const requests = 100_000
	for name, service := range map[string]mad.Service{"open port": mad.SpaceTCP.Service(port), "closed port": mad.SpaceTCP.Service(1)} {
		w := newWorld(t)
		w.dial(w.connectCommand(1, 5))
		w.b.expect(Requested)
		w.fate = func(*mad.Message) []time.Duration { return nil }
		request := w.a.sent[0]
		request.Service = service
		for i := range requests {
			request.LocalID, request.QPN = mad.CommID(i%50_000), wire.QPN(10+i%50_000)
			b := request.Encode()
			w.deliver(Route{Local: w.b.addr, Peer: w.a.addr}, b[:])
			w.run(time.Second / requests)
		}
		stats := w.b.Stats()
		if stats.Connections > defaultBacklog || len(w.b.events) > defaultBacklog || stats.Throttled == 0 || len(w.b.sent) > answerRate+answerBurst {
			t.Errorf("%s: a second's flood drew %d answers and %d events, and left %+v", name, len(w.b.sent), len(w.b.events), stats)
		}
		w.wantEmpty()
	}
}

func TestWithdrawnRequestsCannotPileUp(t *testing.T) {
	w := newWorld(t)
	withdraw := func() {
		w.dial(w.connectCommand(1, 5))
		w.a.do(Command{Op: Close, ID: 1})
	}
	for range defaultBacklog + 10 {
		withdraw()
	}
	if stats := w.b.Stats(); stats.IDs != 1+defaultBacklog || stats.Deferred != 10 {
		t.Errorf("a listener that reads nothing holds %+v", stats)
	}
	w.b.do(Command{Op: Close, ID: w.b.events[0].ID})
	w.b.events = nil
	withdraw()
	w.b.expect(Requested, Rejected)
}

// FuzzManager mixes commands with altered copies of the messages so far. Whatever
// happens, nothing may panic or stay behind.
func FuzzManager(f *testing.F) {
	f.Add([]byte{0, 3, 0, 1, 4, 2, 0, 6, 3, 2, 0, 0, 0, 7, 1, 3, 200, 0, 1, 8, 2})
	f.Add([]byte{2, 17, 1, 2, 27, 9, 1, 5, 4, 0, 8, 1, 2, 17, 3, 1, 7, 2, 3, 255, 0})
	f.Fuzz(func(t *testing.T, script []byte) {
		w := newWorld(t)
		w.establish(1, 5)
		w.dial(w.connectCommand(3, 6))
		for ; len(script) >= 3; script = script[3:] {
			from, to := w.a, w.b
			if script[0]&1 != 0 {
				from, to = to, from
			}
			switch x, y := script[1], script[2]; script[0] & 6 {
			case 0:
				command := w.connectCommand(Handle(y%8), wire.QPN(y/8))
				if ids := slices.Sorted(maps.Keys(from.client.ids)); x >= 128 && len(ids) > 0 {
					command.ID = ids[int(y)%len(ids)]
				}
				command.Memo = Memo{Route: Route{Local: from.addr, Peer: to.addr}, ID: mad.CommID(y)}
				command.Op, command.Binding = Op(x%11), bindingOf("0.0.0.0:0")
				_ = from.try(command) // most make no sense
			case 2:
				b := from.sent[int(script[0]>>3)%len(from.sent)].Encode()
				b[x] ^= y
				w.deliver(Route{Local: to.addr, Peer: from.addr}, b[:])
			default:
				w.run(time.Duration(x) * time.Duration(y) * time.Millisecond)
			}
		}
		w.wantEmpty()
	})
}
