package ipc

import (
	"errors"
	"net"
	"os"
	"sync"
)

// maxBacklog bounds the bytes that wait for a peer that is not reading.
const maxBacklog = 4 << 20

const maxWrite = 16 << 10

var errBacklog = errors.New("the other end has stopped reading")

type pendingWrite struct {
	key   string
	frame []byte
	files []*os.File
}

// An outbox lets any goroutine send without waiting for the peer.
type outbox struct {
	mu      sync.Mutex
	changed sync.Cond
	queue   []*pendingWrite
	keyed   map[string]*pendingWrite
	bytes   int
	closed  bool
	// budget also counts the write in progress.
	budget *Budget
}

func newOutbox(budget *Budget) *outbox {
	o := &outbox{budget: budget, keyed: map[string]*pendingWrite{}}
	o.changed.L = &o.mu
	return o
}

// put queues p and takes its files. If a write with the same non-empty key is
// still waiting, p's frame replaces that one's.
func (o *outbox) put(p *pendingWrite) error {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.closed {
		CloseFiles(p.files)
		return ErrClosed
	}
	if o.bytes > maxBacklog || o.bytes+len(p.frame) > assuredBacklog && o.budget.backlog.Load() > sharedBacklog {
		CloseFiles(p.files)
		return errBacklog
	}
	o.bytes += len(p.frame)
	o.budget.backlog.Add(int64(len(p.frame)))
	if old := o.keyed[p.key]; old != nil {
		o.bytes -= len(old.frame)
		o.budget.backlog.Add(-int64(len(old.frame)))
		old.frame = p.frame
		return nil
	}
	if p.key != "" {
		o.keyed[p.key] = p
	}
	o.queue = append(o.queue, p)
	o.changed.Signal()
	return nil
}

// take waits for the next write, and packs into it those behind that fit one system call.
// It returns nil once the outbox is closed and empty.
func (o *outbox) take() *pendingWrite {
	o.mu.Lock()
	defer o.mu.Unlock()
	for len(o.queue) == 0 {
		if o.closed {
			return nil
		}
		o.changed.Wait()
	}
	p := o.pop()
	for len(o.queue) > 0 && len(o.queue[0].files) == 0 && len(p.frame)+len(o.queue[0].frame) <= maxWrite {
		p.frame = append(p.frame, o.pop().frame...)
	}
	return p
}

func (o *outbox) pop() *pendingWrite {
	p := o.queue[0]
	o.queue[0], o.queue = nil, o.queue[1:]
	o.bytes -= len(p.frame)
	delete(o.keyed, p.key)
	return p
}

func (o *outbox) close() {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.closed = true
	o.changed.Signal()
}

// drain sends until the outbox is closed and empty.
func (o *outbox) drain(socket *net.UnixConn) {
	var err error
	for p := o.take(); p != nil; p = o.take() {
		if err == nil {
			if err = writeFrame(socket, p.frame, p.files); err != nil {
				_ = socket.CloseRead() // the reader finishes what has arrived, then ends the Conn
			}
		}
		o.budget.backlog.Add(-int64(len(p.frame)))
		CloseFiles(p.files)
	}
}
