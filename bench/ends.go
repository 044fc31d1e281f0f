package main

import (
	"context"
	"errors"

	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

const (
	everyAccess = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic |
		verbs.RemoteFlushGlobal | verbs.BindWindows
	cqDepth = 4096
)

// An end is a context on one host. Closing the device frees the rest.
type end struct {
	*verbs.Device
	pd *verbs.PD
	cq *verbs.CQ
	// blocking makes collect sleep.
	blocking bool
	done     [64]verbs.Completion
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

func (e *end) memory(size int, ordinary bool) (*verbs.MR, error) {
	if ordinary {
		return e.pd.Register(make([]byte, size), everyAccess)
	}
	return e.pd.Alloc(size, everyAccess)
}

func (e *end) newQP(config verbs.QPConfig) (*verbs.QP, error) {
	config.SendCQ, config.RecvCQ = e.cq, e.cq
	return e.pd.NewQP(config)
}

// smallestQP has queues of one entry.
var smallestQP = verbs.QPConfig{SendDepth: 1, RecvDepth: 1, MaxBuffers: 1, MaxInline: 1}

// collect returns at least one completion, and fails if any of them did.
func (e *end) collect(ctx context.Context) (done []verbs.Completion, err error) {
	for n := 0; n == 0 && err == nil; done = e.done[:n] {
		if e.blocking {
			n, err = e.cq.Wait(ctx, e.done[:])
		} else if n, err = e.cq.Poll(e.done[:]); n == 0 && err == nil {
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

// connectMany returns a's ends of so many RC connections to b.
func connectMany(a, b *end, count int) ([]*verbs.QP, error) {
	qps := make([]*verbs.QP, count)
	for i := range qps {
		near, errA := a.newQP(smallestQP)
		far, errB := b.newQP(smallestQP)
		if err := errors.Join(errA, errB); err != nil {
			return nil, err
		}
		if err := errors.Join(near.Connect(far.Endpoint()), far.Connect(near.Endpoint())); err != nil {
			return nil, err
		}
		qps[i] = near
	}
	return qps, nil
}
