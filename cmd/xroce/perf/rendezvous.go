package perf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/xroce/perf/handshake"
)

const (
	// dialLimit bounds a client's wait for a server that does not answer, and
	// startLimit its wait for one that has not started listening.
	dialLimit  = 8 * time.Second
	startLimit = 3 * time.Second
	retryPause = 20 * time.Millisecond

	// A host that vanishes sends no FIN. Probes notice it within silenceLimit.
	silenceLimit = 10 * time.Second
)

// A rendezvous is how two ends find each other and connect their QPs.
type rendezvous interface {
	// meet waits for the peer, and returns the stream that carries the handshake.
	meet(ctx context.Context) (meeting, error)
	// connectEarly runs before the ends exchange keys, and connectLate after.
	// One of them connects the QPs.
	connectEarly(ctx context.Context, s *session) error
	connectLate(s *session, theirs []handshake.Key) error
	// close follows that of the stream and the QPs.
	close()
}

type meeting struct {
	stream io.ReadWriteCloser
	format handshake.Format
	// local is the address at this end of the stream, and peer that at the other if it is TCP.
	local, peer netip.Addr
}

// overTCP is perftest's default: a TCP connection carries the QPs' numbers.
type overTCP struct {
	options   Options
	hasIPv6   bool
	listening func()
}

var keepAlive = net.KeepAliveConfig{Enable: true, Idle: 2 * time.Second, Interval: time.Second}

// limitSilence makes a socket give up on unanswered data and probes alike.
func limitSilence(_, _ string, socket syscall.RawConn) error {
	return setOption(socket, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(silenceLimit.Milliseconds()))
}

func setOption(socket syscall.RawConn, level, option, value int) (err error) {
	controlErr := socket.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), level, option, value) })
	return errors.Join(controlErr, err)
}

func (t overTCP) meet(ctx context.Context) (meeting, error) {
	open := t.accept
	if t.options.client() {
		open = t.dial
	}
	conn, err := open(ctx)
	if err != nil {
		return meeting{}, err
	}
	local := conn.LocalAddr().(*net.TCPAddr).AddrPort().Addr()
	peer := conn.RemoteAddr().(*net.TCPAddr).AddrPort().Addr()
	return meeting{stream: conn, format: handshake.Text, local: local.Unmap().WithZone(""), peer: peer}, nil
}

func (t overTCP) accept(ctx context.Context) (net.Conn, error) {
	network, config := "tcp4", net.ListenConfig{KeepAliveConfig: keepAlive, Control: limitSilence}
	if t.hasIPv6 {
		// Plain "tcp" would listen on IPv4 alone in a namespace whose loopback is down.
		network, config.Control = "tcp6", func(network, address string, socket syscall.RawConn) error {
			return errors.Join(limitSilence(network, address, socket), setOption(socket, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0))
		}
	}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(ctx, network, ":"+strconv.Itoa(t.options.Port))
	if err != nil {
		return nil, fmt.Errorf("%w: choose another port with -p", err)
	}
	defer listener.Close()
	defer context.AfterFunc(ctx, func() { _ = listener.Close() })()
	t.listening()
	for {
		conn, err := listener.Accept()
		if err != nil {
			return nil, cmp.Or(context.Cause(ctx), err)
		}
		if speaks(conn.(*net.TCPConn)) {
			return conn, nil
		}
		_ = conn.Close() // nothing was written
	}
}

// speaks tells a client from someone who only checks that the port is open.
func speaks(conn *net.TCPConn) bool {
	socket, err := conn.SyscallConn()
	if err != nil || conn.SetReadDeadline(time.Now().Add(dialLimit)) != nil {
		return false
	}
	var waiting int
	err = socket.Read(func(fd uintptr) bool {
		var err error
		waiting, _, err = unix.Recvfrom(int(fd), make([]byte, 1), unix.MSG_PEEK)
		return !errors.Is(err, unix.EAGAIN)
	})
	return err == nil && waiting > 0 && conn.SetReadDeadline(time.Time{}) == nil
}

func (t overTCP) dial(ctx context.Context) (net.Conn, error) {
	dialer := net.Dialer{Timeout: dialLimit, KeepAliveConfig: keepAlive, Control: limitSilence, FallbackDelay: -1}
	return dialWithRetries(ctx, t.options, syscall.ECONNREFUSED, func(address string) (net.Conn, error) {
		return dialer.DialContext(ctx, "tcp", address)
	})
}

// dialWithRetries calls dial until the server no longer refuses, for up to startLimit.
func dialWithRetries[Conn any](ctx context.Context, o Options, refused error, dial func(address string) (Conn, error)) (Conn, error) {
	address := net.JoinHostPort(strings.Trim(o.Server, "[]"), strconv.Itoa(o.Port))
	for start := time.Now(); ; time.Sleep(retryPause) {
		conn, err := dial(address)
		switch {
		case err == nil:
			return conn, nil
		case ctx.Err() != nil:
			return conn, context.Cause(ctx)
		case !errors.Is(err, refused):
			return conn, fmt.Errorf("cannot reach the server (%w): check its address and the route to it", err)
		case time.Since(start) > startLimit:
			return conn, fmt.Errorf("connection to %s refused: start `xroce perf %s` there first, with the same flags", address, o.Test)
		}
	}
}

func (overTCP) connectEarly(context.Context, *session) error { return nil }

func (overTCP) connectLate(s *session, theirs []handshake.Key) error { return s.connectLanes(theirs) }

func (overTCP) close() {}
