package rig

import (
	"context"
	"net/netip"
	"slices"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/iwarp/host"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// IWARP returns the ends of a veth pair as iWARP devices, with nothing attached.
func IWARP(t *testing.T, link testenv.Options, options cm.IWARPOptions) *World {
	pair := testenv.StartPair(t, link)
	return &World{A: OpenIWARP(t, pair.A, options), B: OpenIWARP(t, pair.B, options)}
}

// OpenIWARP opens a host's interface as an iWARP device.
func OpenIWARP(t *testing.T, h *testenv.Host, options cm.IWARPOptions) *Node {
	n := &Node{IPv4: h.IPv4, IPv6: h.IPv6, Host: h}
	xrocetest.Do(t, h.Namespace, func() (err error) {
		n.CM, err = cm.OpenIWARP(options)
		return err
	})
	t.Cleanup(func() {
		if err := n.CM.Close(); err != nil {
			t.Error(err)
		}
	})
	n.Device = Must(n.CM.Device(h.Interface))
	n.PD = Must(n.NewPD())
	n.counters = func() (counters map[string]uint64) {
		xrocetest.Do(t, h.Namespace, func() error {
			contexts, err := host.Contexts(h.Index)
			counters = host.Total(contexts)
			return err
		})
		return counters
	}
	return n
}

// IWARP reports whether that is the world's transport.
func (w *World) IWARP() bool { return w.A.CM != nil }

// Without returns the world for a test whose cases of these names do not apply to it.
func (w *World) Without(names ...string) *World {
	narrowed := *w
	narrowed.omitted = names
	return &narrowed
}

func (w *World) omits(name string) bool {
	return slices.ContainsFunc(w.omitted, func(part string) bool { return strings.Contains(name, part) })
}

// dial is Join for iWARP.
func (c *Case) dial(a, b *End) {
	c.Helper()
	a.peer, b.peer = b, a
	ctx, cancel := context.WithTimeout(c.Context(), xrocetest.Patience)
	defer cancel()
	listener := Must(b.Node.CM.Listen(netip.AddrPortFrom(c.Addr(b.Node), 0).String()))
	defer listener.Close()
	accepted := make(chan *cm.Conn)
	go func() { accepted <- Must(Must(listener.Accept(ctx)).Accept(ctx, b.QP, cm.Options{})) }()
	Keep(c, Must(a.Node.CM.Dial(ctx, listener.Addr().String(), a.QP, cm.Options{})))
	Keep(c, <-accepted)
}

// Outcome waits for a request, which must be the only one, to be carried out or refused.
// On iWARP a SEND or a WRITE completes before that, so an empty READ has to follow it.
func (e *End) Outcome(wr verbs.SendWR, want verbs.Status) verbs.Completion {
	e.c.Helper()
	remote := want == verbs.ErrRemoteAccess || want == verbs.ErrRemoteOperation || want == verbs.ErrRemoteInvalidRequest
	if !e.c.IWARP() || wr.Op > verbs.WriteImm || want != verbs.Success && !remote {
		return e.Sent(wr.ID, want)
	}
	done := e.Sent(wr.ID, verbs.Success)
	if remote {
		want = verbs.ErrFlushed
	}
	e.Post(verbs.SendWR{ID: wr.ID, Op: verbs.Read})
	e.Sent(wr.ID, want)
	return done
}

// WantStateAfterPeerFailed is WantState, but that on iWARP one end's failure is soon the other's.
func (e *End) WantStateAfterPeerFailed(want verbs.State) {
	e.c.Helper()
	if e.c.IWARP() {
		e.c.Await("the peer's failure", func() bool { return e.State() == verbs.Error })
		return
	}
	e.WantState(want)
}

// synchronizeIWARP is End.Synchronize for the cases that were written for a simulated link.
func (w *World) synchronizeIWARP() {
	for _, n := range []*Node{w.A, w.B} {
		if n != nil && n.CM != nil {
			n.Port()
		}
	}
}
