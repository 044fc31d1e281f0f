// Package busypoll lets a program with no privilege run an interface's receive
// path, and so XDP, on its own core.
//
// The kernel does that for a socket that has had a packet from the queue in
// question. RoCE's never reach a socket, so on request XDP turns one spent frame
// into a knock: an empty UDP datagram from the same peer's port 4791.
package busypoll

import (
	"errors"
	"fmt"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/wire"
)

// Until a knock has named a queue, one call of Poll in so many looks for it.
const pollsPerLook = 64

// A Socket implements driver.Poller. It is connected, so only one peer can reach it.
type Socket struct {
	fd      uintptr
	knocked bool
	polls   uint
	address unix.RawSockaddrInet6
	length  uint32
}

// Open makes a Socket in the calling thread's network namespace.
func Open() (*Socket, error) {
	fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("create a socket for busy polling: %w", err)
	}
	err = errors.Join(
		unix.SetsockoptInt(fd, unix.SOL_IPV6, unix.IPV6_V6ONLY, 0),
		unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_NO_CHECK6_RX, 1),
		unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BUSY_POLL, 1), // a call that cannot block polls just once
	)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("set up busy polling: %w", err), unix.Close(fd))
	}
	return &Socket{fd: uintptr(fd)}, nil
}

// Expect implements driver.Poller. The calls are raw so as to allocate nothing.
func (s *Socket) Expect(peer netip.Addr, link int) (port uint16) {
	// Without this, the socket would keep the local address that led to the last peer.
	s.address = unix.RawSockaddrInet6{Family: unix.AF_UNSPEC}
	s.connect()

	s.address = unix.RawSockaddrInet6{Family: unix.AF_INET6, Port: swap(wire.UDPPort), Addr: peer.As16(), Scope_id: uint32(link)}
	if !s.connect() {
		return 0
	}
	s.length = unix.SizeofSockaddrInet6
	_, _, _ = unix.RawSyscall(unix.SYS_GETSOCKNAME, s.fd, uintptr(unsafe.Pointer(&s.address)), uintptr(unsafe.Pointer(&s.length)))
	return swap(s.address.Port)
}

func (s *Socket) connect() bool {
	_, _, errno := unix.RawSyscall(unix.SYS_CONNECT, s.fd, uintptr(unsafe.Pointer(&s.address)), unix.SizeofSockaddrInet6)
	return errno == 0
}

// swap converts between host and network order. Every supported CPU is little-endian.
func swap(port uint16) uint16 { return port<<8 | port>>8 }

// Poll implements driver.Poller.
func (s *Socket) Poll() {
	if s.polls++; !s.knocked && s.polls%pollsPerLook != 0 {
		return
	}
	if _, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, s.fd, 0, 0, unix.MSG_DONTWAIT, 0, 0); errno == 0 {
		// A veth in generic mode has no queue to poll.
		queue, _ := unix.GetsockoptInt(int(s.fd), unix.SOL_SOCKET, unix.SO_INCOMING_NAPI_ID)
		s.knocked = queue != 0
	}
}

// Close releases the socket.
func (s *Socket) Close() error { return unix.Close(int(s.fd)) }
