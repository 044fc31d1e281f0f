package cm_test

import (
	"bytes"
	"context"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"testing"

	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

func padded(text string, size int) []byte {
	return append([]byte(text), make([]byte, size-len(text))...)
}

func awaitEnd(t *testing.T, conn *cm.Conn) {
	t.Helper()
	select {
	case <-conn.Done():
	case <-patiently(t).Done():
		t.Fatal("the connection has not ended")
	}
	wantError(t, conn.Err(), cm.ErrDisconnected)
	if info := must(conn.QP().Query())(t); info.State != verbs.Error {
		t.Errorf("the QP is in %s after the peer left", info.State)
	}
}

func TestDialAndAccept(t *testing.T) {
	a, b := startSides(t)
	l := must(b.Listen(":7471"))(t)
	for name, c := range map[string]struct {
		from *side
		addr netip.Addr
	}{
		"IPv4": {a, b.net.IPv4}, "IPv6": {a, b.net.IPv6}, "same host": {b, b.net.IPv4}, "loopback": {b, netip.IPv6Loopback()},
	} {
		t.Run(name, func(t *testing.T) {
			active, passive := connect(t, c.from, b, l, netip.AddrPortFrom(c.addr, 7471).String(),
				cm.Options{PrivateData: []byte("ask"), TrafficClass: 0x60, ACKTimeout: 18}, cm.Options{PrivateData: []byte("answer")})
			if !bytes.Equal(passive.Peer().PrivateData, padded("ask", 56)) || !bytes.Equal(active.Peer().PrivateData, padded("answer", 196)) {
				t.Errorf("private data arrived as %q and %q", passive.Peer().PrivateData, active.Peer().PrivateData)
			}
			if active.LocalAddr() != passive.RemoteAddr() || active.RemoteAddr() != passive.LocalAddr() {
				t.Errorf("%s to %s was accepted as %s to %s", active.LocalAddr(), active.RemoteAddr(), passive.RemoteAddr(), passive.LocalAddr())
			}
			if info := must(passive.QP().Query())(t); info.Timeout != 18 || info.Path.TrafficClass != 0x60 {
				t.Errorf("the passive QP has timeout %d and traffic class %#x", info.Timeout, info.Path.TrafficClass)
			}
			exchange(t, c.from, b, active.QP())
			exchange(t, b, c.from, passive.QP())
			check(t, active.Close())
			wantError(t, active.Err(), net.ErrClosed)
			awaitEnd(t, passive)
		})
	}
}

func TestExtensionsNeedBothEnds(t *testing.T) {
	a, b := startSides(t)
	l := must(b.Listen(":7471"))(t)
	for _, c := range []struct {
		dial, accept bool
		want         verbs.Extensions
	}{{false, false, verbs.AllExtensions}, {true, false, 0}, {false, true, 0}} {
		active, passive := connect(t, a, b, l, b.at(7471).String(), cm.Options{NoExtensions: c.dial}, cm.Options{NoExtensions: c.accept})
		for _, conn := range []*cm.Conn{active, passive} {
			if got := must(conn.QP().Query())(t).Extensions; got != c.want {
				t.Errorf("%+v: a QP has extensions %v", c, got)
			}
		}
		exchange(t, a, b, active.QP())
	}
}

func TestRefusals(t *testing.T) {
	a, b := startSides(t)
	dial := func(ctx context.Context, address string, options cm.Options) error {
		_, err := a.Dial(ctx, address, a.newQP(t, verbs.RC), options)
		return err
	}
	wantReason := func(err error, want cm.Reason) (privateData []byte) {
		t.Helper()
		wantError(t, err, syscall.ECONNREFUSED)
		rejected, ok := errors.AsType[*cm.RejectedError](err)
		if !ok || rejected.Reason != want {
			t.Fatalf("got %v, want %v", err, want)
		}
		return rejected.PrivateData
	}
	ctx := patiently(t)
	wantReason(dial(ctx, b.at(7471).String(), cm.Options{}), cm.NoListener)

	private := must(b.Listen("127.0.0.1:7472"))(t)
	wantReason(dial(ctx, b.at(private.Addr().Port()).String(), cm.Options{}), cm.NoListener)

	l := must(b.Listen(b.at(7471).String()))(t)
	go func() {
		if request, err := l.Accept(ctx); err == nil {
			_ = request.Reject([]byte("busy"))
		}
	}()
	if got := wantReason(dial(ctx, b.at(7471).String(), cm.Options{}), cm.ByApplication); !bytes.Equal(got, padded("busy", 148)) {
		t.Errorf("the rejection said %q", got)
	}

	wantError(t, dial(ctx, b.at(7471).String(), cm.Options{PrivateData: make([]byte, 57)}), syscall.EINVAL)
	wantError(t, dial(ctx, "203.0.113.1:7471", cm.Options{}), syscall.EHOSTUNREACH) // the namespace has no such route
	_, err := b.Listen(":7471")
	wantError(t, err, syscall.EADDRINUSE)
	_, err = b.Listen(a.at(7473).String())
	wantError(t, err, syscall.EADDRNOTAVAIL)

	// A client that gives up leaves the server's Accept with an error, not a wait.
	impatient, cancel := context.WithCancel(ctx)
	requests := make(chan *cm.Request, 1)
	go func() {
		request, _ := l.Accept(ctx)
		requests <- request
		cancel()
	}()
	wantError(t, dial(impatient, b.at(7471).String(), cm.Options{}), context.Canceled)
	_, err = (<-requests).Accept(ctx, b.newQP(t, verbs.RC), cm.Options{})
	wantError(t, err, syscall.ECONNREFUSED)

	check(t, l.Close())
	_, err = l.Accept(ctx)
	wantError(t, err, net.ErrClosed)
	check(t, must(b.Listen(":7471"))(t).Close())
}

func TestLookUpUD(t *testing.T) {
	a, b := startSides(t)
	ctx := patiently(t)
	client, server := a.newQP(t, verbs.UD), b.newQP(t, verbs.UD)
	_, err := a.Dial(ctx, b.at(7471).String(), client, cm.Options{})
	wantError(t, err, syscall.ECONNREFUSED)

	l, accepted := must(b.ListenUD(":7471"))(t), make(chan error, 1)
	go func() {
		request, err := l.Accept(ctx)
		if err == nil {
			_, err = request.Accept(ctx, server, cm.Options{PrivateData: request.Peer().PrivateData[:2]})
		}
		accepted <- err
	}()
	conn := must(a.Dial(ctx, b.at(7471).String(), client, cm.Options{PrivateData: []byte("hi")}))(t)
	check(t, <-accepted)
	peer := conn.Peer()
	if !bytes.Equal(peer.PrivateData, padded("hi", 136)) {
		t.Errorf("the reply said %q", peer.PrivateData)
	}
	buffer := must(b.pd.Alloc(verbs.GRHLen+4, verbs.LocalWrite))(t)
	must(server.PostRecv(verbs.RecvWR{Local: buffer.Slice(0, verbs.GRHLen+4)}))(t)
	ah := must(a.pd.NewAH(verbs.Path{Peer: conn.RemoteAddr().Addr()}))(t)
	must(client.PostSend(verbs.SendWR{Inline: []byte("ping"), To: verbs.Destination{AH: ah, QPN: peer.QPN, QKey: peer.QKey}}))(t)
	if c := b.complete(t); c.Err() != nil || string(buffer.Bytes()[verbs.GRHLen:]) != "ping" {
		t.Errorf("received %q and %v", buffer.Bytes()[verbs.GRHLen:], c.Err())
	}
}

func TestJunkLeavesQP1Working(t *testing.T) {
	a, b := startSides(t)
	qp := must(a.pd.NewQP(verbs.QPConfig{Type: verbs.UD, SendCQ: a.cq, RecvCQ: a.cq, QKey: mad.QKey, MaxInline: 1024}))(t)
	check(t, qp.Activate())
	to := verbs.Destination{AH: must(a.pd.NewAH(verbs.Path{Peer: b.net.IPv4}))(t), QPN: 1, QKey: mad.QKey}
	l := must(b.Listen(":7471"))(t)
	for _, size := range []int{0, 1, mad.Size, mad.Size + 1, 1024} {
		must(qp.PostSend(verbs.SendWR{Inline: make([]byte, size), To: to, Flags: verbs.Unsignaled}))(t)
		connect(t, a, b, l, b.at(7471).String(), cm.Options{}, cm.Options{})
	}
}

func TestDetachEndsEverything(t *testing.T) {
	a, b := startSides(t)
	l := must(b.Listen(":7471"))(t)
	active, _ := connect(t, a, b, l, b.at(7471).String(), cm.Options{}, cm.Options{})
	check(t, b.agent.Close())
	awaitEnd(t, active)
	for range 2 {
		_, err := l.Accept(patiently(t))
		wantError(t, err, syscall.ENODEV)
	}
}
