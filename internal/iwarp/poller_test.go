package iwarp_test

import (
	"bytes"
	"testing"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// poll waits for a completion without ever sleeping.
func (e *end) poll(want verbs.Status) {
	e.tb.Helper()
	var done [1]verbs.Completion
	for ctx := patiently(e.tb); rig.Must(e.cq.Poll(done[:])) == 0; {
		check(e.tb, ctx.Err())
	}
	if done[0].Status != want {
		e.tb.Fatalf("%s ended with %q, want %q", done[0].Op, done[0].Status, want)
	}
}

// A program that polls for one connection's messages has that one taken out of the epoll set.
func TestWhatFollowsAStreakOfArrivals(t *testing.T) {
	const streak = 200
	program := start(t, cm.IWARPOptions{})
	for name, follow := range map[string]func(*testing.T, *end, *peer){
		"the program stops polling": func(_ *testing.T, _ *end, p *peer) {
			p.ping(1)
			p.ping(2)
		},
		"another connection": func(t *testing.T, e *end, p *peer) {
			other, q, _ := program.accept(t, usualRequest)
			for msn := range uint32(streak) {
				e.receive(0, len(data))
				p.send(untagged(wire.Send, streak+msn+1), data)
				e.poll(verbs.Success)
			}
			other.receive(0, len(data))
			q.send(untagged(wire.Send, 1), data)
			other.poll(verbs.Success)
			p.ping(1)
		},
		"no receive": func(_ *testing.T, e *end, p *peer) {
			p.write(p.fpdu(untagged(wire.Send, streak+1), data), p.fpdu(untagged(wire.Send, streak+2), data))
			for range 2 {
				program.device.Progress()
				e.receive(0, len(data))
				e.poll(verbs.Success)
			}
			p.ping(1)
		},
		"a long message": func(t *testing.T, e *end, p *peer) {
			for i, size := range []int{mrSize, 1, mrSize, mrSize, 2, 3} {
				e.receive(0, mrSize)
				message := bytes.Repeat([]byte{byte(i + 1)}, size)
				p.send(untagged(wire.Send, uint32(streak+i+1)), message)
				if e.poll(verbs.Success); !bytes.HasPrefix(e.mr.Bytes(), message) {
					t.Fatalf("message %d differs", i)
				}
			}
		},
		"the program closes": func(t *testing.T, e *end, p *peer) {
			check(t, e.conn.Close())
			for _, _, ok := p.next(); ok; { // which fails on a RST, as input that was left would cause
				_, _, ok = p.next()
			}
		},
		"a full socket": func(t *testing.T, e *end, p *peer) {
			const size = 16 << 20
			large := rig.Must(program.pd.Alloc(size, 0))
			rig.Must(e.PostSend(verbs.SendWR{Op: verbs.Write, Local: large.Slice(0, size)}))
			for last := false; !last; program.device.Progress() {
				h, _ := p.expect(wire.Write)
				last = h.Last
			}
			e.poll(verbs.Success)
			check(t, large.Close())
		},
		"the peer closes": func(t *testing.T, e *end, p *peer) {
			e.receive(0, 0)
			check(t, p.Close())
			e.poll(verbs.ErrFlushed)
		},
	} {
		t.Run(name, func(t *testing.T) {
			e, p, _ := program.accept(t, usualRequest)
			for msn := range uint32(streak) {
				e.receive(0, len(data))
				program.device.Progress()
				p.send(untagged(wire.Send, msn+1), data)
				e.poll(verbs.Success)
			}
			follow(t, e, p)
		})
	}
}
