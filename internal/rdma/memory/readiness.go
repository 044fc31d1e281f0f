package memory

import (
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/aio_abi.h and fs/aio.c. libaio reads the ring too, so its head is ABI.
const iocbCmdPoll = 5

type (
	aioRequest struct {
		_, _       uint64
		opcode, _  uint16
		fd         uint32
		events     uint64
		_, _, _, _ uint64
	}
	aioRing struct {
		id, size uint32
		// The kernel moves tail as a request completes, and we move head.
		head, tail atomic.Uint32
	}
)

// readiness tells, with no system call, whether a descriptor has become readable. It is
// a poll by AIO, which the waker itself completes into a ring that the process maps.
// io_uring would leave that to one of our threads.
type readiness struct {
	ring    *aioRing
	request aioRequest
	// armed is set from a request until its completion is taken.
	armed bool
}

func openReadiness(fd uintptr) (*readiness, error) {
	r := &readiness{request: aioRequest{opcode: iocbCmdPoll, fd: uint32(fd), events: unix.POLLIN}}
	if _, _, errno := unix.Syscall(unix.SYS_IO_SETUP, 1, uintptr(unsafe.Pointer(&r.ring)), 0); errno != 0 {
		return nil, errno
	}
	return r, r.rearm()
}

// ready stays true until rearm has succeeded.
func (r *readiness) ready() bool { return !r.armed || r.ring.head.Load() != r.ring.tail.Load() }

// rearm makes ready false until the descriptor is readable. It must not run beside ready.
func (r *readiness) rearm() error {
	if !r.ready() {
		return nil
	}
	r.ring.head.Store(r.ring.tail.Load())
	requests := &r.request
	_, _, errno := unix.Syscall(unix.SYS_IO_SUBMIT, uintptr(unsafe.Pointer(r.ring)), 1, uintptr(unsafe.Pointer(&requests)))
	r.armed = errno == 0
	if errno != 0 {
		return errno
	}
	return nil
}
