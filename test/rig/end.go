package rig

import (
	"context"
	"net/netip"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/verbs"
)

// End is a QP with its CQs and an MR.
type End struct {
	*verbs.QP
	Node           *Node
	SendCQ, RecvCQ *verbs.CQ
	MR             *verbs.MR
	// SRQ, if set, is where the receives go.
	SRQ *verbs.SRQ

	c    *Case
	peer *End
	to   verbs.Destination
}

// NewEnd returns a QP in Reset, with whatever its config lacks and its type needs.
func (c *Case) NewEnd(n *Node, config verbs.QPConfig) *End {
	for _, cq := range []**verbs.CQ{&config.SendCQ, &config.RecvCQ} {
		if *cq == nil {
			*cq = Keep(c, Must(n.NewCQ(256)))
		}
	}
	e := &End{Node: n, SendCQ: config.SendCQ, RecvCQ: config.RecvCQ, SRQ: config.SRQ, MR: c.NewMR(n.PD, c.Size, Rights), c: c}
	if config.Type == verbs.XRCTarget {
		config.Domain = Keep(c, Must(n.NewXRCDomain()))
		e.SRQ = Keep(c, Must(n.PD.NewSRQ(verbs.SRQConfig{Domain: config.Domain, CQ: e.RecvCQ})))
	}
	config.Local, config.QKey = c.Addr(n), QKey
	e.QP = Keep(c, Must(n.PD.NewQP(config)))
	return e
}

// Services holds the type of the sending QP of each service.
var Services = []verbs.QPType{verbs.RC, verbs.UC, verbs.UD, verbs.XRCInitiator}

// NewEnds returns a QP of the type on A, and one on B that it can send to.
func (c *Case) NewEnds(kind verbs.QPType) (a, b *End) {
	a = c.NewEnd(c.A, verbs.QPConfig{Type: kind})
	if kind == verbs.XRCInitiator {
		kind = verbs.XRCTarget
	}
	return a, c.NewEnd(c.B, verbs.QPConfig{Type: kind})
}

// Connect is NewEnds and Join.
func (c *Case) Connect(kind verbs.QPType) (a, b *End) {
	a, b = c.NewEnds(kind)
	c.Join(a, b)
	return a, b
}

// Join takes two QPs to ReadyToSend by the standard's steps.
func (c *Case) Join(a, b *End) {
	c.Helper()
	if c.IWARP() {
		c.dial(a, b)
		return
	}
	a.Raise(verbs.ReadyToSend, b)
	b.Raise(verbs.ReadyToSend, a)
}

const (
	keyed     = verbs.AttrState | verbs.AttrPKeyIndex | verbs.AttrPort
	addressed = verbs.AttrState | verbs.AttrPath | verbs.AttrMTU | verbs.AttrPeerQPN | verbs.AttrRecvPSN
	serving   = addressed | verbs.AttrMaxPeerReads | verbs.AttrMinRNRTimer
	numbered  = verbs.AttrState | verbs.AttrSendPSN
	retrying  = numbered | verbs.AttrTimeout | verbs.AttrRetries | verbs.AttrRNRRetries | verbs.AttrMaxReads
)

// Required holds the attributes that the standard requires on the way up to a state.
var Required = map[verbs.QPType][verbs.ReadyToSend + 1]verbs.AttrMask{
	verbs.RC:           {0, keyed | verbs.AttrAccess, serving, retrying},
	verbs.UC:           {0, keyed | verbs.AttrAccess, addressed, numbered},
	verbs.UD:           {0, keyed | verbs.AttrQKey, verbs.AttrState, numbered},
	verbs.XRCInitiator: {0, keyed | verbs.AttrAccess, addressed, retrying},
	verbs.XRCTarget:    {0, keyed | verbs.AttrAccess, serving, numbered | verbs.AttrTimeout},
}

// Raise takes the QP up to a state, with the case's attributes.
func (e *End) Raise(to verbs.State, peer *End) {
	e.c.Helper()
	e.peer = peer
	e.RaiseTo(to, e.c.Addr(peer.Node), peer.Number())
}

// RaiseTo is Raise for a peer that is not an End.
func (e *End) RaiseTo(to verbs.State, peer netip.Addr, qpn verbs.QPN) {
	e.c.Helper()
	attr, kind := e.c.Attr, e.Config().Type
	attr.Path.Peer, attr.PeerQPN = peer, qpn
	for attr.State = e.State() + 1; attr.State <= to; attr.State++ {
		mask := Required[kind][attr.State]
		if attr.State == verbs.ReadyToReceive && kind != verbs.UC && kind != verbs.UD {
			mask |= verbs.AttrExtensions
		}
		e.c.Check(e.Modify(attr, mask))
	}
	if kind == verbs.UD {
		e.to = verbs.Destination{AH: Keep(e.c, Must(e.Node.PD.NewAH(attr.Path))), QPN: qpn, QKey: attr.QKey}
	}
}

// Move changes the state and nothing else.
func (e *End) Move(to verbs.State) {
	e.c.Helper()
	e.c.Check(e.Modify(verbs.Attr{State: to}, verbs.AttrState))
}

// State returns the QP's state.
func (e *End) State() verbs.State { return Must(e.Query()).State }

// Synchronize orders the caller with the device's background goroutine. Packets
// do that too, but the race detector cannot see them.
func (e *End) Synchronize() { e.Node.Port() }

// WantState checks the QP's state.
func (e *End) WantState(want verbs.State) {
	e.c.Helper()
	if info := Must(e.Query()); info.State != want {
		e.c.Fatalf("the QP is in %s (%v), want %s", info.State, info.Err, want)
	}
}

// Event returns an event about the QP.
func (e *End) Event(t verbs.EventType) verbs.Event { return verbs.Event{Type: t, QP: e.QP} }

// Bytes returns part of the MR.
func (e *End) Bytes(offset, length int) []byte { return e.MR.Bytes()[offset:][:length] }

// At returns a place in the MR, for the peer.
func (e *End) At(offset int) verbs.Remote { return e.MR.Region().At(offset) }

// Address fills in where UD and XRC work goes, unless it says so already.
func (e *End) Address(wr verbs.SendWR) verbs.SendWR {
	if wr.To.AH == nil {
		wr.To.AH = e.to.AH
	}
	if wr.To.QPN == 0 {
		wr.To.QPN = e.to.QPN
	}
	if wr.To.QKey == 0 {
		wr.To.QKey = e.to.QKey
	}
	if wr.SRQ == 0 && e.peer != nil && e.peer.SRQ != nil {
		wr.SRQ = e.peer.SRQ.Number()
	}
	return wr
}

// Post posts work to the peer.
func (e *End) Post(wrs ...verbs.SendWR) {
	e.c.Helper()
	for i := range wrs {
		wrs[i] = e.Address(wrs[i])
	}
	e.c.synchronizeIWARP()
	_, err := e.PostSend(wrs...)
	e.c.Check(err)
}

// Recv posts a receive into the MR.
func (e *End) Recv(id uint64, offset, length int) {
	e.c.Helper()
	e.RecvInto(verbs.RecvWR{ID: id, Local: e.MR.Slice(offset, length)})
}

// RecvInto posts any receive.
func (e *End) RecvInto(wr verbs.RecvWR) {
	e.c.Helper()
	post := e.PostRecv
	if e.SRQ != nil {
		post = e.SRQ.PostRecv
	}
	_, err := post(wr)
	e.c.Check(err)
}

// Do posts work and requires that it succeeds.
func (e *End) Do(wr verbs.SendWR) verbs.Completion {
	e.c.Helper()
	e.Post(wr)
	return e.Outcome(wr, verbs.Success)
}

// Sent waits for the next send completion, and checks it.
func (e *End) Sent(id uint64, status verbs.Status) verbs.Completion {
	e.c.Helper()
	return e.c.Next(e.SendCQ, id, status)
}

// Received waits for the next receive completion, and checks it.
func (e *End) Received(id uint64, status verbs.Status) verbs.Completion {
	e.c.Helper()
	return e.c.Next(e.RecvCQ, id, status)
}

// Quiet requires that a simulated QP has no completion coming.
func (e *End) Quiet() {
	e.c.Helper()
	e.c.Settle()
	var done [1]verbs.Completion
	for _, cq := range []*verbs.CQ{e.SendCQ, e.RecvCQ} {
		if Must(cq.Poll(done[:])) > 0 {
			e.c.Fatalf("unexpected completion %+v", done[0])
		}
	}
}

// Next waits for a CQ's next completion, and checks it.
func (c *Case) Next(cq *verbs.CQ, id uint64, status verbs.Status) verbs.Completion {
	c.Helper()
	var done [1]verbs.Completion
	if c.Net != nil {
		c.Await("a completion", func() bool { return Must(cq.Poll(done[:])) > 0 })
	} else {
		ctx, cancel := context.WithTimeout(c.Context(), xrocetest.Patience)
		defer cancel()
		_, err := cq.Wait(ctx, done[:])
		c.Check(err)
		c.synchronizeIWARP()
	}
	if got := done[0]; got.ID != id || got.Status != status {
		c.Fatalf("%s %d ended with %q, want %d with %q", got.Op, got.ID, got.Status, id, status)
	}
	return done[0]
}

// Bind binds a window to part of the MR, and returns it as the peer sees it.
func (e *End) Bind(w *verbs.Window, offset, length int, access verbs.Access) verbs.Region {
	e.c.Helper()
	e.Do(verbs.SendWR{Op: verbs.Bind, Bind: &verbs.Binding{
		Window: w, Key: w.NextKey(), MR: e.MR, Addr: e.At(offset).Addr, Len: uint64(length), Access: access,
	}})
	return w.Region()
}

// NewWindow returns a window of the QP's PD.
func (e *End) NewWindow(kind verbs.WindowType) *verbs.Window {
	return Keep(e.c, Must(e.Node.PD.NewWindow(kind)))
}
