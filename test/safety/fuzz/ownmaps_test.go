package fuzz_test

import (
	"bytes"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

func bytesOf[T any](record *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(record)), unsafe.Sizeof(*record))
}

// secret is in every packet for the neighbour. The rogue never writes its bytes twice in a row.
const secret = 0xc7c7c7c7

func showsSecret(b []byte) bool { return bytes.Contains(b, []byte{0xc7, 0xc7, 0xc7}) }

// A rogue is a context whose library never runs, and whose maps the tape rewrites.
type rogue struct {
	*node
	targets []*target
	// records are those in use, and pristine is how each began.
	records, pristine [][]byte
}

func newRogue(host, peer *simnet.Host) *rogue {
	r := &rogue{node: newNode(host, peer)}
	state := r.State()
	for _, kind := range []verbs.QPType{verbs.UD, verbs.RC, verbs.UC, verbs.XRCTarget} {
		q := r.newTarget(&tape{}, kind, verbs.AllExtensions)
		r.targets = append(r.targets, q)
		// Most of a QP is the replay table and the report, so the rest is listed again.
		r.records = append(r.records, bytesOf(q.shared), bytesOf(q.shared)[:64], bytesOf(&q.shared.Responder),
			bytesOf(&state.RecvQueues[q.shared.RecvQueue])[:32])
		if q.srq != nil {
			r.records = append(r.records, bytesOf(&state.RecvQueues[q.srq.Number()])[:32])
		}
	}
	for _, a := range r.arenas {
		for _, mr := range []*verbs.MR{a.open, a.local} {
			r.records = append(r.records, bytesOf(&state.Keys[maps.KeyIndex(mr.Key())]))
		}
	}
	for _, record := range r.records {
		r.pristine = append(r.pristine, slices.Clone(record))
	}
	r.Stop()
	return r
}

func (r *rogue) restore() {
	for i, record := range r.records {
		copy(record, r.pristine[i])
	}
}

func (r *rogue) scribble(t *tape, neighbour verbs.QPN) {
	record := pick(t, r.records...)
	word := (*uint32)(unsafe.Pointer(&record[t.below(len(record)/4)*4]))
	value := pick(t, 0, 1, 3, *word+1, ^uint32(0), uint32(maps.MaxSegments), uint32(neighbour), uint32(t.uint(4)))
	// Without this the secret could be the rogue's own doing.
	if !bytes.Contains(bytesOf(&value), []byte{0xc7}) {
		*word = value
	}
}

// checkInbox empties it.
func (r *rogue) checkInbox(t *testing.T) {
	inbox := &r.State().Inbox
	defer inbox.Release()
	for record, payload := inbox.Next(inbox.End()); record != nil; record, payload = inbox.Next(inbox.End()) {
		if showsSecret(bytesOf(record)) || showsSecret(payload) {
			t.Fatalf("the inbox shows part of the neighbour's packet: %+x % x", *record, payload)
		}
	}
}

// FuzzOwnMaps lets one context write anything into its maps, and send anything
// from the network to itself or by the local program to a neighbour, whose keys it
// knows. It must neither change the neighbour, nor see or lose it its packets.
func FuzzOwnMaps(f *testing.F) {
	fuzz(f, func(tb testing.TB) func(*testing.T, *tape) {
		net := simnet.New(tb)
		hosts := net.AddHosts(2)
		r, n := newRogue(hosts[0], hosts[1]), newNode(hosts[0], hosts[1])
		net.Tap = func(*simnet.Host, []byte) bool { return false }
		return func(t *testing.T, tp *tape) {
			defer r.restore()
			connected, datagram := n.newTarget(&tape{}, verbs.RC, verbs.AllExtensions), n.newTarget(&tape{}, verbs.UD, 0)
			defer connected.close()
			defer datagram.close()
			was := *connected.shared
			for tp.more() {
				r.act(t, tp, connected, datagram)
			}
			net.Run(time.Millisecond)
			if connected.shared.Responder != was.Responder {
				t.Fatalf("the neighbour's QP was %+v, and is %+v", was.Responder, connected.shared.Responder)
			}
			for i, a := range n.arenas {
				if clear(a.local.Bytes()); !bytes.Equal(a.bytes, a.pristine) {
					t.Fatal("the neighbour's memory has changed")
				}
				if showsSecret(r.arenas[i].bytes) {
					t.Fatal("the neighbour's data is in the rogue's memory")
				}
			}
			r.checkMulticast(t, datagram)
		}
	})
}

func (r *rogue) act(t *testing.T, tp *tape, connected, datagram *target) {
	q := pick(tp, r.targets...)
	switch tp.below(8) {
	case 0, 1:
		r.scribble(tp, connected.Number())
		return
	case 2:
		r.InjectLocal(connected.single(tp, connected.request(tp, 0)))
		return
	case 3:
		r.restore()
	}
	// The neighbour's packet leaves what it can in XDP's workspace.
	template := datagram.envelope.Template()
	r.Host.Inject(template.Frame(&wire.Header{
		Opcode: pick[wire.Opcode](tp, 0x65, 0x0b, 0x13, 0xb7), PKey: wire.DefaultPKey, DestQPN: datagram.Number(),
		QKey: secret, SourceQPN: secret >> 8, Imm: secret, Key: secret, Length: secret, SRQ: secret >> 8,
		Address: secret<<32 | secret, Operand: secret, Compare: secret,
	}, bytes.Repeat([]byte{0xc7}, 600)))

	frame := q.single(tp, pick(tp, q.request(tp, pick(tp, 0, 0, 0, 1, -1)), q.request(tp, 0), q.response(tp, 0)))
	if tp.oneIn(6) {
		frame = q.bundle(tp, wire.OpcodeRequestBundle, func(i int) packet { return q.request(tp, i) })
	}
	if showsSecret(frame) {
		return
	}
	if verdict, out := r.Host.Inject(frame); verdict > simnet.Reply || verdict < simnet.Drop || showsSecret(out) {
		t.Fatalf("verdict %v, with % x", verdict, out)
	}
	r.checkInbox(t)
}

// checkMulticast requires that a member after the rogue still gets its copy.
func (r *rogue) checkMulticast(t *testing.T, member *target) {
	var done [4 * receives]verbs.Completion
	rig.Must(member.cq.Poll(done[:]))
	member.postReceives(&tape{})
	envelope := member.envelope
	envelope.Dest = group
	template := envelope.Template()
	r.Host.Inject(template.Frame(&wire.Header{Opcode: 0x65, PKey: wire.DefaultPKey, DestQPN: wire.QPN(wire.MaxPSN), QKey: qkey, Imm: 99}, nil))
	r.checkInbox(t)
	if n := rig.Must(member.cq.Poll(done[:])); n != 1 || done[0].Imm != 99 {
		t.Fatalf("the neighbour got %+v for one datagram to its group", done[:n])
	}
}
