package fuzz_test

import (
	"encoding/binary"
	"maps"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

// A world is a node whose every frame is checked and then dropped.
type world struct {
	*node
	net *simnet.Network
}

func newWorld(tb testing.TB) *world { return newWorldOn(tb, simnet.New(tb)) }

func newWorldOn(tb testing.TB, net *simnet.Network) *world {
	w := &world{net: net}
	hosts := w.net.AddHosts(2)
	w.node = newNode(hosts[0], hosts[1])
	w.net.Tap = func(_ *simnet.Host, frame []byte) bool {
		checkSent(tb, frame)
		return false
	}
	return w
}

// checkSent requires that a frame is well formed, and that its pad and payload leak nothing.
func checkSent(tb testing.TB, frame []byte) {
	var p wire.Packet
	if err := p.Parse(frame); err != nil || !p.ICRCOK {
		tb.Fatalf("a frame has a wrong ICRC or does not parse (%v): % x", err, frame)
	}
	packets := []wire.Packet{p}
	if p.Opcode == wire.OpcodeRequestBundle || p.Opcode == wire.OpcodeResponseBundle {
		packets = rig.Must(p.Unbundle())
	}
	for _, p := range packets {
		pad := p.Payload[len(p.Payload):][:-len(p.Payload)&3]
		if slices.ContainsFunc(pad, func(b byte) bool { return b != 0 }) ||
			showsGuard(p.Payload) || showsGuard(binary.BigEndian.AppendUint64(nil, p.Original)) {
			tb.Fatalf("%s leaks: % x", p.Opcode, frame)
		}
	}
}

// inject requires that XDP passes a frame on, answers it, takes it, or counts why not.
func (w *world) inject(t *testing.T, q *target, frame []byte) {
	accepted := func() uint64 { return q.shared.Responder.Packets + w.State().Inbox.End() }
	before, took := w.Host.Counters(), accepted()
	verdict, out := w.Host.Inject(frame)
	switch verdict {
	case simnet.Reply:
		checkSent(t, out)
	case simnet.Pass:
		if !slices.Equal(out, frame) {
			t.Fatalf("XDP has changed a frame that it passes on: % x", frame)
		}
	case simnet.Drop:
		after := w.Host.Counters()
		maps.DeleteFunc(after, func(name string, count uint64) bool {
			return count == before[name] || !strings.HasPrefix(name, "drop_") && name != "duplicate_requests"
		})
		if len(after) == 0 && accepted() == took {
			t.Fatalf("a frame was dropped for no counted reason: % x", frame)
		}
		if after["drop_bad_state"] != 0 {
			t.Fatalf("a frame has led XDP to state that makes no sense: % x", frame)
		}
	default:
		t.Fatalf("verdict %v on % x", verdict, frame)
	}
}

// serve feeds frames to one QP after another, since a bad one may end a QP's life.
func (w *world) serve(t *testing.T, tp *tape, newTarget func() *target, frame func(*target) []byte) {
	w.Host.SetReplies(!tp.oneIn(8))
	for tp.more() {
		q := newTarget()
		for mourned := 0; tp.more() && mourned < 2; mourned += int(q.shared.Responder.Failed) {
			// The library falls behind at times, so that XDP has to queue.
			if w.inject(t, q, frame(q)); tp.oneIn(2) {
				w.net.Run(pick(tp, 10*time.Microsecond, time.Millisecond))
			}
		}
		w.net.Run(time.Millisecond)
		var done [2 * receives]verbs.Completion
		if n := rig.Must(q.cq.Poll(done[:])); n > receives {
			t.Fatalf("%d receives have made %d completions", receives, n)
		}
		q.close()
	}
	w.checkGuards(t)
}

func (w *world) checkGuards(t *testing.T) {
	for _, a := range w.arenas {
		defer a.reset()
		a.checkGuards(t)
	}
}

func FuzzResponder(f *testing.F) {
	fuzz(f, func(tb testing.TB) func(*testing.T, *tape) {
		w := newWorld(tb)
		return func(t *testing.T, tp *tape) {
			w.serve(t, tp, func() *target {
				q := w.newTarget(tp, pick(tp, verbs.RC, verbs.RC, verbs.XRCTarget, verbs.UC, verbs.UD), 0)
				if q.service == wire.RC {
					q.bindWindow(tp)
				}
				return q
			}, func(q *target) []byte { return q.single(tp, q.request(tp, pick(tp, 0, 0, 0, 0, 0, 0, -1, -2))) })
		}
	})
}

// FuzzExtensions is FuzzResponder with bundles, and with packets that come early.
func FuzzExtensions(f *testing.F) {
	fuzz(f, func(tb testing.TB) func(*testing.T, *tape) {
		w := newWorld(tb)
		return func(t *testing.T, tp *tape) {
			w.serve(t, tp, func() *target {
				return w.newTarget(tp, pick(tp, verbs.RC, verbs.XRCTarget), verbs.AllExtensions)
			}, func(q *target) []byte {
				ahead := pick(tp, 0, 0, 0, 1, 1, 2, 3, -2, 510)
				if tp.oneIn(2) {
					return q.single(tp, q.request(tp, ahead))
				}
				return q.bundle(tp, wire.OpcodeRequestBundle, func(i int) packet { return q.request(tp, ahead+i) })
			})
		}
	})
}

var workLengths = []int{0, 1, 8, 255, 1500, regionLen}

func (q *target) work(t *tape, id int) verbs.SendWR {
	wr := verbs.SendWR{ID: uint64(id), Op: pick(t, verbs.Read, verbs.Read, verbs.Write, verbs.Send, verbs.FetchAdd, verbs.Flush)}
	a := pick(t, q.node.arenas...)
	switch wr.Op {
	case verbs.Read:
		wr.Local = buffer(t, a.local, pick(t, workLengths...))
	case verbs.FetchAdd:
		wr.Local = buffer(t, a.local, 8)
	case verbs.Flush:
		wr.FlushScope = verbs.FlushGlobal
	default:
		wr.Local = buffer(t, a.readOnly, pick(t, workLengths...))
	}
	return wr
}

// FuzzRequester answers posted work with any responses, selective ACKs, CNPs and
// bundles. Each request must complete once and in order, if only by timing out.
func FuzzRequester(f *testing.F) {
	fuzz(f, func(tb testing.TB) func(*testing.T, *tape) {
		w := newWorld(tb)
		return func(t *testing.T, tp *tape) {
			for tp.more() {
				q := w.newTarget(tp, pick(tp, verbs.RC, verbs.XRCInitiator), pick(tp, verbs.AllExtensions, verbs.AllExtensions, 0))
				w.answerWork(t, tp, q)
				q.close()
			}
			w.checkGuards(t)
		}
	})
}

func (w *world) answerWork(t *testing.T, tp *tape, q *target) {
	posted, completed := 1+tp.below(12), 0
	for id := range posted {
		rig.Must(q.PostSend(q.work(tp, id+1)))
	}
	finished := func() bool {
		var done [32]verbs.Completion
		for _, c := range done[:rig.Must(q.cq.Poll(done[:]))] {
			if c.ID == 0 && c.Status == verbs.ErrFlushed { // a receive
				continue
			}
			if completed++; c.ID != uint64(completed) {
				t.Fatalf("work %d has completed in place of %d", c.ID, completed)
			}
		}
		return completed >= posted
	}
	for tp.more() && !finished() {
		psn := wire.PSN(q.shared.Report.UnackedPsn)
		if tp.oneIn(4) {
			w.inject(t, q, q.bundle(tp, wire.OpcodeResponseBundle, func(i int) packet { return q.response(tp, psn+wire.PSN(i)) }))
		} else {
			w.inject(t, q, q.single(tp, q.response(tp, psn)))
		}
		w.net.Run(pick(tp, 0, 10*time.Microsecond, 10*time.Microsecond, time.Millisecond, 100*time.Millisecond))
	}
	if !w.net.RunUntil(time.Minute, finished) {
		t.Fatalf("only %d of %d requests have completed: %+v", completed, posted, rig.Must(q.Query()))
	}
	w.net.Run(time.Second)
	if finished(); completed > posted {
		t.Fatalf("%d requests have made %d completions", posted, completed)
	}
}
