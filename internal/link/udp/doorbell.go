package udp

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A doorbell is an epoll set that holds the socket only while it is armed. So packets
// that a program polls for wake nobody, and cost their sender nothing.
type doorbell struct {
	epoll int
	watch unix.PollFd
	event unix.EpollEvent
	armed bool
	// rung says that an arrival may have woken someone who then left it in the socket.
	rung atomic.Bool
}

func (d *doorbell) open(socket int) (err error) {
	d.watch = unix.PollFd{Fd: int32(socket), Events: unix.POLLIN}
	d.event.Events = unix.EPOLLIN
	if d.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return fmt.Errorf("create an epoll descriptor: %w", err)
	}
	return nil
}

// FD implements engine.Doorbell.
func (d *doorbell) FD() int { return d.epoll }

// Answer implements engine.Doorbell.
func (d *doorbell) Answer() { d.rung.Store(true) }

// Arm implements driver.PacketLink.
func (d *doorbell) Arm(on bool) (changed bool) {
	switch {
	case on == d.armed:
		if on && d.rung.Load() {
			d.rung.Store(false)
			d.ringAgain()
		}
	case on:
		d.rung.Store(false)
		d.armed = d.control(unix.EPOLL_CTL_ADD)
	default:
		d.armed = !d.control(unix.EPOLL_CTL_DEL)
	}
	return false
}

// ringAgain rings an armed doorbell if anything is left in the socket.
func (d *doorbell) ringAgain() {
	if d.armed && d.readable() {
		d.control(unix.EPOLL_CTL_DEL)
		d.armed = d.control(unix.EPOLL_CTL_ADD)
	}
}

func (d *doorbell) control(operation int) (ok bool) {
	_, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_CTL, uintptr(d.epoll), uintptr(operation), uintptr(d.watch.Fd), uintptr(unsafe.Pointer(&d.event)), 0, 0)
	return errno == 0
}

func (d *doorbell) readable() bool {
	var now unix.Timespec
	n, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&d.watch)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return errno != 0 || n > 0
}

// Pending implements driver.PacketLink. Adding a socket rings for what is there already.
func (d *doorbell) Pending() bool { return false }

func (d *doorbell) close() error { return unix.Close(d.epoll) }
