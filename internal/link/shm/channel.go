package shm

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/maps"
)

type rings [2]ring

const memorySize = int(unsafe.Sizeof(rings{}))

// An End is one context's part of a channel to another.
type End struct {
	// Memory has the rings. Bell is a socket, by which each end wakes the other and hears of its exit.
	Memory, Bell *os.File
	// Second says which of the rings this end writes.
	Second bool
}

// NewEnds makes a channel, whose size neither end can change.
func NewEnds() (first, second End, err error) {
	memory, err := unix.MemfdCreate("xroce channel", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return first, second, os.NewSyscallError("memfd_create", err)
	}
	first.Memory = os.NewFile(uintptr(memory), "channel")
	defer func() {
		if err != nil {
			err = fmt.Errorf("make a channel: %w", err)
			first.Close()
			second.Close()
		}
	}()
	if err := unix.Ftruncate(memory, int64(memorySize)); err != nil {
		return first, second, err
	}
	if _, err := unix.FcntlInt(uintptr(memory), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL); err != nil {
		return first, second, err
	}
	if memory, err = unix.FcntlInt(uintptr(memory), unix.F_DUPFD_CLOEXEC, 0); err != nil {
		return first, second, err
	}
	second = End{Memory: os.NewFile(uintptr(memory), "channel"), Second: true}
	bells, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return first, second, err
	}
	first.Bell = os.NewFile(uintptr(bells[0]), "bell")
	second.Bell = os.NewFile(uintptr(bells[1]), "bell")
	return first, second, nil
}

// Close closes whichever of the files it has.
func (e End) Close() {
	_ = e.Memory.Close()
	_ = e.Bell.Close()
}

// A channel joins this context to one other.
type channel struct {
	peer   maps.Slot
	in     reader
	out    writer
	memory []byte
	bell   *os.File
	bellFD int
	// ended is set, by any goroutine, once the peer has gone.
	ended atomic.Bool
	// unflushed is set while it is on the link's list of those.
	unflushed bool
	// suspect is set from an ACK timeout until the peer has read everything.
	suspect bool
}

// openChannel takes the end.
func openChannel(peer maps.Slot, end End) (*channel, error) {
	memory, err := unix.Mmap(int(end.Memory.Fd()), 0, memorySize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		end.Close()
		return nil, fmt.Errorf("map a channel: %w", err)
	}
	_ = end.Memory.Close()
	both := (*rings)(unsafe.Pointer(&memory[0]))
	out, in := &both[0], &both[1]
	if end.Second {
		out, in = in, out
	}
	return &channel{
		peer: peer, in: newReader(in, peer), out: newWriter(out),
		memory: memory, bell: end.Bell, bellFD: int(end.Bell.Fd()),
	}, nil
}

// flush cannot lose a wake-up: a socket that is full has rung already.
func (c *channel) flush() {
	if c.out.flush() {
		var word [1]byte
		_, _, _ = unix.RawSyscall6(unix.SYS_SENDTO, uintptr(c.bellFD), uintptr(unsafe.Pointer(&word)), 1, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	}
}

// answer empties the bell, and reports whether the peer is still there.
func (c *channel) answer() bool {
	var words [512]byte
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, uintptr(c.bellFD), uintptr(unsafe.Pointer(&words)), uintptr(len(words)), unix.MSG_DONTWAIT, 0, 0)
	return errno == unix.EAGAIN || errno == 0 && n > 0
}

func (c *channel) close() error {
	_ = unix.Shutdown(c.bellFD, unix.SHUT_RDWR) // a forked child may share the socket
	return errors.Join(c.bell.Close(), unix.Munmap(c.memory))
}
