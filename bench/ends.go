package main

import (
	"context"
	"errors"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

const (
	everyAccess = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic |
		verbs.RemoteFlushGlobal | verbs.BindWindows
	cqDepth  = 4096
	contents = pattern.Seed(1)
)

// An end is a context on one host. Closing the device frees the rest.
type end struct {
	*verbs.Device
	pd   *verbs.PD
	cq   *verbs.CQ
	done [64]verbs.Completion
}

func openEnd(host *testenv.Host) (*end, error) {
	e := &end{}
	err := host.Do(func() (err error) {
		e.Device, err = verbs.Open(host.Interface, verbs.Options{})
		return err
	})
	if err != nil {
		return nil, err
	}
	if e.pd, err = e.NewPD(); err == nil {
		e.cq, err = e.NewCQ(cqDepth)
	}
	if err != nil {
		return nil, errors.Join(err, e.Close())
	}
	return e, nil
}

// withEnds calls f with a context on each host.
func (l *lab) withEnds(f func(a, b *end) error) error {
	a, err := openEnd(l.A)
	if err != nil {
		return err
	}
	defer a.Close()
	b, err := openEnd(l.B)
	if err != nil {
		return err
	}
	defer b.Close()
	return f(a, b)
}

func (e *end) memory(size int) (*verbs.MR, error) { return e.pd.Alloc(size, everyAccess) }

func (e *end) newQP(config verbs.QPConfig) (*verbs.QP, error) {
	config.SendCQ, config.RecvCQ = e.cq, e.cq
	return e.pd.NewQP(config)
}

// smallestQP has queues of one entry.
var smallestQP = verbs.QPConfig{SendDepth: 1, RecvDepth: 1, MaxBuffers: 1, MaxInline: 1}

// collect returns at least one completion, and fails if any of them did.
func (e *end) collect(ctx context.Context) (done []verbs.Completion, err error) {
	for n := 0; n == 0 && err == nil; done = e.done[:n] {
		if n, err = e.cq.Poll(e.done[:]); n == 0 && err == nil {
			err = ctx.Err()
		}
	}
	for i := range done {
		if err := done[i].Err(); err != nil {
			return nil, err
		}
	}
	return done, err
}

// connect returns a's end of a new RC connection to b.
func connect(a, b *end, config verbs.QPConfig) (*verbs.QP, error) {
	near, errA := a.newQP(config)
	far, errB := b.newQP(config)
	if err := errors.Join(errA, errB); err != nil {
		return nil, err
	}
	return near, errors.Join(near.Connect(far.Endpoint()), far.Connect(near.Endpoint()))
}

func connectMany(a, b *end, count int) (_ []*verbs.QP, err error) {
	qps := make([]*verbs.QP, count)
	for i := range qps {
		if qps[i], err = connect(a, b, smallestQP); err != nil {
			return nil, err
		}
	}
	return qps, nil
}
