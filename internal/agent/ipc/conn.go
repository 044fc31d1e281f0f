// Package ipc carries typed calls and notices, with file descriptors, over a
// Unix stream socket. Calls run concurrently, sending never waits for the peer,
// and what a peer can make this end hold is bounded.
package ipc

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// maxCalls bounds the calls that one peer may have running.
	maxCalls = 1024
	// lingerTime is how long a closing connection tries to deliver what it has queued.
	lingerTime = time.Second
)

// Limits bounds each message that a Conn accepts.
type Limits struct {
	Bytes, Files int
	// Budget, if not nil, is shared with other connections.
	Budget *Budget
}

type handler func(ctx context.Context, m *message) (reply *message, err error)

// A route is where a message goes. Calls and notices never reach each other's
// handlers: a call may block, and so must not run on the reader.
type route struct {
	name   string
	notice bool
}

// A Conn is one end of a connection. It is safe for concurrent use.
type Conn struct {
	socket  *net.UnixConn
	limits  Limits
	out     *outbox
	running atomic.Int32 // the calls being served
	ctx     context.Context
	cancel  context.CancelFunc
	done    chan struct{}

	mu       sync.Mutex
	handlers map[route]handler
	waiting  map[uint64]chan *message // nil once the connection has ended
	lastID   uint64
}

// New takes over socket. Nothing crosses it until Run is called.
func New(socket *net.UnixConn, limits Limits) *Conn {
	if limits.Budget == nil {
		limits.Budget = new(Budget)
	}
	ctx, cancel := context.WithCancel(context.Background())
	return &Conn{
		ctx:      ctx,
		cancel:   cancel,
		socket:   socket,
		limits:   limits,
		out:      newOutbox(limits.Budget),
		done:     make(chan struct{}),
		handlers: map[route]handler{},
		waiting:  map[uint64]chan *message{},
	}
}

// Run serves the connection until either end closes it or the peer breaks the
// protocol. It then cancels the running handlers, waits for them, and closes the socket.
func (c *Conn) Run() {
	var writer, calls sync.WaitGroup
	writer.Go(func() { c.out.drain(c.socket) })
	in := newReader(c.socket, c.limits)
	for {
		m, err := in.next()
		if err != nil {
			break
		}
		c.dispatch(c.ctx, m, &calls)
	}
	in.close()
	c.cancel()
	c.failWaiting()
	calls.Wait()
	c.out.close()
	_ = c.socket.SetWriteDeadline(time.Now().Add(lingerTime))
	writer.Wait()
	// A forked child may share the socket, and then closing it would tell the peer nothing.
	_ = c.socket.CloseWrite()
	_ = c.socket.Close()
	close(c.done)
}

// Close makes Run finish. It does not wait, so a handler may call it, and that
// handler's reply is still sent.
func (c *Conn) Close() {
	c.cancel()                                    // now, since the reader may be busy with a notice
	_ = c.socket.SetReadDeadline(time.Unix(0, 1)) // fails only if already closed
}

// Context is cancelled as soon as the connection starts to end.
func (c *Conn) Context() context.Context { return c.ctx }

// Done is closed when Run has finished.
func (c *Conn) Done() <-chan struct{} { return c.done }

func (c *Conn) dispatch(ctx context.Context, m *message, calls *sync.WaitGroup) {
	if m.Name == "" {
		c.deliver(m)
		return
	}
	CloseFiles(m.files) // only replies carry any
	if m.ID == 0 {
		_, _ = c.serve(ctx, m) // a notice has nobody to complain to
		return
	}
	shared := &c.limits.Budget.calls
	if c.running.Load() >= maxCalls || c.running.Load() > 0 && shared.Load() >= sharedCalls {
		c.reply(m.ID, nil, NoMemory("more than %d requests are in progress; wait for some to finish", maxCalls))
		return
	}
	c.running.Add(1)
	shared.Add(1)
	calls.Go(func() {
		reply, err := c.serve(ctx, m)
		c.running.Add(-1)
		shared.Add(-1)
		c.reply(m.ID, reply, err)
	})
}

func (c *Conn) serve(ctx context.Context, m *message) (*message, error) {
	c.mu.Lock()
	handle := c.handlers[route{name: m.Name, notice: m.ID == 0}]
	c.mu.Unlock()
	if handle == nil {
		return nil, fmt.Errorf("unknown request %q", m.Name)
	}
	return handle(ctx, m)
}

func (c *Conn) reply(id uint64, reply *message, err error) {
	if err != nil {
		reply = errorReply(err)
	}
	reply.ID = id
	_ = c.send(reply, "") // a failure ends the connection
}

func (c *Conn) send(m *message, key string) error {
	frame, err := m.encode()
	if err != nil {
		CloseFiles(m.files)
	} else {
		err = c.out.put(&pendingWrite{key: key, frame: frame, files: m.files})
	}
	if err != nil {
		c.Close()
	}
	return err
}

func (c *Conn) register(r route, h handler) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.handlers[r] = h
}

func (c *Conn) call(ctx context.Context, m *message) (*message, error) {
	answer := make(chan *message, 1)
	c.mu.Lock()
	if c.waiting == nil {
		c.mu.Unlock()
		return nil, ErrClosed
	}
	c.lastID++
	m.ID = c.lastID
	c.waiting[m.ID] = answer
	c.mu.Unlock()
	_ = c.send(m, "") // a failure ends the connection, which closes answer

	stop := context.AfterFunc(ctx, func() { c.abandon(m.ID) })
	defer stop()
	reply, ok := <-answer
	switch {
	case !ok && ctx.Err() != nil:
		return nil, ctx.Err()
	case !ok:
		return nil, ErrClosed
	case reply.Error != "":
		CloseFiles(reply.files)
		return nil, reply.err()
	}
	return reply, nil
}

// claim removes and returns the channel on which a call waits, if it still does.
func (c *Conn) claim(id uint64) chan *message {
	c.mu.Lock()
	defer c.mu.Unlock()
	answer := c.waiting[id]
	delete(c.waiting, id)
	return answer
}

func (c *Conn) deliver(reply *message) {
	if answer := c.claim(reply.ID); answer != nil {
		answer <- reply
	} else {
		CloseFiles(reply.files)
	}
}

func (c *Conn) abandon(id uint64) {
	if answer := c.claim(id); answer != nil {
		close(answer)
	}
}

func (c *Conn) failWaiting() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, answer := range c.waiting {
		close(answer)
	}
	c.waiting = nil
}

// Pair returns two connected sockets.
func Pair() (a, b *net.UnixConn, err error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	files := []*os.File{os.NewFile(uintptr(fds[0]), "pair"), os.NewFile(uintptr(fds[1]), "pair")}
	defer CloseFiles(files) // FileConn makes copies
	first, err := net.FileConn(files[0])
	if err != nil {
		return nil, nil, err
	}
	second, err := net.FileConn(files[1])
	if err != nil {
		return nil, nil, errors.Join(err, first.Close())
	}
	return first.(*net.UnixConn), second.(*net.UnixConn), nil
}
