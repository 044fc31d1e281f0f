package rsocket

import (
	"errors"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// Events is a set of the events of poll(2).
type Events uint16

// The events. Readable and Writable include POLLRDNORM and POLLWRNORM.
const (
	Readable   Events = unix.POLLIN | unix.EPOLLRDNORM
	Writable   Events = unix.POLLOUT | unix.EPOLLWRNORM
	Failed     Events = unix.POLLERR
	HangUp     Events = unix.POLLHUP
	ReadHangUp Events = unix.POLLRDHUP
	Invalid    Events = unix.POLLNVAL
	// WritableAt is Writable for WriteAt, and Delivered follows Finish. They take bits that poll(2) has no use for.
	WritableAt Events = 0x800
	Delivered  Events = 0x4000

	// unasked are reported whether or not they were asked for.
	unasked = Failed | HangUp | Invalid
)

// among returns the events that a caller who asks for some is told of.
func (e Events) among(asked Events) Events {
	if asked == Delivered { // a socket that has hung up may still have data on its way
		return e & (Delivered | Invalid)
	}
	return e & (asked | unasked)
}

// Poll is poll(2) with no timeout, for sockets, Epolls and any other descriptors.
func (st *Stack) Poll(fds []unix.PollFd) (ready int, err error) {
	st.mu.Lock()
	defer st.mu.Unlock()
	if err := st.pollKernel(fds); err != nil {
		return 0, err
	}
	st.progress()
	for i := range fds {
		fd := &fds[i]
		fd.Revents |= int16(st.events(fd))
		if fd.Revents != 0 {
			ready++
		}
	}
	return ready, nil
}

// pollKernel lets go of mu meanwhile. It makes no system call if all are sockets.
func (st *Stack) pollKernel(fds []unix.PollFd) error {
	needed := false
	for i := range fds {
		fds[i].Revents = 0
		needed = needed || fds[i].Fd >= 0 && st.sockets[int(fds[i].Fd)] == nil
	}
	if !needed {
		return nil
	}
	st.mu.Unlock()
	defer st.mu.Lock()
	if _, err := unix.Poll(fds, 0); !errors.Is(err, unix.EINTR) { // which means that none is ready
		return err
	}
	return nil
}

// events returns those of a descriptor that the kernel does not know of.
func (st *Stack) events(fd *unix.PollFd) Events {
	if s := st.sockets[int(fd.Fd)]; s != nil {
		return s.events().among(Events(fd.Events))
	}
	if e := st.epolls[int(fd.Fd)]; e != nil {
		return e.events().among(Events(fd.Events))
	}
	return 0
}

// maxSpin bounds a wait that the completions of other sockets keep going.
const maxSpin = 200 * time.Microsecond

// Watch polls for a moment, and reports whether a socket or an Epoll is ready. If none
// is, the caller should sleep until the waiter, the channel or one of the descriptors
// is readable, and then call Awake.
func (st *Stack) Watch(fds []unix.PollFd, w Waiter) (ready bool, channel int) {
	st.mu.Lock()
	defer st.mu.Unlock()
	q := st.firstQueue(fds)
	for start := time.Now(); !st.anyReady(fds); {
		if q == nil {
			st.sleep(fds, w)
			return false, st.sleepers.direct.FD()
		}
		if !q.spin() || time.Since(start) > maxSpin {
			q = nil
		}
	}
	return true, -1
}

func (st *Stack) anyReady(fds []unix.PollFd) bool {
	for i := range fds {
		if st.events(&fds[i]) != 0 {
			return true
		}
	}
	return false
}

// firstQueue returns a queue that the descriptors depend on, if any. It also sends
// what their sockets hold, since the caller writes no more for now.
func (st *Stack) firstQueue(fds []unix.PollFd) (first *queue) {
	for _, fd := range slices.Backward(fds) {
		if s := st.sockets[int(fd.Fd)]; s != nil && s.state == connected {
			s.conn.burst.End()
			first = s.conn.queue
		} else if e := st.epolls[int(fd.Fd)]; e != nil && e.queue != nil {
			first = e.queue
		}
	}
	return first
}

func (st *Stack) sleep(fds []unix.PollFd, w Waiter) {
	for _, fd := range fds {
		if s := st.sockets[int(fd.Fd)]; s != nil {
			s.watchers.add(watcher{w, Events(fd.Events)})
		} else if e := st.epolls[int(fd.Fd)]; e != nil {
			e.watchers.add(watcher{w, Events(fd.Events)})
		}
	}
	st.sleepers.asleep[w] = struct{}{}
	st.progress()
}
