package rsocket

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// Epoll is an epoll instance that also takes sockets. Other descriptors are left to
// the kernel's instance, whose descriptor it has. It is guarded by its Stack's mu.
type Epoll struct {
	stack     *Stack
	fd        int
	interests map[*Socket]*interest
	// listed are those that may be ready, oldest first.
	listed   []*interest
	watchers watchers
	// queue is that of the last socket to be ready, and so the one to spin on.
	queue *queue
	// kernelFirst alternates, so that neither kind of descriptor starves the other.
	kernelFirst bool
}

// An interest is a socket in an Epoll.
type interest struct {
	epoll  *Epoll
	socket *Socket
	event  unix.EpollEvent
	// spent is set once EPOLLONESHOT has had its event.
	listed, spent bool
}

// NewEpoll is epoll_create1(2).
func (st *Stack) NewEpoll(flags int) (*Epoll, error) {
	st.mu.Lock()
	defer st.mu.Unlock()
	fd, err := st.newDescriptor(flags)
	if err != nil {
		return nil, err
	}
	e := &Epoll{stack: st, fd: fd, interests: map[*Socket]*interest{}}
	st.epolls[fd] = e
	return e, nil
}

// Epoll returns the one that has a descriptor, or nil.
func (st *Stack) Epoll(fd int) *Epoll {
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.epolls[fd]
}

// FD returns the descriptor, which Stack.Poll and Stack.Watch take.
func (e *Epoll) FD() int { return e.fd }

// Control is epoll_ctl(2).
func (e *Epoll) Control(op, fd int, event unix.EpollEvent) error {
	e.stack.mu.Lock()
	defer e.stack.mu.Unlock()
	s := e.stack.sockets[fd]
	if s == nil {
		return unix.EpollCtl(e.fd, op, fd, &event)
	}
	i := e.interests[s]
	switch {
	case op == unix.EPOLL_CTL_ADD && i != nil:
		return unix.EEXIST
	case op == unix.EPOLL_CTL_ADD:
		i = &interest{epoll: e, socket: s}
		e.interests[s] = i
		s.interests = append(s.interests, i)
	case op != unix.EPOLL_CTL_MOD && op != unix.EPOLL_CTL_DEL:
		return unix.EINVAL
	case i == nil:
		return unix.ENOENT
	case op == unix.EPOLL_CTL_DEL:
		i.remove()
		return nil
	}
	i.event = event
	i.spent = false
	i.note(s.events())
	return nil
}

func (i *interest) among(ready Events) Events {
	if i.spent {
		return 0
	}
	return ready.among(Events(i.event.Events))
}

// note follows each change to the socket, which is an edge if it leaves it ready.
func (i *interest) note(ready Events) {
	e := i.epoll
	if i.socket.state == connected {
		e.queue = i.socket.conn.queue
	}
	if i.among(ready) == 0 {
		return
	}
	if !i.listed {
		i.listed = true
		e.listed = append(e.listed, i)
	}
	e.watchers.wake(&e.stack.sleepers, Readable)
}

func (i *interest) remove() {
	same := func(other *interest) bool { return other == i }
	delete(i.epoll.interests, i.socket)
	i.epoll.listed = slices.DeleteFunc(i.epoll.listed, same)
	i.socket.interests = slices.DeleteFunc(i.socket.interests, same)
}

func (s *Socket) leaveEpolls() {
	for len(s.interests) > 0 {
		s.interests[0].remove()
	}
}

func (e *Epoll) events() Events {
	if slices.ContainsFunc(e.listed, func(i *interest) bool { return i.among(i.socket.events()) != 0 }) {
		return Readable
	}
	return 0
}

// Collect is epoll_wait(2) with no timeout.
func (e *Epoll) Collect(out []unix.EpollEvent) (n int, err error) {
	e.stack.mu.Lock()
	defer e.stack.mu.Unlock()
	e.stack.progress()
	e.kernelFirst = !e.kernelFirst
	if !e.kernelFirst {
		n = e.collectSockets(out)
	}
	if n < len(out) {
		others, err := unix.EpollWait(e.fd, out[n:], 0)
		if err != nil && !errors.Is(err, unix.EINTR) {
			return 0, err
		}
		n += max(others, 0)
	}
	if e.kernelFirst {
		n += e.collectSockets(out[n:])
	}
	return n, nil
}

// collectSockets puts those that are level-triggered at the back, to be looked at again.
func (e *Epoll) collectSockets(out []unix.EpollEvent) (n int) {
	seen := 0
	for waiting := len(e.listed); seen < waiting && n < len(out); seen++ {
		i := e.listed[seen]
		i.listed = false
		ready := i.among(i.socket.events())
		if ready == 0 {
			continue
		}
		out[n] = i.event
		out[n].Events = uint32(ready)
		n++
		i.spent = i.event.Events&unix.EPOLLONESHOT != 0
		if i.event.Events&(unix.EPOLLET|unix.EPOLLONESHOT) == 0 {
			i.listed = true
			e.listed = append(e.listed, i)
		}
	}
	e.listed = slices.Delete(e.listed, 0, seen)
	return n
}

// Close leaves the sockets open.
func (e *Epoll) Close() error {
	e.stack.mu.Lock()
	defer e.stack.mu.Unlock()
	if e.stack.epolls[e.fd] != e {
		return unix.EBADF
	}
	for _, i := range e.interests {
		i.remove()
	}
	delete(e.stack.epolls, e.fd)
	e.watchers.wake(&e.stack.sleepers, Invalid)
	return unix.Close(e.fd)
}
