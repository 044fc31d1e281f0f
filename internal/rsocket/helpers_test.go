package rsocket

import (
	"errors"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs/cm"
)

// A side is a host with a device, and a process's sockets there.
type side struct {
	*Stack
	host *cm.Host
	net  *testenv.Host
}

func startSides(tb testing.TB) (a, b side) {
	pair := testenv.StartPair(tb, testenv.Options{})
	xrocetest.AttachPair(tb, pair)
	open := func() (*cm.Host, error) { return cm.Open() }
	return openSide(tb, pair.A, open), openSide(tb, pair.B, open)
}

func startIWARPSides(tb testing.TB) (a, b side) {
	pair := testenv.StartPair(tb, testenv.Options{})
	open := func() (*cm.Host, error) { return cm.OpenIWARP(cm.IWARPOptions{}) }
	return openSide(tb, pair.A, open), openSide(tb, pair.B, open)
}

func openSide(tb testing.TB, host *testenv.Host, open func() (*cm.Host, error)) side {
	s := side{net: host}
	xrocetest.Do(tb, host.Namespace, func() (err error) {
		s.host, err = open()
		return err
	})
	s.Stack = NewStack(s.host)
	tb.Cleanup(func() { check(tb, errors.Join(s.Close(), s.host.Close())) })
	return s
}

func (s side) listen(tb testing.TB) *Socket {
	listener := must(s.NewSocket(false))(tb)
	check(tb, listener.Bind(netip.AddrPortFrom(s.net.IPv4, 0)))
	check(tb, listener.Listen(0))
	return listener
}

// dial returns a socket whose Connect has finished, and the outcome.
func (s side) dial(tb testing.TB, to netip.AddrPort) (*Socket, error) {
	client := must(s.NewSocket(false))(tb)
	wantError(tb, client.Connect(to), unix.EINPROGRESS)
	awaitEvents(tb, client, Writable)
	return client, client.Connect(to)
}

func (s side) connect(tb testing.TB, listener *Socket) (client, server *Socket) {
	client, err := s.dial(tb, listener.LocalAddr())
	check(tb, err)
	return client, accept(tb, listener)
}

func accept(tb testing.TB, listener *Socket) *Socket {
	awaitEvents(tb, listener, Readable)
	return must(listener.Accept())(tb)
}

// awaitEvents sleeps as the front library does, so a lost wake-up fails the test.
func awaitEvents(tb testing.TB, s *Socket, events Events) {
	tb.Helper()
	waiter := must(unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK))(tb)
	defer unix.Close(waiter)
	for {
		ready, channel := s.stack.Watch([]unix.PollFd{{Fd: int32(s.FD()), Events: int16(events)}}, Waiter(waiter))
		if ready {
			return
		}
		wakers := []unix.PollFd{{Fd: int32(waiter), Events: unix.POLLIN}, {Fd: int32(channel), Events: unix.POLLIN}}
		n, _ := unix.Poll(wakers, int(xrocetest.Patience.Milliseconds()))
		s.stack.Awake(Waiter(waiter))
		if n == 0 {
			tb.Fatalf("nothing woke a wait for the events %#x", events)
		}
		_, _ = unix.Read(waiter, make([]byte, 8)) // it is empty after a signal
	}
}

func setOption(tb testing.TB, s *Socket, which setting, value int32) {
	check(tb, s.SetOption(rules[which].Option, must(encode(value))(tb)))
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

func wantError(tb testing.TB, err, want error) {
	tb.Helper()
	if !errors.Is(err, want) {
		tb.Fatalf("got error %v, want %v", err, want)
	}
}
