package maps

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/bpf"
)

// Liveness ties a context to the life of this process, with no agent's help. A
// thread of its own holds a robust futex in the context, which the kernel marks when
// the process exits, is killed or calls exec. The responder then drops the context's
// packets. A stopped process still holds the futex, and a forked child never does.
type Liveness struct {
	// page is a mapping apart from State's, so that either may be closed first.
	page     []byte
	closing  chan struct{}
	released chan error
}

// HoldLiveness takes the futex of a context, until Close.
func HoldLiveness(files Files) (*Liveness, error) {
	page, err := unix.Mmap(int(files.Context.Fd()), 0, os.Getpagesize(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map the context: %w", err)
	}
	l := &Liveness{page: page, closing: make(chan struct{}), released: make(chan error)}
	held := make(chan error)
	go l.hold(held)
	if err := <-held; err != nil {
		err = fmt.Errorf("register a robust futex; a seccomp filter must allow get_robust_list and set_robust_list: %w", err)
		return nil, errors.Join(err, unix.Munmap(page))
	}
	return l, nil
}

// robustList is the kernel's struct robust_list_head, and then its only entry.
type robustList struct {
	first       uintptr
	futexOffset uintptr
	pending     uintptr
	next        uintptr
}

// swapRobustList gives the thread the list at an address, and returns that of its last.
func swapRobustList(list uintptr) (previous uintptr, err error) {
	var size uintptr
	_, _, errno := unix.RawSyscall(unix.SYS_GET_ROBUST_LIST, 0, uintptr(unsafe.Pointer(&previous)), uintptr(unsafe.Pointer(&size)))
	if errno == 0 {
		_, _, errno = unix.RawSyscall(unix.SYS_SET_ROBUST_LIST, list, size, 0)
	}
	if errno != 0 {
		return 0, errno
	}
	return previous, nil
}

func (l *Liveness) hold(held chan<- error) {
	// A thread has one list, so this displaces glibc's until Close. The thread must not
	// end then: any child that it once forked would get its parent-death signal.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	futex := (*atomic.Uint32)(unsafe.Pointer(&l.page[unsafe.Offsetof(bpf.XDPContext{}.Liveness)]))

	list := new(robustList)
	var pinner runtime.Pinner
	pinner.Pin(list)
	defer pinner.Unpin()
	list.first = uintptr(unsafe.Pointer(&list.next))
	list.next = uintptr(unsafe.Pointer(list))
	list.futexOffset = uintptr(unsafe.Pointer(futex)) - list.first
	displaced, err := swapRobustList(uintptr(unsafe.Pointer(list)))
	if err != nil {
		held <- err
		return
	}
	// The kernel compares it with the thread's ID in the thread's own PID namespace.
	futex.Store(uint32(unix.Gettid()))
	held <- nil

	<-l.closing
	futex.Store(uint32(bpf.XDPLivenessOWNER_DIED))
	_, err = swapRobustList(displaced)
	l.released <- err
}

// Close marks the context as dead. It may be called once.
func (l *Liveness) Close() error {
	close(l.closing)
	return errors.Join(<-l.released, unix.Munmap(l.page))
}
