package iwcm

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// keepaliveProbes fit in half of the patience, after the other half of silence.
const keepaliveProbes = 3

// A socket is a TCP socket in the runtime's poller. Package net cannot bind one before
// it is known whether it will listen or connect.
type socket struct {
	*os.File
	v6 bool
}

func (s socket) control(use func(fd int) error) (err error) {
	raw, err := s.SyscallConn()
	if err != nil {
		return err
	}
	if failure := raw.Control(func(fd uintptr) { err = use(int(fd)) }); failure != nil {
		return failure
	}
	return err
}

func (s socket) sockaddr(addr netip.AddrPort, scope int) unix.Sockaddr {
	if s.v6 || addr.Addr().Is6() {
		return &unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port()), ZoneId: uint32(scope)}
	}
	return &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
}

func addrOf(sockaddr unix.Sockaddr) netip.AddrPort {
	switch a := sockaddr.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(a.Addr), uint16(a.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(a.Addr).Unmap(), uint16(a.Port))
	default:
		return netip.AddrPort{}
	}
}

func flag(on bool) int {
	if on {
		return 1
	}
	return 0
}

// bindSocket works in the calling thread's network namespace.
func bindSocket(b Binding) (socket, error) {
	s, family := socket{v6: b.Addr.Addr().Is6()}, unix.AF_INET
	if s.v6 {
		family = unix.AF_INET6
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return s, fmt.Errorf("make a TCP socket: %w", err)
	}
	if s.v6 {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, flag(b.V6Only))
	}
	// A port must be free as soon as its ID closes, whatever is in TIME-WAIT. With the
	// option set beforehand, though, the kernel might pick one that another ID has.
	reuse := func(on bool) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEADDR, flag(on)) }
	err = cmp.Or(err, reuse(b.Addr.Port() != 0), unix.Bind(fd, s.sockaddr(b.Addr, b.Scope)), reuse(true))
	if err != nil {
		return s, errors.Join(explainBind(b.Addr, err), unix.Close(fd))
	}
	s.File = os.NewFile(uintptr(fd), "iwarp")
	return s, nil
}

func explainBind(addr netip.AddrPort, err error) error {
	switch {
	case errors.Is(err, unix.EADDRINUSE):
		return fmt.Errorf("TCP port %d: %w; iWARP shares TCP's ports, so pick another, or end the program that has it", addr.Port(), err)
	case errors.Is(err, unix.EACCES):
		return fmt.Errorf("TCP port %d: %w; use one from 1024 up", addr.Port(), err)
	default:
		return fmt.Errorf("bind %s: %w", addr, err)
	}
}

func (s socket) localAddr() (addr netip.AddrPort) {
	_ = s.control(func(fd int) error { // a closed socket has none
		sockaddr, err := unix.Getsockname(fd)
		addr = addrOf(sockaddr)
		return err
	})
	return addr
}

// tune has the kernel give up on a host that has vanished, within the patience.
func (s socket) tune(trafficClass uint8, patience time.Duration) error {
	seconds := func(d time.Duration) int { return max(int(d/time.Second), 1) }
	options := []struct{ level, name, value int }{
		{unix.IPPROTO_TCP, unix.TCP_NODELAY, 1},
		{unix.SOL_SOCKET, unix.SO_KEEPALIVE, 1},
		{unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, seconds(patience / 2)},
		{unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, seconds(patience / 2 / keepaliveProbes)},
		{unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(patience.Milliseconds())},
		{unix.IPPROTO_IP, unix.IP_TOS, int(trafficClass)},
		{unix.IPPROTO_IPV6, unix.IPV6_TCLASS, int(trafficClass)},
	}
	return s.control(func(fd int) (err error) {
		for _, o := range options {
			if s.v6 || o.level != unix.IPPROTO_IPV6 {
				err = cmp.Or(err, unix.SetsockoptInt(fd, o.level, o.name, o.value))
			}
		}
		return err
	})
}

// connect waits until the socket's deadline. A link-local peer is on the link that the
// socket is bound to.
func (s socket) connect(peer netip.AddrPort) (err error) {
	raw, err := s.SyscallConn()
	if err != nil {
		return err
	}
	// Calling again gives the outcome.
	failure := raw.Write(func(fd uintptr) (done bool) {
		err = unix.Connect(int(fd), s.sockaddr(peer, 0))
		return !errors.Is(err, unix.EINPROGRESS) && !errors.Is(err, unix.EALREADY) && !errors.Is(err, unix.EINTR)
	})
	return cmp.Or(failure, err)
}

// accept returns os.ErrClosed once the listener is closed.
func (s socket) accept() (accepted socket, peer netip.AddrPort, err error) {
	raw, err := s.SyscallConn()
	if err != nil {
		return accepted, peer, err
	}
	var fd int
	var sockaddr unix.Sockaddr
	if raw.Read(func(listener uintptr) (done bool) {
		fd, sockaddr, err = unix.Accept4(int(listener), unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC)
		return !errors.Is(err, unix.EAGAIN)
	}) != nil {
		err = os.ErrClosed
	}
	if err != nil {
		return accepted, peer, err
	}
	return socket{os.NewFile(uintptr(fd), "iwarp"), s.v6}, addrOf(sockaddr), nil
}

// detach takes the connection out of the runtime's poller, and closes s.
func (s socket) detach() (fd int, err error) {
	defer s.Close()
	err = s.control(func(own int) (err error) {
		fd, err = unix.FcntlInt(uintptr(own), unix.F_DUPFD_CLOEXEC, 0)
		return err
	})
	return fd, err
}

// hangUp is Close that also works if a forked child shares the socket.
func (s socket) hangUp() {
	_ = s.control(func(fd int) error { return unix.Shutdown(fd, unix.SHUT_RDWR) }) // it may not be connected
	_ = s.Close()
}
