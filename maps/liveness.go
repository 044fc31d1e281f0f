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
		err = fmt.Errorf("register a robust futex; a seccomp filter must allow set_robust_list: %w", err)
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

func setRobustList(list *robustList) error {
	_, _, errno := unix.RawSyscall(unix.SYS_SET_ROBUST_LIST, uintptr(unsafe.Pointer(list)), unsafe.Offsetof(list.next), 0)
	if errno != 0 {
		return errno
	}
	return nil
}

func (l *Liveness) hold(held chan<- error) {
	// A thread has one list, so this displaces glibc's. The thread therefore stays
	// locked, and ends with the goroutine.
	runtime.LockOSThread()
	futex := (*atomic.Uint32)(unsafe.Pointer(&l.page[unsafe.Offsetof(bpf.XDPContext{}.Liveness)]))

	list := new(robustList)
	var pinner runtime.Pinner
	pinner.Pin(list)
	defer pinner.Unpin()
	list.first = uintptr(unsafe.Pointer(&list.next))
	list.next = uintptr(unsafe.Pointer(list))
	list.futexOffset = uintptr(unsafe.Pointer(futex)) - list.first
	if err := setRobustList(list); err != nil {
		held <- err
		return
	}
	// The kernel compares it with the thread's ID in the thread's own PID namespace.
	futex.Store(uint32(unix.Gettid()))
	held <- nil

	<-l.closing
	futex.Store(uint32(bpf.XDPLivenessOWNER_DIED))
	// The thread ends later, when the page's address may belong to something else.
	l.released <- setRobustList(nil)
}

// Close marks the context as dead. It may be called once.
func (l *Liveness) Close() error {
	close(l.closing)
	return errors.Join(<-l.released, unix.Munmap(l.page))
}
