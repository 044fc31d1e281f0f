package main

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xroce/xroce/bench/report"
	"github.com/xroce/xroce/verbs"
)

// threads share one context. Each has a QP and a CQ, and WRITEs as stock programs do:
// one request a call.
func threads(count int) trial {
	run := func(ctx context.Context, l *lab) (sample report.Sample, err error) {
		defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(count + spareProcessors))
		err = l.withEnds(func(a, b *end) error {
			writers := make([]*writer, count)
			for i := range writers {
				if writers[i], err = newWriter(a, b); err != nil {
					return err
				}
			}
			var total atomic.Uint64
			group, ctx := errgroup.WithContext(ctx)
			start := time.Now()
			for _, w := range writers {
				group.Go(func() error {
					runtime.LockOSThread()
					defer runtime.UnlockOSThread()
					written, err := w.run(ctx, start.Add(l.duration))
					total.Add(written)
					return err
				})
			}
			err := group.Wait()
			sample = streamSample(total.Load(), writerSize, float64(total.Load())/time.Since(start).Seconds())
			return err
		})
		return sample, err
	}
	return trial{name: fmt.Sprintf("Go API, threads: %d", count), network: byDefault, run: run, checks: true}
}

const writerSize, writerDepth = 64, 128

// A writer is one thread's share of a context.
type writer struct {
	end
	qp             *verbs.QP
	source, target *verbs.MR
}

func newWriter(a, b *end) (*writer, error) {
	w := &writer{end: *a}
	var err, errSource, errTarget error
	if w.cq, err = a.NewCQ(writerDepth); err != nil {
		return nil, err
	}
	w.source, errSource = a.memory(writerSize)
	w.target, errTarget = b.memory(writerSize)
	w.qp, err = connect(&w.end, b, verbs.QPConfig{SendDepth: writerDepth})
	return w, errors.Join(errSource, errTarget, err)
}

// run keeps the queue full until the deadline, and returns how much completed.
func (w *writer) run(ctx context.Context, deadline time.Time) (completed uint64, err error) {
	contents.Fill(w.source.Bytes())
	write := verbs.SendWR{Op: verbs.Write, Local: w.source.Slice(0, writerSize), Remote: w.target.Region().At(0)}
	for outstanding := 0; ; {
		if completed == 0 || time.Now().Before(deadline) {
			for ; outstanding < writerDepth; outstanding++ {
				if _, err := w.qp.PostSend(write); err != nil {
					return completed, err
				}
			}
		} else if outstanding == 0 {
			return completed, contents.Check(w.target.Bytes())
		}
		done, err := w.collect(ctx)
		if err != nil {
			return completed, err
		}
		outstanding -= len(done)
		completed += uint64(len(done))
	}
}
