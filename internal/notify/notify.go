// Package notify is a queue of events behind a descriptor that poll, epoll and
// select report as readable while the queue holds any, and the completion channel that is built on one.
package notify

import (
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Queue is safe for concurrent use. An event that is already waiting is not
// added again, so a queue that nobody reads stays bounded.
type Queue[Event comparable] struct {
	fd     int
	wake   chan struct{}
	closed chan struct{}

	mu      sync.Mutex
	entries map[Event]*entry[Event]
	// order is the head of a ring of the entries that wait, oldest first.
	order entry[Event]
	// count is what fd is read into and written from.
	count [8]byte
	// Until fd is shared with a caller, who may read it, raised says whether it is readable.
	shared, raised bool
}

type entry[Event comparable] struct {
	event      Event
	prev, next *entry[Event] // nil unless it waits
	reserved   bool
}

// New returns an empty queue.
func New[Event comparable]() (*Queue[Event], error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create an event descriptor: %w", err)
	}
	q := &Queue[Event]{fd: fd, wake: make(chan struct{}, 1), closed: make(chan struct{}), entries: map[Event]*entry[Event]{}}
	q.order.prev, q.order.next = &q.order, &q.order
	return q, nil
}

// FD returns the descriptor, an eventfd. A caller may make it non-blocking, and
// may wait by reading from it, if it calls Next after each read.
func (q *Queue[Event]) FD() int {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.shared = true
	return q.fd
}

// Ready reports whether an event waits.
func (q *Queue[Event]) Ready() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.ready()
}

func (q *Queue[Event]) ready() bool { return q.order.next != &q.order }

// Next removes the oldest event, if there is one.
func (q *Queue[Event]) Next() (event Event, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if ok = q.ready(); ok {
		event = q.order.next.event
		q.take(q.order.next)
	}
	q.signal()
	return event, ok
}

// Wait is Next that blocks. It returns os.ErrClosed once the queue is closed.
func (q *Queue[Event]) Wait(ctx context.Context) (Event, error) {
	for {
		event, ok := q.Next()
		if ok {
			return event, nil
		}
		if err := q.await(ctx); err != nil {
			return event, err
		}
	}
}

// await follows a Next that found nothing, and returns once another might not.
func (q *Queue[Event]) await(ctx context.Context) error {
	select {
	case <-q.wake:
		return nil
	case <-q.closed:
		return os.ErrClosed
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Add appends an event, and reports whether it is new. It does not allocate if the event is reserved.
func (q *Queue[Event]) Add(event Event) (isNew bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	e := q.entryOf(event)
	waiting := e.unlink()
	e.prev, e.next = q.order.prev, &q.order
	e.prev.next, q.order.prev = e, e
	if !waiting {
		q.signal()
	}
	return !waiting
}

// Reserve makes room for an event that will be added again and again, until Remove.
func (q *Queue[Event]) Reserve(event Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.entryOf(event).reserved = true
}

// Remove withdraws events that are waiting or reserved.
func (q *Queue[Event]) Remove(events ...Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, event := range events {
		if e := q.entries[event]; e != nil {
			e.reserved = false
			q.take(e)
			q.signal()
		}
	}
}

func (q *Queue[Event]) entryOf(event Event) *entry[Event] {
	e := q.entries[event]
	if e == nil {
		e = &entry[Event]{event: event}
		q.entries[event] = e
	}
	return e
}

func (q *Queue[Event]) take(e *entry[Event]) {
	e.unlink()
	if !e.reserved {
		delete(q.entries, e.event)
	}
}

func (e *entry[Event]) unlink() (wasWaiting bool) {
	if e.next == nil {
		return false
	}
	e.prev.next, e.next.prev = e.next, e.prev
	e.prev, e.next = nil, nil
	return true
}

// signal makes the descriptor readable or not. Its count is only a level, so
// the errors of a full or an empty counter do not matter.
func (q *Queue[Event]) signal() {
	ready, count := q.ready(), unsafe.Pointer(&q.count)
	switch {
	case q.isClosed(), !q.shared && ready == q.raised:
	case ready:
		binary.NativeEndian.PutUint64(q.count[:], 1)
		_, _, _ = unix.RawSyscall(unix.SYS_WRITE, uintptr(q.fd), uintptr(count), uintptr(len(q.count)))
	case !q.shared:
		_, _, _ = unix.RawSyscall(unix.SYS_READ, uintptr(q.fd), uintptr(count), uintptr(len(q.count)))
	default:
		// The caller may have left it blocking. unix.Preadv2 would allocate.
		const here = ^uintptr(0)
		vector := unix.Iovec{Base: &q.count[0], Len: uint64(len(q.count))}
		_, _, _ = unix.RawSyscall6(unix.SYS_PREADV2, uintptr(q.fd), uintptr(unsafe.Pointer(&vector)), 1, here, here, unix.RWF_NOWAIT)
	}
	if q.raised = ready; ready {
		select {
		case q.wake <- struct{}{}:
		default:
		}
	}
}

func (q *Queue[Event]) isClosed() bool {
	select {
	case <-q.closed:
		return true
	default:
		return false
	}
}

// Close closes the descriptor and ends all waits.
func (q *Queue[Event]) Close() error {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.isClosed() {
		return nil
	}
	close(q.closed)
	return unix.Close(q.fd)
}
