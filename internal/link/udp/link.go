package udp

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/driver"
)

// Link is a driver.PacketLink on one socket of a Group.
type Link struct {
	*Sender
	doorbell
	in *receiver
}

var _ driver.PacketLink = (*Link)(nil)

// New takes a socket from Group.Socket, and closes it if it fails. The calling thread must
// be in the network namespace of the interface.
func New(socket *os.File, ifindex int) (_ *Link, err error) {
	l := &Link{in: newReceiver(socket)}
	buffer, err := l.in.socket.enlarge()
	if err == nil {
		err = l.open(l.in.socket.fd)
	}
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	// There is no asking a peer what its socket holds, but most hosts are set up alike.
	if l.Sender, err = NewSender(ifindex, buffer); err != nil {
		return nil, errors.Join(err, l.release())
	}
	return l, nil
}

// enlarge readies a socket of a Group for a context, and returns the size of its buffer.
func (s *socket) enlarge() (buffer int, err error) {
	family, err := unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_DOMAIN)
	s.ipv6 = family == unix.AF_INET6
	if err = errors.Join(err, s.set(option{unix.SOL_SOCKET, unix.SO_RCVBUF, bufferSize})); err == nil {
		buffer, err = unix.GetsockoptInt(s.fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	}
	if err != nil {
		return 0, fmt.Errorf("size a UDP socket: %w", err)
	}
	return buffer, nil
}

// Receive implements driver.PacketLink.
func (l *Link) Receive(to driver.Receiver) bool {
	n, more := l.in.read(to)
	if more {
		l.ringAgain()
	}
	return n > 0
}

// SetMulticast implements driver.PacketLink.
func (l *Link) SetMulticast(on bool) error { return l.in.socket.setMulticast(on) }

// release leaves the socket to the Group, which keeps it open.
func (l *Link) release() error {
	return errors.Join(l.close(), l.in.socket.idle(), l.in.file.Close())
}

// Close implements driver.Sender.
func (l *Link) Close() error { return errors.Join(l.Sender.Close(), l.release()) }
