// Package udp carries standard RoCEv2 over ordinary UDP sockets. It needs no privilege,
// and nothing that Linux 5.10 lacks.
//
// Packets leave as trains: up to 64 KiB of packets of one size, which the kernel or the
// NIC cuts apart (UDP_SEGMENT). They arrive as trains too, if they have crossed a veth or
// GRO has joined them (UDP_GRO).
package udp

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// bufferSize is what each socket asks for. The kernel grants at most net.core.rmem_max
// or wmem_max, and then doubles that.
const bufferSize = 4 << 20

// ipv6FlowInfo is IPV6_FLOWINFO.
const ipv6FlowInfo = 11

// A socket serves IPv4 and, if the kernel has it, IPv6.
type socket struct {
	fd   int
	ipv6 bool
}

type option struct{ level, name, value int }

// openSocket leaves out the options of IPv6 on a kernel that lacks it.
func openSocket(options ...option) (socket, error) {
	const kind = unix.SOCK_DGRAM | unix.SOCK_CLOEXEC
	fd, err := unix.Socket(unix.AF_INET6, kind, 0)
	s := socket{fd, true}
	if errors.Is(err, unix.EAFNOSUPPORT) {
		fd, err = unix.Socket(unix.AF_INET, kind, 0)
		s = socket{fd, false}
	}
	if err != nil {
		return s, fmt.Errorf("create a UDP socket: %w", err)
	}
	if err := s.set(append(options, option{unix.SOL_IPV6, unix.IPV6_V6ONLY, 0})...); err != nil {
		return s, errors.Join(err, s.close())
	}
	return s, nil
}

// openReceiving opens a socket that takes trains whole, and hears no group.
func openReceiving(options ...option) (socket, error) {
	s, err := openSocket(append(options,
		option{unix.SOL_UDP, unix.UDP_GRO, 1},
		// RoCEv2 has no UDP checksum, even over IPv6 (A17.3.2.4).
		option{unix.SOL_UDP, unix.UDP_NO_CHECK6_RX, 1},
	)...)
	if err != nil {
		return s, err
	}
	if err := errors.Join(s.askForEnvelope(), s.setMulticast(false)); err != nil {
		return s, errors.Join(err, s.close())
	}
	return s, nil
}

// drain discards what the socket holds, and reports whether there was anything.
func (s socket) drain() (held bool) {
	for {
		if _, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(s.fd), 0, 0, unix.MSG_DONTWAIT, 0, 0); errno != 0 {
			return held
		}
		held = true
	}
}

func (s socket) set(options ...option) error {
	for _, o := range options {
		if o.level == unix.SOL_IPV6 && !s.ipv6 {
			continue
		}
		if err := unix.SetsockoptInt(s.fd, o.level, o.name, o.value); err != nil {
			return fmt.Errorf("set option %d of level %d on a UDP socket, which takes Linux 5.10: %w", o.name, o.level, err)
		}
	}
	return nil
}

// setMulticast says whether the socket hears the groups of which its interface is a member.
func (s socket) setMulticast(on bool) error {
	all := 0
	if on {
		all = 1
	}
	return s.set(option{unix.SOL_IP, unix.IP_MULTICAST_ALL, all}, option{unix.SOL_IPV6, unix.IPV6_MULTICAST_ALL, all})
}

// idle keeps a socket that nobody reads from holding memory.
func (s socket) idle() error {
	return errors.Join(s.setMulticast(false), s.set(option{unix.SOL_SOCKET, unix.SO_RCVBUF, 0}))
}

// bind takes a port, or with 0 any, on every address.
func (s socket) bind(port int) error {
	if s.ipv6 {
		return unix.Bind(s.fd, &unix.SockaddrInet6{Port: port})
	}
	return unix.Bind(s.fd, &unix.SockaddrInet4{Port: port})
}

func (s socket) port() (uint16, error) {
	name, err := unix.Getsockname(s.fd)
	switch name := name.(type) {
	case *unix.SockaddrInet4:
		return uint16(name.Port), nil
	case *unix.SockaddrInet6:
		return uint16(name.Port), nil
	}
	return 0, err
}

func (s socket) close() error { return unix.Close(s.fd) }
