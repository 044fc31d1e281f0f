package udp

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/bpf/abi"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// A Group shares port 4791 of an interface among contexts. Each has a socket, which gets
// the packets for its QPs straight from the kernel.
//
// The kernel numbers the sockets of an SO_REUSEPORT group as they are bound, and again
// when one closes. So socket i+1 is that of slot i, and all stay open until Close.
//
// Socket 0 hears every multicast group, and is never read. If only one socket hears an
// IPv4 group, early demultiplexing in recent kernels steers its packets as if they were
// unicast, to any socket.
//
// A Group is not safe for concurrent use. Its caller must be in the interface's namespace.
type Group struct {
	ifindex int
	sockets []socket
	// bound counts the sockets that have the port.
	bound int
}

// NewGroup returns a group that has yet to Bind.
func NewGroup(ifindex int) *Group { return &Group{ifindex: ifindex} }

// steering returns the socket of the BTH's destination QP. Classic BPF needs no privilege.
var steering = []unix.SockFilter{
	{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, K: 4},
	{Code: unix.BPF_ALU | unix.BPF_AND | unix.BPF_K, K: uint32(wire.MulticastQPN)},
	{Code: unix.BPF_ALU | unix.BPF_RSH | unix.BPF_K, K: abi.QP_INDEX_BITS},
	{Code: unix.BPF_ALU | unix.BPF_ADD | unix.BPF_K, K: 1},
	{Code: unix.BPF_RET | unix.BPF_A},
}

// Bind takes the port. If anyone else has it, the error matches unix.EADDRINUSE, and a
// later call may succeed.
func (g *Group) Bind() error {
	if g.bound > 0 {
		return g.bindRest()
	}
	if err := g.grow(1); err != nil {
		return err
	}
	// With SO_REUSEPORT, binding would join any other group of this user's.
	probe, err := openSocket(g.onInterface())
	if err != nil {
		return err
	}
	if err := errors.Join(probe.bind(wire.UDPPort), probe.close()); err != nil {
		return fmt.Errorf("bind UDP port %d: %w", wire.UDPPort, err)
	}
	return g.bindRest()
}

func (g *Group) onInterface() option {
	return option{unix.SOL_SOCKET, unix.SO_BINDTOIFINDEX, g.ifindex}
}

func (g *Group) bindRest() error {
	for ; g.bound < len(g.sockets); g.bound++ {
		if err := g.sockets[g.bound].bind(wire.UDPPort); err != nil {
			return fmt.Errorf("bind UDP port %d: %w", wire.UDPPort, err)
		}
	}
	program := unix.SockFprog{Len: uint16(len(steering)), Filter: &steering[0]}
	if err := unix.SetsockoptSockFprog(g.sockets[0].fd, unix.SOL_SOCKET, unix.SO_ATTACH_REUSEPORT_CBPF, &program); err != nil {
		return fmt.Errorf("steer UDP port %d by QP number: %w", wire.UDPPort, err)
	}
	return nil
}

func (g *Group) grow(count int) error {
	for len(g.sockets) < count {
		s, err := openReceiving(g.onInterface(), option{unix.SOL_SOCKET, unix.SO_REUSEPORT, 1})
		if err != nil {
			return err
		}
		if err := errors.Join(s.idle(), s.setMulticast(len(g.sockets) == 0)); err != nil {
			return errors.Join(err, s.close())
		}
		g.sockets = append(g.sockets, s)
	}
	return nil
}

// Socket returns a descriptor of a free slot's socket, for New. Before Bind, that receives
// nothing. Each lower slot then has a socket too.
func (g *Group) Socket(slot maps.Slot) (*os.File, error) {
	if err := g.grow(int(slot) + 2); err != nil {
		return nil, err
	}
	if 0 < g.bound && g.bound < len(g.sockets) {
		if err := g.bindRest(); err != nil {
			return nil, err
		}
	}
	s := g.sockets[slot+1]
	// Its last context may have been killed.
	if err := s.idle(); err != nil {
		return nil, err
	}
	s.drain()
	fd, err := unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("duplicate a UDP socket: %w", err)
	}
	return os.NewFile(uintptr(fd), "udp"), nil
}

// Close closes the group's own descriptors. Those that it has handed out are of no more use.
func (g *Group) Close() (err error) {
	for _, s := range g.sockets {
		err = errors.Join(err, s.close())
	}
	g.sockets, g.bound = nil, 0
	return err
}
