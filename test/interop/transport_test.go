//go:build full

package interop

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/guest"
	"github.com/xroce/xroce/verbs"
)

// side is a QP and its memory, on either stack. Work uses the start of the memory.
type side interface {
	// fill makes the memory a message, and then zeros.
	fill(seed pattern.Seed, length int)
	bytes(length int) []byte
	region() verbs.Remote
	receive()
	// post has an atomic add imm, or swap it for all ones.
	post(op verbs.Op, length int, remote verbs.Remote, imm uint32)
	sent(want verbs.Status)
	received(want verbs.Status) verbs.Completion
	// bind binds the side's one window.
	bind(kind verbs.WindowType, length int) verbs.Remote
}

// native is xroce's side.
type native struct {
	*rig.End
	window *verbs.Window
}

func (n *native) fill(seed pattern.Seed, length int) {
	n.Synchronize()
	clear(n.MR.Bytes())
	seed.Fill(n.Bytes(0, length))
	n.Synchronize()
}

// peek lets the test watch a UC WRITE as it lands.
//
//go:norace
//go:noinline
func peek(b *byte) byte { return *b }

func (n *native) bytes(length int) []byte {
	live, seen := n.Bytes(0, length), make([]byte, length)
	for i := range seen {
		seen[i] = peek(&live[i])
	}
	return seen
}

func (n *native) region() verbs.Remote                        { return n.At(0) }
func (n *native) receive()                                    { n.Recv(0, 0, len(n.MR.Bytes())) }
func (n *native) sent(want verbs.Status)                      { n.Sent(0, want) }
func (n *native) received(want verbs.Status) verbs.Completion { return n.Received(0, want) }

func (n *native) post(op verbs.Op, length int, remote verbs.Remote, imm uint32) {
	wr := verbs.SendWR{Op: op, Local: n.MR.Slice(0, length), Remote: remote, Imm: imm, Operand: uint64(imm)}
	if op == verbs.CompareSwap {
		wr.Compare, wr.Operand = uint64(imm), math.MaxUint64
	}
	n.Post(wr)
}

func (n *native) bind(kind verbs.WindowType, length int) verbs.Remote {
	if n.window == nil {
		n.window = n.NewWindow(kind)
	}
	return n.Bind(n.window, 0, length, verbs.RemoteWrite|verbs.RemoteRead).At(0)
}

// link is a QP of each stack, with one of them in the active role.
type link struct {
	*rig.Case
	kind     verbs.QPType
	from, to side
}

const immediate = 0x01020304

// move carries out an operation, and checks the data and any receive.
func (l *link) move(op verbs.Op, length int, remote verbs.Remote) {
	l.Helper()
	source, sink, want := l.from, l.to, verbs.Completion{Len: length}
	switch op {
	case verbs.Read:
		source, sink = sink, source
	case verbs.SendImm, verbs.WriteImm:
		want.Flags, want.Imm = verbs.HasImm, immediate
	case verbs.SendInvalidate:
		want.Flags, want.Invalidated = verbs.HasInvalidated, remote.Key
	default:
	}
	if l.kind == verbs.UD {
		want.Len += verbs.GRHLen
	}
	seed, receives := pattern.Seed(length), op != verbs.Read && op != verbs.Write && op != verbs.AtomicWrite
	source.fill(seed, length)
	sink.fill(0, 0)
	if receives {
		l.to.receive()
	}
	l.from.post(op, length, remote, immediate)
	l.from.sent(verbs.Success)
	if receives {
		got := l.to.received(verbs.Success)
		if got.Len != want.Len || got.Flags&^(verbs.HasGRH|verbs.OverIPv4) != want.Flags || got.Imm != want.Imm || got.Invalidated != want.Invalidated {
			l.Fatalf("%s was received as %+v, want %+v", op, got, want)
		}
	}
	// Nothing tells when a UC WRITE has landed.
	start := want.Len - length
	l.Await(fmt.Sprintf("the data of a %s of %d bytes", op, length), func() bool {
		err := seed.Check(sink.bytes(want.Len)[start:])
		if l.kind != verbs.UC || receives {
			l.Check(err)
		}
		return err == nil
	})
	l.Untouched(sink.bytes(want.Len + 8)[want.Len:])
}

func (l *link) moveAll(lengths []int, ops ...verbs.Op) {
	l.Helper()
	for _, op := range ops {
		for _, length := range lengths {
			l.move(op, length, l.to.region())
		}
	}
}

// atomics checks what each returns, and what it leaves.
func (l *link) atomics() {
	l.to.fill(0, 0)
	var before uint64
	for _, step := range []struct {
		op    verbs.Op
		imm   uint32
		after uint64
	}{
		{verbs.FetchAdd, immediate, immediate},
		{verbs.CompareSwap, 1, immediate},
		{verbs.CompareSwap, immediate, math.MaxUint64},
		{verbs.FetchAdd, 2, 1},
	} {
		l.from.fill(1, 8)
		l.from.post(step.op, 8, l.to.region(), step.imm)
		l.from.sent(verbs.Success)
		returned, left := binary.NativeEndian.Uint64(l.from.bytes(8)), binary.NativeEndian.Uint64(l.to.bytes(8))
		if returned != before || left != step.after {
			l.Fatalf("%s returned %#x and left %#x, want %#x and %#x", step.op, returned, left, before, step.after)
		}
		before = left
	}
}

// refused requires that a WRITE fails and changes nothing.
func (l *link) refused(remote verbs.Remote) {
	l.Helper()
	l.from.fill(1, 8)
	l.to.fill(0, 0)
	l.from.post(verbs.Write, 8, remote, 0)
	l.from.sent(verbs.ErrRemoteAccess)
	l.Untouched(l.to.bytes(8))
}

var (
	onePacket   = []int{1, 1024}
	manyPackets = []int{1, 2049}
)

var features = []struct {
	name       string
	kind       verbs.QPType
	srq, group bool
	run        func(*link)
}{
	{name: "SEND, WRITE and READ", kind: verbs.RC, run: func(l *link) { l.moveAll([]int{1, 9001}, verbs.Send, verbs.Write, verbs.Read) }},
	{name: "atomics", kind: verbs.RC, run: (*link).atomics},
	{name: "immediates", kind: verbs.RC, run: func(l *link) { l.moveAll([]int{0, 1, 2049}, verbs.SendImm, verbs.WriteImm) }},
	{name: "ATOMIC WRITE", kind: verbs.RC, run: func(l *link) { l.moveAll([]int{8}, verbs.AtomicWrite) }},
	{name: "SRQ", kind: verbs.RC, srq: true, run: func(l *link) { l.moveAll(manyPackets, verbs.Send, verbs.WriteImm) }},
	{name: "UC", kind: verbs.UC, run: func(l *link) { l.moveAll(manyPackets, verbs.Send, verbs.SendImm, verbs.WriteImm, verbs.Write) }},
	{name: "UD", kind: verbs.UD, run: func(l *link) { l.moveAll(onePacket, verbs.Send, verbs.SendImm) }},
	{name: "multicast", kind: verbs.UD, group: true, run: func(l *link) { l.moveAll(onePacket, verbs.Send, verbs.SendImm) }},
	{name: "type 1 window", kind: verbs.RC, run: func(l *link) {
		first := l.to.bind(verbs.Type1, 3000)
		l.move(verbs.Write, 3000, first)
		l.move(verbs.Read, 2999, l.to.bind(verbs.Type1, 3000))
		l.refused(first)
	}},
	{name: "type 2 window and SEND with invalidate", kind: verbs.RC, run: func(l *link) {
		var window verbs.Remote
		for _, length := range manyPackets {
			window = l.to.bind(verbs.Type2, 3000)
			l.move(verbs.Write, 3000, window)
			l.move(verbs.Read, 2999, window)
			l.move(verbs.SendInvalidate, length, window)
		}
		l.refused(window)
	}},
}

func TestTransportFeatures(t *testing.T) { startLab(t).transportFeatures(t) }

func (l lab) transportFeatures(t *testing.T) {
	preparePuppets(t, l).features(t, rig.Open(t, l.host, l.agent))
}

func (ps *puppets) features(t *testing.T, node *rig.Node) {
	w := &rig.World{A: node}
	for _, f := range features {
		for _, direction := range []string{"to Soft-RoCE", "from Soft-RoCE"} {
			w.Each(t, f.name+"/"+direction, func(c *rig.Case) {
				ours, theirs := newNative(c, f.kind, f.srq), ps.start(c, f.kind, f.srq)
				sides := []side{ours, theirs}
				if direction == "from Soft-RoCE" {
					slices.Reverse(sides)
				}
				if f.group {
					ours.RaiseTo(verbs.ReadyToSend, c.Group(), wire.MulticastQPN)
					theirs.connect(c.Group(), wire.MulticastQPN)
					join(c, sides[1])
				} else {
					ours.RaiseTo(verbs.ReadyToSend, ps.gid(c).Addr, theirs.number)
					theirs.connect(c.Addr(c.A), ours.Number())
				}
				f.run(&link{c, f.kind, sides[0], sides[1]})
			})
		}
	}
}

func newNative(c *rig.Case, kind verbs.QPType, srq bool) *native {
	config := verbs.QPConfig{Type: kind}
	if srq {
		config.SRQ = rig.Keep(c, rig.Must(c.A.PD.NewSRQ(verbs.SRQConfig{})))
	}
	return &native{End: c.NewEnd(c.A, config)}
}

func join(c *rig.Case, receiver side) {
	switch r := receiver.(type) {
	case *native:
		c.Check(r.Join(c.Group()))
	case *puppet:
		r.ask("join %s %s", asGID(c.Group()), guest.Interface)
	}
}
