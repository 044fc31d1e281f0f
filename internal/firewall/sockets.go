package firewall

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/wire"
)

// A socket is -1 if the kernel lacks its IP version.
type socket int

const noSocket socket = -1

// openSocket makes one that queues nothing.
func openSocket(family, kind int, configure func(fd int) error) (socket, error) {
	fd, err := unix.Socket(family, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, unix.IPPROTO_UDP)
	if errors.Is(err, unix.EAFNOSUPPORT) {
		return noSocket, nil
	}
	if err != nil {
		return noSocket, os.NewSyscallError("socket", err)
	}
	dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
	if err = unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll); err == nil {
		err = configure(fd)
	}
	if err != nil {
		return noSocket, errors.Join(err, unix.Close(fd))
	}
	return socket(fd), nil
}

func closeSockets(sockets ...socket) {
	for _, s := range sockets {
		if s != noSocket {
			_ = unix.Close(int(s)) // It holds nothing.
		}
	}
}

// A Listener shows a socket filter each UDP packet that netfilter has let in on one
// link. Its sockets are raw, so they work whoever has the RoCE port.
type Listener struct {
	link       int
	ipv4, ipv6 socket
	port       socket
}

// Listen takes an interface's index and the descriptor of a BPF program.
func Listen(link, filter int) (*Listener, error) {
	configure := func(fd int) error {
		if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, link); err != nil {
			return err
		}
		return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ATTACH_BPF, filter)
	}
	ipv4, ipv4Err := openSocket(unix.AF_INET, unix.SOCK_RAW, configure)
	ipv6, ipv6Err := openSocket(unix.AF_INET6, unix.SOCK_RAW, configure)
	l := &Listener{link: link, ipv4: ipv4, ipv6: ipv6, port: noSocket}
	if err := errors.Join(ipv4Err, ipv6Err); err != nil {
		l.Close()
		return nil, fmt.Errorf("listen behind the firewall: %w", err)
	}
	return l, nil
}

// HoldPort binds the RoCE port, where the packets go next, so that they draw no ICMP error
// and no user reads them. The error matches unix.EADDRINUSE while somebody else has it.
func (l *Listener) HoldPort() (err error) {
	if l.port != noSocket {
		return nil
	}
	family, address := unix.AF_INET6, unix.Sockaddr(&unix.SockaddrInet6{Port: wire.UDPPort})
	if l.ipv6 == noSocket {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Port: wire.UDPPort}
	}
	l.port, err = openSocket(family, unix.SOCK_DGRAM, func(fd int) error {
		err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, l.link)
		if family == unix.AF_INET6 {
			err = errors.Join(err,
				unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0),
				unix.SetsockoptInt(fd, unix.IPPROTO_UDP, unix.UDP_NO_CHECK6_RX, 1))
		}
		if err != nil {
			return err
		}
		return unix.Bind(fd, address)
	})
	return err
}

// Close frees the port too.
func (l *Listener) Close() { closeSockets(l.ipv4, l.ipv6, l.port) }
