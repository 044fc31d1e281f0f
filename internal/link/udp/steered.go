package udp

import (
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

const (
	// SteeredBuffer is what a socket from BindSteered may hold.
	SteeredBuffer = maps.InboxSize
	// passage is longer than the kernel takes from the hook to the socket, even if it
	// leaves that to a thread. What has not come by then was dropped.
	passage = 5 * time.Millisecond
	// blockedRest is how long the hook keeps the trains, once none gets through.
	blockedRest = 10 * time.Second
)

// onlySteered refuses what is addressed to the socket's own port.
var onlySteered = []unix.SockFilter{
	{Code: unix.BPF_LD | unix.BPF_H | unix.BPF_ABS, K: 2},
	{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: wire.UDPPort, Jf: 1},
	{Code: unix.BPF_RET | unix.BPF_K, K: ^uint32(0)},
	{Code: unix.BPF_RET | unix.BPF_K},
}

// BindSteered makes the socket to which the tc hook steers a context's trains, in the
// calling thread's namespace. The hook finds it by its port. It needs CAP_NET_ADMIN.
func BindSteered() (_ *os.File, port uint16, err error) {
	s, err := openReceiving(option{unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, SteeredBuffer / 2}) // the kernel doubles it
	if err != nil {
		return nil, 0, err
	}
	filter := unix.SockFprog{Len: uint16(len(onlySteered)), Filter: &onlySteered[0]}
	if err = errors.Join(unix.SetsockoptSockFprog(s.fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &filter), s.bind(0)); err == nil {
		port, err = s.port()
	}
	if err != nil {
		return nil, 0, errors.Join(fmt.Errorf("take a UDP port for trains: %w", err), s.close())
	}
	return os.NewFile(uintptr(s.fd), "udp"), port, nil
}

// Steered is a driver.Inlet on a socket from BindSteered. The hook counts what it sends
// there, so an empty socket costs no system call.
type Steered struct {
	in    *receiver
	count maps.Steering
	// more is set until the socket is known to be empty.
	more bool
	// overdue is the count at overdueSince, when some of those were not in the socket.
	overdue      maps.Steered
	overdueSince mono.Time
	// heard is set if anything has come since the last loss.
	heard bool
	// watchUntil is 0 unless what was written off may yet come, and be taken for a later one.
	watchUntil mono.Time
	// restUntil is 0 unless the hook has been told not to steer.
	restUntil mono.Time
}

var _ driver.Inlet = (*Steered)(nil)

// NewSteered takes the socket.
func NewSteered(socket *os.File, count maps.Steering) *Steered {
	s := &Steered{in: newReceiver(socket), count: count}
	s.in.firstChecked = true
	count.Allow(true)
	return s
}

// Pending implements driver.Inlet.
func (s *Steered) Pending() bool {
	return s.more || s.watchUntil != 0 || s.count.Awaited(s.count.Steered()) > 0 || s.count.Abandoned()
}

// Receive implements driver.Inlet.
func (s *Steered) Receive(to driver.Receiver, now mono.Time) bool {
	if s.restUntil != 0 && now >= s.restUntil {
		s.restUntil = 0
		s.count.Allow(true)
	}
	if !s.Pending() {
		return false
	}
	if s.count.Abandoned() {
		s.discard(now)
		return false
	}
	if now >= s.watchUntil {
		s.watchUntil = 0
	}
	steered := s.count.Steered()
	n, more := s.in.read(to)
	s.count.Collect(n)
	s.more = more
	s.heard = s.heard || n > 0
	switch {
	case more:
	case s.count.Awaited(s.overdue) == 0 || s.overdueSince == 0:
		s.overdue, s.overdueSince = steered, now
	case now.Sub(s.overdueSince) >= passage:
		s.count.Collect(s.count.Awaited(s.overdue))
		s.lost(now)
	}
	return n > 0
}

// discard empties the socket of packets that later ones have overtaken.
func (s *Steered) discard(now mono.Time) {
	s.heard = s.in.socket.drain() || s.heard
	s.more = false
	s.count.Resume()
	s.lost(now)
}

// lost keeps whatever drops every train on its way here from cutting connections off.
func (s *Steered) lost(now mono.Time) {
	if !s.heard {
		s.restUntil = now.Add(blockedRest)
		s.count.Allow(false)
	}
	s.heard = false
	s.watchUntil = now.Add(2 * passage)
}

// Close implements driver.Inlet.
func (s *Steered) Close() error {
	s.count.Allow(false)
	return s.in.file.Close()
}
