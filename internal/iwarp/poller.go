package iwarp

import (
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
)

// poller finds the streams that can be read or written, and is the engine's doorbell.
type poller struct {
	// ready is an epoll set of the sockets, and bell one that holds it while armed.
	ready, bell int
	armed       bool
	// rung is set by the background goroutine, without the lock.
	rung    atomic.Bool
	streams map[int32]*stream
	events  [64]unix.EpollEvent
}

func newPoller() (_ *poller, err error) {
	p := &poller{streams: map[int32]*stream{}}
	if p.ready, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, fmt.Errorf("create an epoll descriptor: %w", err)
	}
	if p.bell, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, errors.Join(fmt.Errorf("create an epoll descriptor: %w", err), unix.Close(p.ready))
	}
	if err := unix.EpollCtl(p.bell, unix.EPOLL_CTL_ADD, p.ready, &unix.EpollEvent{}); err != nil {
		return nil, errors.Join(fmt.Errorf("watch the sockets: %w", err), p.close())
	}
	return p, nil
}

// FD implements engine.Doorbell.
func (p *poller) FD() int { return p.bell }

// Answer implements engine.Doorbell. The bell rings once, and is then disarmed.
func (p *poller) Answer() {
	var event [1]unix.EpollEvent
	if readyEvents(p.bell, event[:]) > 0 {
		p.rung.Store(true)
	}
}

// arm rings at once for what is already there.
func (p *poller) arm(on bool) {
	if p.rung.Load() {
		p.rung.Store(false)
		p.armed = false
	}
	if on == p.armed {
		return
	}
	p.armed = on
	var event unix.EpollEvent
	if on {
		event.Events = unix.EPOLLIN | unix.EPOLLONESHOT
	}
	_ = unix.EpollCtl(p.bell, unix.EPOLL_CTL_MOD, p.ready, &event) // it is in the set
}

// readyEvents does not wait, so the scheduler need not hear of it.
func readyEvents(epoll int, events []unix.EpollEvent) int {
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll), uintptr(unsafe.Pointer(&events[0])), uintptr(len(events)), 0, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}

func (p *poller) add(s *stream) error {
	s.watched = unix.EPOLLIN
	if err := unix.EpollCtl(p.ready, unix.EPOLL_CTL_ADD, s.fd, &unix.EpollEvent{Events: s.watched, Fd: int32(s.fd)}); err != nil {
		return fmt.Errorf("watch the connection: %w", err)
	}
	p.streams[int32(s.fd)] = s
	return nil
}

func (p *poller) remove(s *stream) {
	// A forked child may share the socket, and closing would then leave it in the set.
	_ = unix.EpollCtl(p.ready, unix.EPOLL_CTL_DEL, s.fd, nil)
	delete(p.streams, int32(s.fd))
}

// watch follows any change to what a stream waits for.
func (p *poller) watch(s *stream) {
	events := uint32(unix.EPOLLIN)
	if s.paused {
		events = unix.EPOLLET // or a hang-up, which cannot be masked, would be reported for ever
	}
	if len(s.backlog) > 0 {
		events |= unix.EPOLLOUT
	}
	if events != s.watched {
		s.watched = events
		_ = unix.EpollCtl(p.ready, unix.EPOLL_CTL_MOD, s.fd, &unix.EpollEvent{Events: events, Fd: int32(s.fd)}) // it is in the set
	}
}

// poll serves each stream that is ready once, and reports whether anything had arrived.
func (p *poller) poll(now mono.Time) (arrived bool) {
	if len(p.streams) == 0 {
		return false
	}
	for _, event := range p.events[:readyEvents(p.ready, p.events[:])] {
		s := p.streams[event.Fd]
		if event.Events&unix.EPOLLOUT != 0 {
			s.writeBacklog(now)
		}
		if event.Events != unix.EPOLLOUT && !s.paused {
			arrived = s.read(now) || arrived
		}
	}
	return arrived
}

func (p *poller) close() error {
	p.drain()
	return errors.Join(unix.Close(p.bell), unix.Close(p.ready))
}
