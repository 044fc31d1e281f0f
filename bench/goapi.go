package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xroce/xroce/bench/report"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/verbs"
)

const (
	sendDepth, recvDepth = 128, 2048
	contents             = pattern.Seed(1)
	qkey                 = 1
)

// A goCase repeats one operation through package verbs, each with a completion.
type goCase struct {
	op      verbs.Op
	service verbs.QPType
	size    int
	mtu     verbs.MTU
	// serial waits for each operation before it posts the next.
	serial, ordinary, ipv6, blocking bool
}

func (c goCase) String() string {
	name := fmt.Sprintf("Go API %v %v, %s", c.service, c.op, sizeName(c.size))
	for _, option := range []struct {
		set  bool
		name string
	}{
		{c.serial, "one at a time"}, {c.ordinary, "ordinary memory"}, {c.mtu != 0, fmt.Sprintf("MTU %d", c.mtu)},
		{c.ipv6, "IPv6"}, {c.blocking, "blocking"},
	} {
		if option.set {
			name += ", " + option.name
		}
	}
	return name
}

func (c goCase) sends() bool    { return c.op == verbs.Send || c.op == verbs.SendImm }
func (c goCase) reliable() bool { return c.service != verbs.UC && c.service != verbs.UD }

func (c goCase) trial() trial {
	run := func(ctx context.Context, l *lab) (sample report.Sample, err error) {
		err = l.withEnds(func(a, b *end) error {
			a.blocking, b.blocking = c.blocking, c.blocking
			t := transfer{goCase: c, a: a, b: b}
			if err := t.prepare(l); err != nil {
				return err
			}
			sample, err = t.run(ctx, l.duration)
			return err
		})
		return sample, err
	}
	return trial{name: c.String(), run: run, checks: c.op != verbs.Flush}
}

// A transfer is one run of a goCase, from a to b.
type transfer struct {
	goCase
	a, b          *end
	qp            *verbs.QP
	local, remote *verbs.MR
	request       verbs.SendWR
	postRecv      func(...verbs.RecvWR) (int, error)
}

func (t *transfer) prepare(l *lab) (err error) {
	var errA, errB error
	t.local, errA = t.a.memory(t.size, t.ordinary)
	t.remote, errB = t.b.memory(t.size+verbs.GRHLen, t.ordinary)
	if err := errors.Join(errA, errB); err != nil {
		return err
	}
	t.request = verbs.SendWR{Op: t.op, Local: t.local.Slice(0, t.size), Remote: t.remote.Region().At(0), Operand: 1}
	switch t.op {
	case verbs.Flush:
		t.request.Local, t.request.FlushLen, t.request.FlushScope = verbs.Buffer{}, uint32(t.size), verbs.FlushGlobal
	case verbs.Read:
		contents.Fill(t.remote.Bytes()[:t.size])
	default:
		contents.Fill(t.local.Bytes())
	}
	near := verbs.QPConfig{Type: t.service, SendDepth: sendDepth, RecvDepth: recvDepth, Local: l.A.IPv4, QKey: qkey}
	far := near
	if far.Local = l.B.IPv4; t.ipv6 {
		near.Local, far.Local = l.A.IPv6, l.B.IPv6
	}
	if t.service == verbs.XRCInitiator {
		far.Type = verbs.XRCTarget
		if far.Domain, err = t.b.NewXRCDomain(); err != nil {
			return err
		}
		srq, err := t.b.pd.NewSRQ(verbs.SRQConfig{Depth: recvDepth, Domain: far.Domain, CQ: t.b.cq})
		if err != nil {
			return err
		}
		t.request.SRQ, t.postRecv = srq.Number(), srq.PostRecv
	}
	return t.connect(near, far)
}

func (t *transfer) connect(near, far verbs.QPConfig) (err error) {
	if t.qp, err = t.a.newQP(near); err != nil {
		return err
	}
	peer, err := t.b.newQP(far)
	if err != nil {
		return err
	}
	if t.postRecv == nil {
		t.postRecv = peer.PostRecv
	}
	if t.service != verbs.UD {
		options := verbs.ConnectOptions{MTU: t.mtu}
		return errors.Join(t.qp.ConnectWith(peer.Endpoint(), options), peer.ConnectWith(t.qp.Endpoint(), options))
	}
	ah, err := t.a.pd.NewAH(verbs.Path{Local: near.Local, Peer: far.Local})
	t.request.To = verbs.Destination{AH: ah, QPN: peer.Number(), QKey: qkey}
	return errors.Join(err, t.qp.Activate(), peer.Activate())
}

func (t *transfer) run(ctx context.Context, duration time.Duration) (report.Sample, error) {
	receives := slices.Repeat([]verbs.RecvWR{{Local: t.remote.Slice(0, t.size+verbs.GRHLen)}}, recvDepth)
	if _, err := t.postRecv(receives...); err != nil {
		return report.Sample{}, err
	}
	group, ctx := errgroup.WithContext(ctx)
	serving, stop := context.WithCancel(ctx)
	defer stop()
	var arrived uint64
	group.Go(func() (err error) {
		if arrived, err = t.serve(serving, receives); errors.Is(err, context.Canceled) {
			return nil
		}
		return err
	})
	start := time.Now()
	count, err := t.drive(ctx, start.Add(duration))
	elapsed := time.Since(start)
	stop()
	if err := errors.Join(group.Wait(), err); err != nil {
		return report.Sample{}, err
	}
	if !t.reliable() {
		count = arrived
	}
	sample := streamSample(count, t.size, float64(count)/elapsed.Seconds())
	if t.serial {
		sample.Figures[report.Mean] = micros(elapsed) / float64(count)
	}
	return sample, t.check(count)
}

// serve counts and replaces receives. As in xroce perf, it spins only if the
// library has work to do.
func (t *transfer) serve(ctx context.Context, receives []verbs.RecvWR) (arrived uint64, err error) {
	if !t.sends() && !t.ordinary && !slices.Contains([]verbs.Op{verbs.WriteImm, verbs.Read, verbs.Flush}, t.op) {
		return 0, nil
	}
	for {
		done, err := t.b.collect(ctx)
		if err != nil {
			return arrived, err
		}
		arrived += uint64(len(done))
		if _, err := t.postRecv(receives[:len(done)]...); err != nil {
			return arrived, err
		}
	}
}

// drive keeps the queue full until the deadline, and returns how much completed.
func (t *transfer) drive(ctx context.Context, deadline time.Time) (completed uint64, err error) {
	depth := max(1, min(sendDepth, 16*mib/t.size))
	if t.serial {
		depth = 1
	}
	requests := slices.Repeat([]verbs.SendWR{t.request}, depth)
	for outstanding := 0; ; {
		if completed == 0 || time.Now().Before(deadline) {
			if _, err := t.qp.PostSend(requests[outstanding:]...); err != nil {
				return completed, err
			}
			outstanding = depth
		} else if outstanding == 0 {
			return completed, nil
		}
		done, err := t.a.collect(ctx)
		if err != nil {
			return completed, err
		}
		outstanding, completed = outstanding-len(done), completed+uint64(len(done))
	}
}

// check looks at what the run left in memory.
func (t *transfer) check(count uint64) error {
	target := t.remote.Bytes()
	switch t.op {
	case verbs.Flush:
		return nil
	case verbs.Read:
		return contents.Check(t.local.Bytes())
	case verbs.CompareSwap, verbs.FetchAdd:
		if t.op == verbs.CompareSwap {
			count = 1 // Only the first finds the 0 that it expects.
		}
		if got := binary.NativeEndian.Uint64(target); got != count {
			return fmt.Errorf("the atomics left %d, and should have left %d", got, count)
		}
		return nil
	}
	if t.service == verbs.UD {
		target = target[verbs.GRHLen:]
	}
	return contents.Check(target[:t.size])
}
