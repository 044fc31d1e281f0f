package iwarp

import (
	"errors"
	"fmt"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
)

const (
	// directAfter is how many arrivals in a row make a stream the direct one. They pay
	// for the two system calls that take it out of the epoll set and put it back.
	directAfter = 32
	// askEvery is how often epoll is asked about the others meanwhile.
	askEvery = 2 * time.Microsecond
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

	// While one stream has all the arrivals and nobody sleeps, it is direct: out of the set,
	// and read at every pass. That saves each message a call to epoll at this end, and
	// epoll's wake-up in the kernel.
	direct *stream
	// busiest has had the last streak arrivals.
	busiest *stream
	streak  int
	// askAt is when epoll is next asked about the others.
	askAt mono.Time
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
	if on {
		p.endStreak()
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

func (p *poller) control(op int, s *stream) error {
	return unix.EpollCtl(p.ready, op, s.fd, &unix.EpollEvent{Events: s.watched, Fd: int32(s.fd)})
}

func (p *poller) add(s *stream) error {
	s.watched = unix.EPOLLIN
	if err := p.control(unix.EPOLL_CTL_ADD, s); err != nil {
		return fmt.Errorf("watch the connection: %w", err)
	}
	p.streams[int32(s.fd)] = s
	return nil
}

func (p *poller) remove(s *stream) {
	// A forked child may share the socket, and closing would then leave it in the set.
	_ = p.control(unix.EPOLL_CTL_DEL, s)
	delete(p.streams, int32(s.fd))
	if s == p.busiest {
		p.direct, p.busiest = nil, nil
	}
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
	if events == s.watched {
		return
	}
	if s.watched = events; s == p.direct {
		p.endStreak()
	} else {
		_ = p.control(unix.EPOLL_CTL_MOD, s) // fails only for a stream that is closing
	}
}

// countArrival may make a stream the direct one.
func (p *poller) countArrival(s *stream) {
	if s != p.busiest {
		p.endStreak()
		p.busiest = s
	}
	if p.streak++; p.streak >= directAfter && s.watched == unix.EPOLLIN && !p.armed && p.control(unix.EPOLL_CTL_DEL, s) == nil {
		p.direct = s
	}
}

// endStreak puts the direct stream back in the set.
func (p *poller) endStreak() {
	s := p.direct
	p.direct, p.streak = nil, 0
	if s == nil {
		return
	}
	s.peeker.drop(s.fd)
	if err := p.control(unix.EPOLL_CTL_ADD, s); err != nil && s.qp != nil {
		s.qp.fail(fmt.Errorf("watch the connection: %w", err))
	}
}

// poll serves each stream that is ready once, and reports whether anything had arrived.
func (p *poller) poll(now mono.Time) (arrived bool) {
	if len(p.streams) == 0 {
		return false
	}
	if p.direct != nil {
		// What has arrived should not wait for epoll, unless it never stops coming.
		arrived = p.direct.read(now)
		if now < p.askAt || arrived && now < p.askAt.Add(askEvery) || len(p.streams) == 1 {
			return arrived
		}
		p.askAt = now.Add(askEvery)
	}
	for _, event := range p.events[:readyEvents(p.ready, p.events[:])] {
		s := p.streams[event.Fd]
		if event.Events&unix.EPOLLOUT != 0 {
			s.writeBacklog(now)
			arrived = true // room, which rings the bell too
		}
		if event.Events != unix.EPOLLOUT && !s.paused {
			p.countArrival(s)
			arrived = s.read(now) || arrived
		}
	}
	return arrived
}

func (p *poller) close() error {
	p.drain()
	return errors.Join(unix.Close(p.bell), unix.Close(p.ready))
}
