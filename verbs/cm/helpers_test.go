package cm_test

import (
	"context"
	"errors"
	"net/netip"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// A side is a host with an agent, and a program's view of it.
type side struct {
	*cm.Host
	net   *testenv.Host
	agent *agent.Agent
	pd    *verbs.PD
	cq    *verbs.CQ
}

func startSides(tb testing.TB) (a, b *side) {
	tb.Helper()
	pair := testenv.StartPair(tb, testenv.Options{})
	agentA, agentB := xrocetest.AttachPair(tb, pair)
	return openSide(tb, pair.A, agentA), openSide(tb, pair.B, agentB)
}

func openSide(tb testing.TB, host *testenv.Host, a *agent.Agent) *side {
	tb.Helper()
	s := &side{net: host, agent: a}
	xrocetest.Do(tb, host.Namespace, func() (err error) {
		s.Host, err = cm.Open()
		return err
	})
	tb.Cleanup(func() { check(tb, s.Close()) })
	device := must(s.Device(host.Interface))(tb)
	s.pd, s.cq = must(device.NewPD())(tb), must(device.NewCQ(256))(tb)
	return s
}

func (s *side) newQP(tb testing.TB, qpType verbs.QPType) *verbs.QP {
	tb.Helper()
	return must(s.pd.NewQP(verbs.QPConfig{Type: qpType, SendCQ: s.cq, RecvCQ: s.cq, SendDepth: 8, RecvDepth: 8}))(tb)
}

// at returns the side's IPv4 address with a port.
func (s *side) at(port uint16) netip.AddrPort { return netip.AddrPortFrom(s.net.IPv4, port) }

func (s *side) complete(t *testing.T) verbs.Completion {
	t.Helper()
	var done [1]verbs.Completion
	must(s.cq.Wait(patiently(t), done[:]))(t)
	return done[0]
}

// connect joins two RC QPs through a listener.
func connect(t *testing.T, from, to *side, l *cm.Listener, address string, dial, accept cm.Options) (active, passive *cm.Conn) {
	t.Helper()
	qp, accepted := to.newQP(t, verbs.RC), make(chan error, 1)
	ctx := patiently(t)
	go func() {
		request, err := l.Accept(ctx)
		if err == nil {
			passive, err = request.Accept(ctx, qp, accept)
		}
		accepted <- err
	}()
	active = must(from.Dial(ctx, address, from.newQP(t, verbs.RC), dial))(t)
	check(t, <-accepted)
	return active, passive
}

// exchange has one QP READ a greeting from the side of its peer.
func exchange(t *testing.T, from, to *side, qp *verbs.QP) {
	t.Helper()
	source, sink := must(to.pd.Alloc(5, verbs.RemoteRead))(t), must(from.pd.Alloc(5, verbs.LocalWrite))(t)
	copy(source.Bytes(), "hello")
	must(to.cq.Poll(nil))(t) // orders that with its device, for the race detector
	must(qp.PostSend(verbs.SendWR{Op: verbs.Read, Local: sink.Slice(0, 5), Remote: source.Region().At(0)}))(t)
	if c := from.complete(t); c.Err() != nil || string(sink.Bytes()) != "hello" {
		t.Fatalf("READ gave %q and %v", sink.Bytes(), c.Err())
	}
}

func patiently(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(tb.Context(), xrocetest.Patience)
	tb.Cleanup(cancel)
	return ctx
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(tb testing.TB) T {
		tb.Helper()
		check(tb, err)
		return value
	}
}

func wantError(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}
