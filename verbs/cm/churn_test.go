package cm_test

import (
	"context"
	"errors"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// cycle makes, connects, disconnects and closes count pairs of QPs, several at once.
func cycle(tb testing.TB, from, to *side, l *cm.Listener, count, parallel int) {
	tb.Helper()
	ctx, cancel := context.WithCancelCause(tb.Context())
	defer cancel(nil)
	address := l.Addr().String()
	var workers sync.WaitGroup
	repeat := func(s *side, step func(*verbs.QP) error) {
		var started atomic.Int64
		for range parallel {
			workers.Go(func() {
				for ctx.Err() == nil && started.Add(1) <= int64(count) {
					qp, err := s.pd.NewQP(verbs.QPConfig{SendCQ: s.cq, RecvCQ: s.cq})
					if err == nil {
						err = errors.Join(step(qp), qp.Close())
					}
					if err != nil {
						cancel(err)
					}
				}
			})
		}
	}
	repeat(from, func(qp *verbs.QP) error {
		conn, err := from.Dial(ctx, address, qp, cm.Options{})
		if err != nil {
			return err
		}
		return conn.Close()
	})
	repeat(to, func(qp *verbs.QP) error {
		request, err := l.Accept(ctx)
		if err != nil {
			return err
		}
		conn, err := request.Accept(ctx, qp, cm.Options{})
		if err != nil {
			return err
		}
		select {
		case <-conn.Done():
		case <-ctx.Done():
		}
		return conn.Close()
	})
	workers.Wait()
	check(tb, context.Cause(ctx))
}

// footprint is what the two agents and the two programs hold, all in this process.
type footprint struct {
	heap                            int64
	descriptors, goroutines, mapped int
}

func measure(t *testing.T, a, b *side) footprint {
	t.Helper()
	xrocetest.Eventually(t, "time-wait to end, and only the listener to remain", func() bool {
		held := func(s cmcore.Stats) int { return s.IDs + s.Ports + s.Connections + s.TimeWait }
		return held(a.agent.CMStats()) == 0 && held(b.agent.CMStats()) == 2
	})
	runtime.GC()
	runtime.GC()
	var memory runtime.MemStats
	runtime.ReadMemStats(&memory)
	return footprint{
		heap: int64(memory.HeapAlloc), descriptors: len(must(os.ReadDir("/proc/self/fd"))(t)),
		goroutines: runtime.NumGoroutine(), mapped: mapEntries(t),
	}
}

// mapEntries counts the keys of every BPF hash map that this process has open.
func mapEntries(t *testing.T) (entries int) {
	t.Helper()
	for _, fd := range must(os.ReadDir("/proc/self/fdinfo"))(t) {
		info, _ := os.ReadFile("/proc/self/fdinfo/" + fd.Name()) // the directory's own has closed
		_, rest, isMap := strings.Cut(string(info), "map_id:")
		if !isMap {
			continue
		}
		m := must(ebpf.NewMapFromID(ebpf.MapID(must(strconv.Atoi(strings.Fields(rest)[0]))(t))))(t)
		if m.Type() == ebpf.Hash || m.Type() == ebpf.HashOfMaps {
			for key := must(m.NextKeyBytes(nil))(t); key != nil; key = must(m.NextKeyBytes(key))(t) {
				entries++
			}
		}
		check(t, m.Close())
	}
	if entries == 0 {
		t.Fatal("found no map entries to count")
	}
	return entries
}

func TestTenThousandConnectionsLeaveNothing(t *testing.T) {
	const cycles = 10_000
	a, b := startSides(t)
	l := must(b.Listen(b.at(7471).String()))(t)
	cycle(t, a, b, l, 2000, 8)
	before := measure(t, a, b)
	cycle(t, a, b, l, cycles, 8)
	after := measure(t, a, b)
	t.Logf("before %+v, after %+v", before, after)
	// Tables keep the size of their fullest moment, but one leaked ID takes over 400 bytes.
	if after.heap-before.heap > cycles*100 || after.descriptors > before.descriptors || after.goroutines > before.goroutines+4 || after.mapped != before.mapped {
		t.Error("the footprint has grown")
	}
}

// BenchmarkConnect times the whole life of a connection at both ends, QPs included.
func BenchmarkConnect(b *testing.B) {
	from, to := startSides(b)
	l := must(to.Listen(to.at(7471).String()))(b)
	for _, parallel := range []int{1, 16} {
		b.Run(strconv.Itoa(parallel), func(b *testing.B) {
			cycle(b, from, to, l, b.N, parallel)
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "connections/s")
		})
	}
}
