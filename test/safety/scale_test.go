package safety_test

import (
	"errors"
	"io"
	"runtime/debug"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

// cost is what some objects take to make, use once and close, oldest first.
type cost struct {
	cpu  time.Duration
	heap int
}

func measure(t *testing.T, n int, create func() []io.Closer) (c cost) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	made, heap, began := make([]io.Closer, 0, 2*n), xrocetest.LiveHeap(), cpuTime()
	for range n {
		made = append(made, create()...)
	}
	c.cpu, c.heap = cpuTime()-began, xrocetest.LiveHeap()-heap
	began = cpuTime()
	for _, object := range made {
		check(t, object.Close())
	}
	c.cpu += cpuTime() - began
	return c
}

// Quadratic growth would cost a hundred times as much, at every try. CPU time includes
// the agents', and on a busy machine some spinning.
func TestTenTimesAsManyCostTenTimesAsMuch(t *testing.T) {
	w := rig.Veth(t)
	a, b := connect(t, w.A.Device, w.B.Device, patient)
	use := func(qp *verbs.QP, to verbs.Region) {
		rig.Must(qp.PostSend(verbs.SendWR{Op: verbs.Write, Inline: []byte("used"), Remote: to.At(8)}))
		rig.Must(a.next())
	}
	newQP := func(e *end) *verbs.QP { return rig.Must(e.PD().NewQP(verbs.QPConfig{SendCQ: e.cq, RecvCQ: e.cq})) }
	newMR := func(mr *verbs.MR, err error) []io.Closer {
		use(a.QP, rig.Must(mr, err).Region())
		return []io.Closer{mr}
	}
	for _, c := range []struct {
		name   string
		usual  int
		create func() []io.Closer
	}{
		{"connected QPs", 500, func() []io.Closer {
			x, y := newQP(a), newQP(b)
			options := verbs.ConnectOptions{Timeout: patient}
			check(t, errors.Join(x.ConnectWith(y.Endpoint(), options), y.ConnectWith(x.Endpoint(), options)))
			use(x, b.mr.Region())
			return []io.Closer{x, y}
		}},
		{"MRs of device memory", 6000, func() []io.Closer { return newMR(b.PD().Alloc(256, allRights)) }},
		{"MRs of ordinary memory", 2000, func() []io.Closer { return newMR(b.PD().Register(make([]byte, 256), allRights)) }},
		{"contexts", 6, func() []io.Closer { return []io.Closer{xrocetest.Open(t, w.B.Host)} }},
	} {
		for try := 1; ; try++ {
			usual, tenfold := measure(t, c.usual, c.create), measure(t, 10*c.usual, c.create)
			t.Logf("%d %s: %v and %d KiB; %d: %v and %d KiB", c.usual, c.name, usual.cpu, usual.heap>>10, 10*c.usual, tenfold.cpu, tenfold.heap>>10)
			if tenfold.cpu <= 30*usual.cpu && tenfold.heap <= 15*usual.heap+4<<20 {
				break
			}
			if try == 3 {
				t.Fatalf("the cost of %s grows faster than their number", c.name)
			}
		}
	}
}
