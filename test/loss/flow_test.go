package loss_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

// flow is the work that one end asks of the other, and what must come of it.
type flow struct {
	t        *testing.T
	random   *rand.Rand
	from, to *end

	sender, receiver *verbs.QP
	sendCQ, recvCQ   *verbs.CQ
	postRecv         func(...verbs.RecvWR) (int, error)
	srq              verbs.SRQN
	firstPSN         verbs.PSN
	mayInvalidate    bool
	window           *verbs.Window
	windowMR         int

	// model is what the exposed MRs hold once the jobs so far are done.
	model    [2][]byte
	count    int
	jobs     []job
	receives []job
	// The flow's own buffers come from the lower half of the sender's local MRs, and
	// its receives from the upper half of the receiver's.
	nextSend, nextRecv int

	posted, completed, recvPosted, received int
}

// job is a send or a receive, and what its buffers and its completion must hold.
type job struct {
	send    verbs.SendWR
	recv    verbs.RecvWR
	buffers [][]byte
	data    []byte
	want    verbs.Completion
}

func newFlow(t *testing.T, random *rand.Rand, from, to *end) *flow {
	f := &flow{t: t, random: random, from: from, to: to, nextRecv: localSize / 2, count: 5 + random.IntN(15)}
	f.firstPSN = wire.MaxPSN - verbs.PSN(random.IntN(f.count))
	for i, mr := range to.exposed {
		pattern.Seed(random.Uint64()).Fill(mr.Bytes())
		f.model[i] = slices.Clone(mr.Bytes())
	}
	return f
}

// lendWindow binds a window over one of the receiver's MRs. The flow uses it for
// a while, and then invalidates it.
func (f *flow) lendWindow() {
	if !f.mayInvalidate {
		return
	}
	f.windowMR = f.random.IntN(2)
	window := must(f.to.PD.NewWindow(verbs.Type2))
	f.window = window
	f.t.Cleanup(func() { check(f.t, window.Close()) })
	mr := f.to.exposed[f.windowMR]
	must(f.receiver.PostSend(verbs.SendWR{Op: verbs.Bind, Flags: verbs.Unsignaled, Bind: &verbs.Binding{
		Window: f.window, Key: f.window.NextKey(), MR: mr, Addr: mr.Addr(), Len: exposedSize,
		Access: allRights&^verbs.BindWindows | verbs.ZeroBased,
	}}))
}

// carve returns fresh buffers of a total size, in up to three pieces of either kind of memory.
func (f *flow) carve(e *end, next *int, size int) (first verbs.Buffer, more []verbs.Buffer, views [][]byte) {
	for pieces := max(1, f.random.IntN(5)-1); pieces > 0; pieces-- {
		n, mr := size, e.local[f.random.IntN(2)]
		if pieces > 1 {
			n = f.random.IntN(size + 1)
		}
		more, views = append(more, mr.Slice(*next, n)), append(views, mr.Bytes()[*next:][:n])
		pattern.Seed(f.random.Uint64()).Fill(views[len(views)-1])
		*next, size = *next+n, size-n
	}
	return more[0], more[1:], views
}

func (f *flow) size(mtu verbs.MTU) int {
	switch f.random.IntN(8) {
	case 0:
		return max(0, f.random.IntN(3)*int(mtu)+f.random.IntN(3)-1)
	case 1, 2, 3:
		return f.random.IntN(300)
	case 4:
		return f.random.IntN(min(200*int(mtu), 50<<10)) // past the window, at the small MTUs
	default:
		return f.random.IntN(4 * int(mtu))
	}
}

func (f *flow) plan(mtu verbs.MTU) {
	ops := []verbs.Op{
		verbs.Send, verbs.SendImm, verbs.Write, verbs.Write, verbs.WriteImm, verbs.Read, verbs.Read,
		verbs.CompareSwap, verbs.FetchAdd, verbs.FetchAdd, verbs.AtomicWrite, verbs.Flush,
	}
	count, reading := f.count, false
	for i := range count {
		op := ops[f.random.IntN(len(ops))]
		if f.window != nil && i == count*2/3 {
			op = verbs.SendInvalidate
		}
		j := f.newJob(op, f.size(mtu))
		// A READ may see later writes, unless they are fenced.
		if op == verbs.Read {
			reading = true
		} else if reading && op != verbs.Send && op != verbs.SendImm && op != verbs.Flush {
			j.send.Flags, reading = verbs.Fence, false
		}
		if i < count-1 && f.random.IntN(3) == 0 {
			j.send.Flags |= verbs.Unsignaled
		}
		f.jobs = append(f.jobs, j)
	}
}

// newJob draws a request and applies it to the model.
func (f *flow) newJob(op verbs.Op, size int) job {
	which, offset := f.random.IntN(2), f.random.IntN(exposedSize-size+1)
	switch op {
	case verbs.CompareSwap, verbs.FetchAdd, verbs.AtomicWrite:
		size, offset = 8, 8*f.random.IntN(4) // few words, so that atomics meet
	case verbs.Flush:
		size = 0
	default:
	}
	region := f.to.exposed[which].Region()
	if f.window != nil && which == f.windowMR {
		region = f.window.Region()
	}
	j := job{want: verbs.Completion{ID: uint64(len(f.jobs)), Op: op, Len: size}}
	j.send = verbs.SendWR{ID: j.want.ID, Op: op, Remote: region.At(offset), Imm: f.random.Uint32(), SRQ: f.srq}
	j.send.Local, j.send.More, j.buffers = f.carve(f.from, &f.nextSend, size)
	j.data = slices.Concat(j.buffers...)
	target := f.model[which][offset:][:size]

	switch op {
	case verbs.Read:
		copy(j.data, target)
		return j
	case verbs.CompareSwap, verbs.FetchAdd:
		copy(j.data, target)
		original := binary.NativeEndian.Uint64(target)
		j.send.Operand, j.send.Compare = f.random.Uint64(), original+f.random.Uint64N(2)
		if op == verbs.FetchAdd {
			binary.NativeEndian.PutUint64(target, original+j.send.Operand)
		} else if j.send.Compare == original {
			binary.NativeEndian.PutUint64(target, j.send.Operand)
		}
		return j
	case verbs.Flush:
		j.send.FlushScope, j.send.FlushLen = verbs.FlushGlobal, uint32(exposedSize-offset)
		return j
	case verbs.Write, verbs.WriteImm, verbs.AtomicWrite:
		copy(target, j.data)
	case verbs.SendInvalidate:
		j.send.Remote.Key, f.window = f.window.Region().Key, nil
	default:
	}
	if size <= 64 && f.random.IntN(2) == 0 {
		j.send.Local, j.send.More, j.send.Inline = verbs.Buffer{}, nil, j.data
	}
	if op != verbs.Write && op != verbs.AtomicWrite {
		f.expectReceive(&j)
	}
	return j
}

func (f *flow) expectReceive(sent *job) {
	r := job{want: verbs.Completion{ID: uint64(len(f.receives)), Op: verbs.Recv, Len: len(sent.data)}}
	r.recv.ID = r.want.ID
	r.recv.Local, r.recv.More, r.buffers = f.carve(f.to, &f.nextRecv, len(sent.data)+f.random.IntN(9))
	r.data = slices.Concat(r.buffers...)
	if sent.send.Op == verbs.WriteImm {
		r.want.Op = verbs.RecvWriteImm
	} else {
		copy(r.data, sent.data)
	}
	switch sent.send.Op {
	case verbs.SendImm, verbs.WriteImm:
		r.want.Flags, r.want.Imm = verbs.HasImm, sent.send.Imm
	case verbs.SendInvalidate:
		r.want.Flags, r.want.Invalidated = verbs.HasInvalidated, sent.send.Remote.Key
	default:
	}
	f.receives = append(f.receives, r)
}

// step posts some work, checks the completions that have come, and reports whether all have.
func (f *flow) step() bool {
	for burst := f.random.IntN(4); burst > 0 && f.posted < len(f.jobs); burst-- {
		_, err := f.sender.PostSend(f.jobs[f.posted].send)
		if errors.Is(err, verbs.ErrQueueFull) {
			break
		}
		check(f.t, err)
		f.posted++
	}
	// Receives come late now and then, to draw RNR NAKs.
	if f.recvPosted < len(f.receives) && f.random.IntN(3) == 0 {
		must(f.postRecv(f.receives[f.recvPosted].recv))
		f.recvPosted++
	}
	f.collect(f.sendCQ, f.jobs, &f.completed)
	f.collect(f.recvCQ, f.receives, &f.received)
	return f.completed == len(f.jobs) && f.received == len(f.receives)
}

func (f *flow) collect(cq *verbs.CQ, jobs []job, next *int) {
	var done [64]verbs.Completion
	for _, got := range done[:must(cq.Poll(done[:]))] {
		for *next < len(jobs) && jobs[*next].send.Flags&verbs.Unsignaled != 0 && jobs[*next].want.ID != got.ID {
			f.checkBuffers(&jobs[*next])
			*next++
		}
		if *next == len(jobs) {
			f.t.Fatalf("completion %+v is one too many", got)
		}
		j := &jobs[*next]
		got.Time, got.QPN, got.SourceQPN = 0, 0, 0
		if got != j.want || j.send.Flags&verbs.Unsignaled != 0 {
			f.t.Fatalf("completion %+v, want %+v", got, j.want)
		}
		f.checkBuffers(j)
		*next++
	}
}

func (f *flow) checkBuffers(j *job) {
	if !bytes.Equal(slices.Concat(j.buffers...), j.data) {
		f.t.Fatalf("%s %d of %d bytes has the wrong data", j.want.Op, j.want.ID, j.want.Len)
	}
}

func (f *flow) verify() {
	f.collect(f.sendCQ, f.jobs, &f.completed)
	f.collect(f.recvCQ, f.receives, &f.received)
	for _, j := range slices.Concat(f.jobs, f.receives) {
		f.checkBuffers(&j)
	}
	for i, mr := range f.to.exposed {
		if !bytes.Equal(mr.Bytes(), f.model[i]) {
			f.t.Fatalf("exposed MR %d differs from the model", i)
		}
	}
}
