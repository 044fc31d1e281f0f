package udp

import (
	"errors"
	"os"

	"github.com/xroce/xroce/internal/roce/driver"
)

// Link is a driver.PacketLink on one socket of a Group.
type Link struct {
	*Sender
	*receiver
}

var _ driver.PacketLink = (*Link)(nil)

// New takes a socket from Group.Socket, and closes it if it fails. The calling thread must
// be in the network namespace of the interface.
func New(socket *os.File, ifindex int) (*Link, error) {
	r, err := newReceiver(socket)
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	// There is no asking a peer what its socket holds, but most hosts are set up alike.
	s, err := NewSender(ifindex, r.buffer)
	if err != nil {
		return nil, errors.Join(err, r.close())
	}
	return &Link{s, r}, nil
}

// Close implements driver.Sender.
func (l *Link) Close() error { return errors.Join(l.Sender.Close(), l.close()) }
