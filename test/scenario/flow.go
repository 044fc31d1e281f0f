package scenario

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

// Traffic describes the messages of a Flow.
type Traffic struct {
	// Op is Write, Read or Send.
	Op   verbs.Op
	Size int
	// Depth is how many are kept posted. It defaults to 4 MiB's worth, and at most 1024.
	Depth int
	MTU   verbs.MTU
	Path  verbs.Path
	// Standard and StandardPeer keep one end from offering extensions. With either,
	// a loss makes the flow go back N.
	Standard, StandardPeer bool
	Congestion             congestion.Algorithm
	Paths                  int
	// ByHand connects as most programs do, and so says nothing of extensions.
	ByHand bool
}

// A Flow is a connection that moves data one way as fast as it may.
type Flow struct {
	// QP posts the work, and Peer answers. For a READ, QP is at the receiving host.
	QP, Peer *verbs.QP
	// Bytes have completed so far.
	Bytes int
	// Idle stops further work from being posted.
	Idle bool
	// Err is the first failure, after which the flow does nothing.
	Err error

	traffic        Traffic
	sendCQ, recvCQ *verbs.CQ
	sends          []verbs.SendWR
	receives       []verbs.RecvWR
	posted         int
	done           [64]verbs.Completion
	owned          []io.Closer
}

// NewFlow connects a flow, which posts nothing until Step. If that fails, it has Err set.
func NewFlow(from, to Host, traffic Traffic) *Flow {
	traffic.Depth = cmp.Or(traffic.Depth, min(max(4<<20/traffic.Size, 2), 1024))
	f := &Flow{traffic: traffic}
	if traffic.Op == verbs.Read {
		from, to = to, from
	}
	f.Err = f.connect(from.Device(), to.Device())
	return f
}

func (f *Flow) connect(requester, responder *verbs.Device) (err error) {
	t := f.traffic
	var local, remote *verbs.MR
	if f.QP, f.sendCQ, local, err = f.newEnd(requester, t.Standard); err != nil {
		return err
	}
	if f.Peer, f.recvCQ, remote, err = f.newEnd(responder, t.StandardPeer); err != nil {
		return err
	}
	options := verbs.ConnectOptions{MTU: t.MTU, Path: t.Path}
	connect := (*verbs.QP).ConnectWith
	if t.ByHand {
		connect = connectByHand
	}
	if err := errors.Join(connect(f.QP, f.Peer.Endpoint(), options), connect(f.Peer, f.QP.Endpoint(), options)); err != nil {
		return err
	}
	f.sends = slices.Repeat([]verbs.SendWR{{Op: t.Op, Local: local.Slice(0, t.Size), Remote: remote.Region().At(0)}}, t.Depth)
	if t.Op == verbs.Send {
		f.receives = slices.Repeat([]verbs.RecvWR{{Local: remote.Slice(0, t.Size)}}, 2*t.Depth)
		_, err = f.Peer.PostRecv(f.receives...)
	}
	return err
}

func connectByHand(qp *verbs.QP, peer verbs.Endpoint, options verbs.ConnectOptions) error {
	attr := verbs.Attr{
		State: verbs.ReadyToReceive, Path: verbs.Path{Peer: peer.Addr}, MTU: options.MTU, PeerQPN: peer.QPN, RecvPSN: peer.PSN,
		SendPSN: qp.Endpoint().PSN, MaxReads: peer.MaxReads, MaxPeerReads: peer.MaxReads, Timeout: 14, Retries: 7, RNRRetries: 7,
	}
	err := cmp.Or(qp.Init(), qp.Modify(attr, rig.Required[verbs.RC][attr.State]))
	attr.State = verbs.ReadyToSend
	return cmp.Or(err, qp.Modify(attr, rig.Required[verbs.RC][attr.State]))
}

// Unsignaled returns one more of the flow's messages, which will leave no completion.
func (f *Flow) Unsignaled() verbs.SendWR {
	wr := f.sends[0]
	wr.Flags = verbs.Unsignaled
	return wr
}

func (f *Flow) newEnd(device *verbs.Device, standard bool) (qp *verbs.QP, cq *verbs.CQ, mr *verbs.MR, err error) {
	t := f.traffic
	device.SetCongestion(t.Congestion)
	pd, err := device.NewPD()
	if err != nil {
		return nil, nil, nil, err
	}
	f.owned = append(f.owned, pd)
	if mr, err = pd.Alloc(t.Size, verbs.LocalWrite|verbs.RemoteWrite|verbs.RemoteRead); err != nil {
		return nil, nil, nil, err
	}
	f.owned = append(f.owned, mr)
	if cq, err = device.NewCQ(2 * t.Depth); err != nil {
		return nil, nil, nil, err
	}
	f.owned = append(f.owned, cq)
	config := verbs.QPConfig{SendCQ: cq, RecvCQ: cq, SendDepth: t.Depth, RecvDepth: 1, MaxBuffers: 1, Standard: standard, Paths: t.Paths}
	if t.Op == verbs.Send {
		config.RecvDepth = 2 * t.Depth
	}
	if qp, err = pd.NewQP(config); err != nil {
		return nil, nil, nil, err
	}
	f.owned = append(f.owned, qp)
	return qp, cq, mr, nil
}

// Step takes completions, and posts more work in their place.
func (f *Flow) Step() {
	if f.Err != nil {
		return
	}
	completed := f.poll(f.sendCQ)
	f.Bytes += completed * f.traffic.Size
	f.posted -= completed
	if f.receives != nil {
		if received := f.poll(f.recvCQ); received > 0 {
			_, err := f.Peer.PostRecv(f.receives[:received]...)
			f.Err = cmp.Or(f.Err, err)
		}
	}
	if !f.Idle && f.posted < len(f.sends) {
		n, err := f.QP.PostSend(f.sends[f.posted:]...)
		f.posted, f.Err = f.posted+n, cmp.Or(f.Err, err)
	}
}

func (f *Flow) poll(cq *verbs.CQ) int {
	n, err := cq.Poll(f.done[:])
	for _, c := range f.done[:n] {
		if err == nil && c.Err() != nil {
			err = fmt.Errorf("%v: %w", c.Op, c.Err())
		}
	}
	f.Err = cmp.Or(f.Err, err)
	return n
}

// Close destroys the flow at once, with whatever it has posted. It returns Err too.
func (f *Flow) Close() error {
	err := f.Err
	for _, object := range slices.Backward(f.owned) {
		err = errors.Join(err, object.Close())
	}
	f.owned, f.Err = nil, cmp.Or(f.Err, verbs.ErrClosed)
	return err
}

// Flows run side by side.
type Flows []*Flow

// Step steps each.
func (flows Flows) Step() {
	for _, f := range flows {
		f.Step()
	}
}

// Close closes each, and returns the first failure.
func (flows Flows) Close() (err error) {
	for _, f := range flows {
		err = cmp.Or(err, f.Close())
	}
	return err
}
