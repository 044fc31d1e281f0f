// Package peer runs one QP whose numbers are all chosen, as the counterpart of a device that
// has them as constants. The QP is the product's own, on a device in this process.
package peer

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

const (
	sendDepth = 16
	// tick is how often the QP's state is looked at.
	tick = 50 * time.Millisecond
	// linger is how long a finished QP stays, to answer a request whose ACK was lost.
	linger = 300 * time.Millisecond
)

// Output is where a run reports. Results gets the totals and each atomic's result.
type Output struct{ Results, Notes io.Writer }

type run struct {
	*Options
	out    Output
	report *reporter
	link   *link

	cq               *verbs.CQ
	qp               *verbs.QP
	buffer, receives *verbs.MR
	request          verbs.SendWR
	// original is the buffer's first contents, if they are to be verified.
	original []byte

	posted, completed, received int
}

// Run serves the peer until the work is done, the QP fails or ctx ends. The Buffer then has
// what the peer has left there.
func Run(ctx context.Context, route rawport.Route, options *Options, out Output) (err error) {
	if err := cmp.Or(options.Check(), route.CheckMTU(options.MTU)); err != nil {
		return err
	}
	r := &run{Options: options, out: out, report: newReporter(out.Notes)}
	if r.link, err = openLink(route, options, r.report); err != nil {
		return err
	}
	device, state, err := openDevice(r.link)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, device.Close(), options.Trace.Flush()) }()
	if err := r.connect(device); err != nil {
		return err
	}
	r.report.watch(state, r.qp.Number())
	r.report.say(fmt.Sprintf("ready: %s QP %#06x at %s, for QP %#06x at %s; %d bytes at %#x, R_Key %#x",
		r.Type, uint32(r.QPN), route.Local, uint32(r.PeerQPN), route.Peer, len(r.Buffer), r.Address, uint32(r.RKey)))
	if r.Duration > 0 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, r.Duration)
		defer cancel()
	}
	err = r.serve(ctx)
	r.report.totals(out.Results, r.completed, r.received)
	return err
}

func (r *run) connect(device *verbs.Device) error {
	pd, err := device.NewPD()
	if err != nil {
		return err
	}
	if r.cq, err = device.NewCQ(sendDepth + r.Receives); err != nil {
		return err
	}
	if r.buffer, err = pd.RegisterAt(r.Buffer, r.Address, r.Access|verbs.LocalWrite); err != nil {
		return err
	}
	if r.receives, err = pd.Register(make([]byte, max(r.Receives*r.slotSize(), 1)), verbs.LocalWrite); err != nil {
		return err
	}
	config := verbs.QPConfig{Type: r.Type, SendCQ: r.cq, RecvCQ: r.cq, SendDepth: sendDepth, RecvDepth: r.Receives, QKey: r.QKey}
	if r.qp, err = pd.NewQP(config); err != nil {
		return err
	}
	if err := r.qp.Init(); err != nil {
		return err
	}
	for i := range r.Receives {
		if err := r.postReceive(i); err != nil {
			return err
		}
	}
	if err := r.activate(pd); err != nil {
		return err
	}
	if r.Verify {
		r.original = bytes.Clone(r.Buffer)
	}
	r.link.own.Store(&numbers{r.qp.Number(), r.buffer.Key()})
	return nil
}

func (r *run) activate(pd *verbs.PD) (err error) {
	path := verbs.Path{Peer: r.link.port.Peer, TrafficClass: r.TrafficClass}
	attr := verbs.Attr{
		Path: path, MTU: r.MTU, PeerQPN: r.PeerQPN, SendPSN: r.PSN, RecvPSN: r.PeerPSN,
		Timeout: r.Timeout, Retries: r.Retries, RNRRetries: r.RNRRetries, MinRNRTimer: r.RNRTimer,
		MaxReads: 1, MaxPeerReads: verbs.MaxReads,
	}
	for _, attr.State = range []verbs.State{verbs.ReadyToReceive, verbs.ReadyToSend} {
		if err := r.qp.Modify(attr, verbs.AttrMask(rdma.AttrsToReach(rdma.QPType(r.Type), rdma.State(attr.State)))); err != nil {
			return err
		}
	}
	r.request = r.Request
	r.request.Local = r.buffer.Slice(0, min(r.Length, len(r.Buffer)))
	if r.Type == verbs.UD {
		r.request.To = verbs.Destination{QPN: r.PeerQPN, QKey: r.QKey}
		r.request.To.AH, err = pd.NewAH(path)
	}
	return err
}

// headerLen is what comes before the payload in a receive.
func (r *run) headerLen() int {
	if r.Type == verbs.UD {
		return wire.GRHLen
	}
	return 0
}

func (r *run) slotSize() int { return r.headerLen() + r.ReceiveSize }

func (r *run) postReceive(slot int) error {
	_, err := r.qp.PostRecv(verbs.RecvWR{ID: uint64(slot), Local: r.receives.Slice(slot*r.slotSize(), r.slotSize())})
	return err
}

// postRequests posts one at a time if each result is looked at, since they all share a place.
func (r *run) postRequests() error {
	depth := sendDepth
	if r.atomic() || r.request.Op == verbs.Read {
		depth = 1
	}
	for ; r.posted < min(r.Count, r.completed+depth); r.posted++ {
		if r.Verify && r.request.Op == verbs.Read {
			clear(r.Buffer[:r.Length])
		}
		if _, err := r.qp.PostSend(r.request); err != nil {
			return err
		}
	}
	return nil
}

func (r *run) done() bool {
	return r.Count+r.Expect > 0 && r.completed >= r.Count && r.received >= r.Expect
}

func (r *run) serve(ctx context.Context) error {
	for ctx.Err() == nil && !r.done() {
		if err := r.step(ctx); err != nil {
			return err
		}
	}
	switch {
	case r.done() && r.Expect > 0 && r.Type == verbs.RC:
		time.Sleep(linger)
	case r.completed < r.Count:
		return fmt.Errorf("stopped after %d of %d requests", r.completed, r.Count)
	case r.received < r.Expect:
		return fmt.Errorf("stopped after %d of %d messages", r.received, r.Expect)
	}
	return r.checkQP()
}

// step works for one tick.
func (r *run) step(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, tick)
	defer cancel()
	var completions [64]verbs.Completion
	for ctx.Err() == nil && !r.done() {
		if err := r.postRequests(); err != nil {
			return err
		}
		n, err := r.cq.Wait(ctx, completions[:])
		if err != nil && ctx.Err() == nil {
			return err
		}
		for i := range completions[:n] {
			if err := r.complete(&completions[i]); err != nil {
				return err
			}
		}
	}
	select {
	case err := <-r.link.port.Failed():
		return fmt.Errorf("receive: %w", err)
	default:
	}
	r.report.progress(time.Now())
	return cmp.Or(r.checkQP(), r.Trace.Flush())
}

// checkQP returns why the QP has failed, and reports what holds it up.
func (r *run) checkQP() error {
	info, err := r.qp.Query()
	if err == nil && info.Err != nil {
		return errors.New(r.report.failure())
	}
	r.report.noteWaiting()
	return err
}

func (r *run) complete(c *verbs.Completion) error {
	switch {
	case c.Err() != nil:
		return cmp.Or(r.checkQP(), c.Err())
	case c.Op == verbs.Recv || c.Op == verbs.RecvWriteImm:
		r.received++
		return r.take(c)
	}
	r.completed++
	if r.atomic() {
		fmt.Fprintf(r.out.Results, "%#x held %#x\n", r.request.Remote.Addr, binary.NativeEndian.Uint64(r.Buffer))
	}
	if c.Op == verbs.Read {
		return r.verify(fmt.Sprint("READ ", r.completed), r.Buffer[:r.Length])
	}
	return nil
}

func (r *run) take(c *verbs.Completion) error {
	if c.Flags&verbs.HasImm != 0 {
		r.report.once(fmt.Sprintf("a message has immediate %#x", c.Imm))
	}
	if c.Op == verbs.Recv {
		payload := r.receives.Bytes()[int(c.ID)*r.slotSize():][r.headerLen():c.Len]
		if r.Messages != nil {
			if _, err := r.Messages.Write(payload); err != nil {
				return err
			}
		}
		if err := r.verify(fmt.Sprint("message ", r.received), payload); err != nil {
			return err
		}
	}
	return r.postReceive(int(c.ID))
}

func (r *run) verify(what string, got []byte) error {
	if !r.Verify || bytes.HasPrefix(r.original, got) {
		return nil
	}
	for i, want := range r.original[:min(len(got), len(r.original))] {
		if got[i] != want {
			return fmt.Errorf("byte %d of %s is %#02x, and should be %#02x", i, what, got[i], want)
		}
	}
	return fmt.Errorf("%s has %d bytes, and there are only %d to compare it with; give a larger --size", what, len(got), len(r.original))
}
