package agent

import (
	"errors"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	noQueue = -1
	// releaseTime is how long the kernel may take to free a queue after its socket closes.
	releaseTime = 250 * time.Millisecond
	busyPause   = 2 * time.Millisecond
)

// A queuePool knows which of the interface's queues carry a context's AF_XDP
// socket. It is safe for concurrent use, and holds no lock while it binds or waits.
type queuePool struct {
	mu       sync.Mutex
	taken    map[int]bool
	released map[int]time.Time
}

func newQueuePool() *queuePool {
	return &queuePool{taken: map[int]bool{}, released: map[int]time.Time{}}
}

// bind makes a socket on the first of the queues that is free. If none is, it
// returns noQueue and no error.
func (p *queuePool) bind(queues []int, bind func(queue int) (*os.File, error)) (*os.File, int, error) {
	draining := noQueue // kept taken, so that only one caller waits for it
	var drained time.Time
	defer func() { p.putBack(draining) }()
	for _, queue := range queues {
		released, ok := p.take(queue)
		if !ok {
			continue
		}
		socket, err := bind(queue)
		if err == nil {
			return socket, queue, nil
		}
		busy := errors.Is(err, unix.EBUSY)
		if busy && draining == noQueue && time.Since(released) < releaseTime {
			draining, drained = queue, released.Add(releaseTime)
			continue
		}
		p.putBack(queue)
		if !busy {
			return nil, noQueue, err
		}
	}
	for time.Now().Before(drained) {
		time.Sleep(busyPause)
		socket, err := bind(draining)
		if err == nil {
			queue := draining
			draining = noQueue
			return socket, queue, nil
		}
		if !errors.Is(err, unix.EBUSY) {
			return nil, noQueue, err
		}
	}
	return nil, noQueue, nil
}

func (p *queuePool) take(queue int) (released time.Time, ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.taken[queue] {
		return released, false
	}
	p.taken[queue] = true
	return p.released[queue], true
}

func (p *queuePool) putBack(queue int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.taken, queue)
}

// release records that the socket on a queue has been closed.
func (p *queuePool) release(queue int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	delete(p.taken, queue)
	p.released[queue] = time.Now()
}
