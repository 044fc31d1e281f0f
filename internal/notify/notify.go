// Package notify is a queue of events behind a descriptor that poll, epoll and
// select report as readable while the queue holds any.
package notify

import (
	"container/list"
	"context"
	"encoding/binary"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// Queue is safe for concurrent use. An event that is already waiting is not
// added again, so a queue that nobody reads stays bounded.
type Queue[Event comparable] struct {
	fd     int
	wake   chan struct{}
	closed chan struct{}

	mu      sync.Mutex
	order   list.List
	waiting map[Event]*list.Element
}

// New returns an empty queue.
func New[Event comparable]() (*Queue[Event], error) {
	fd, err := unix.Eventfd(0, unix.EFD_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("create an event descriptor: %w", err)
	}
	return &Queue[Event]{fd: fd, wake: make(chan struct{}, 1), closed: make(chan struct{}), waiting: map[Event]*list.Element{}}, nil
}

// FD returns the descriptor, an eventfd. A caller may make it non-blocking, and
// may wait by reading from it, if it calls Next after each read.
func (q *Queue[Event]) FD() int { return q.fd }

// Ready reports whether an event waits.
func (q *Queue[Event]) Ready() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.order.Len() > 0
}

// Next removes the oldest event, if there is one.
func (q *Queue[Event]) Next() (event Event, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if oldest := q.order.Front(); oldest != nil {
		event, ok = q.order.Remove(oldest).(Event)
		delete(q.waiting, event)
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
		select {
		case <-q.wake:
		case <-q.closed:
			return event, os.ErrClosed
		case <-ctx.Done():
			return event, ctx.Err()
		}
	}
}

// Add appends an event.
func (q *Queue[Event]) Add(event Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if waiting := q.waiting[event]; waiting != nil {
		q.order.MoveToBack(waiting)
		return
	}
	q.waiting[event] = q.order.PushBack(event)
	q.signal()
}

// Remove withdraws events that are waiting.
func (q *Queue[Event]) Remove(events ...Event) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, event := range events {
		if waiting := q.waiting[event]; waiting != nil {
			q.order.Remove(waiting)
			delete(q.waiting, event)
			q.signal()
		}
	}
}

// signal makes the descriptor readable or not. Its count is only a level, so
// the errors of a full or an empty counter do not matter.
func (q *Queue[Event]) signal() {
	var count [8]byte
	switch {
	case q.isClosed():
	case q.order.Len() == 0:
		_, _ = unix.Preadv2(q.fd, [][]byte{count[:]}, -1, unix.RWF_NOWAIT)
	default:
		binary.NativeEndian.PutUint64(count[:], 1)
		_, _ = unix.Write(q.fd, count[:])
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
