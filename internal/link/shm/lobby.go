package shm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/maps"
)

// Meet returns this context's end of a new channel to another, once that has asked for it too.
type Meet func(ctx context.Context, peer maps.Slot) (End, error)

// An arrival is the outcome of a meeting. Its channel is nil if that failed.
type arrival struct {
	peer    maps.Slot
	channel *channel
	// listenOnly marks the far end of a context's channel to itself.
	listenOnly bool
}

// lobby does a link's slow work off the data path: it makes channels, watches their
// bells, and has the link told of both. It is safe for concurrent use.
type lobby struct {
	own    maps.Slot
	meet   Meet
	wanted chan maps.Slot
	alive  context.Context
	cancel context.CancelFunc
	work   sync.WaitGroup
	// epoll reports every bell, and the eventfd that is rung for news.
	epoll, event int
	// news is set while there are arrivals, or channels that have ended.
	news atomic.Bool

	mu sync.Mutex
	// meetings has the peers that are being met, and whether each has left meanwhile.
	meetings map[maps.Slot]bool
	arrivals []arrival
	byBell   map[int32]*channel
	events   [64]unix.EpollEvent
}

func (l *lobby) open(own maps.Slot, meet Meet) (err error) {
	if l.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return os.NewSyscallError("epoll_create1", err)
	}
	if l.event, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return errors.Join(os.NewSyscallError("eventfd", err), unix.Close(l.epoll))
	}
	if err := l.watch(l.event); err != nil {
		return errors.Join(err, unix.Close(l.event), unix.Close(l.epoll))
	}
	l.own, l.meet = own, meet
	l.wanted = make(chan maps.Slot, maps.MaxContexts)
	l.meetings, l.byBell = map[maps.Slot]bool{}, map[int32]*channel{}
	l.alive, l.cancel = context.WithCancel(context.Background())
	l.work.Go(func() {
		for {
			select {
			case peer := <-l.wanted:
				l.start(peer, false)
			case <-l.alive.Done():
				return
			}
		}
	})
	return nil
}

// watch is edge-triggered, so that neither the eventfd nor a socket at its end need be read.
func (l *lobby) watch(fd int) error {
	event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLRDHUP | unix.EPOLLET, Fd: int32(fd)}
	if err := unix.EpollCtl(l.epoll, unix.EPOLL_CTL_ADD, fd, &event); err != nil {
		return fmt.Errorf("watch a bell: %w", err)
	}
	return nil
}

// want asks for an arrival from the peer. It neither blocks nor allocates.
func (l *lobby) want(peer maps.Slot) bool {
	select {
	case l.wanted <- peer:
		return true
	default:
		return false
	}
}

// start meets the peer, unless that is under way. A peer that invites has no use for
// an earlier channel, but one that is only wanted may have arrived since.
func (l *lobby) start(peer maps.Slot, invited bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if _, begun := l.meetings[peer]; begun || l.alive.Err() != nil || !invited && l.has(peer) {
		return
	}
	l.meetings[peer] = false
	l.work.Go(func() {
		var near, far End
		var err error
		if peer == l.own {
			near, far, err = NewEnds()
		} else {
			near, err = l.meet(l.alive, peer)
		}
		l.mu.Lock()
		defer l.mu.Unlock()
		first := arrival{peer: peer}
		if err == nil {
			first.channel = l.admit(peer, near)
		}
		l.arrivals = append(l.arrivals, first)
		if err == nil && peer == l.own {
			l.arrivals = append(l.arrivals, arrival{peer, l.admit(peer, far), true})
		}
		delete(l.meetings, peer)
		l.announce()
	})
}

func (l *lobby) has(peer maps.Slot) bool {
	for _, c := range l.byBell {
		if c.peer == peer && !c.ended.Load() {
			return true
		}
	}
	return false
}

// admit returns nil if the process lacks the means. Its packets are then lost, or take the hook.
func (l *lobby) admit(peer maps.Slot, end End) *channel {
	c, err := openChannel(peer, end)
	if err != nil {
		return nil
	}
	if l.watch(c.bellFD) != nil {
		_ = c.close()
		return nil
	}
	c.ended.Store(l.meetings[peer])
	l.byBell[int32(c.bellFD)] = c
	return c
}

func (l *lobby) announce() {
	l.news.Store(true)
	one := [8]byte{1}
	_, _ = unix.Write(l.event, one[:]) // its count cannot fill
}

// end ends the channels of the peers that have left.
func (l *lobby) end(left func(maps.Slot) bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for peer := range l.meetings {
		l.meetings[peer] = l.meetings[peer] || left(peer)
	}
	for _, c := range l.byBell {
		if left(c.peer) && !c.ended.Swap(true) {
			l.announce()
		}
	}
}

// answer forgets that any bell has rung.
func (l *lobby) answer() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for n := len(l.events); n == len(l.events); {
		n, _ = unix.EpollWait(l.epoll, l.events[:], 0)
		for _, event := range l.events[:max(n, 0)] {
			if c := l.byBell[event.Fd]; c != nil && (event.Events&unix.EPOLLRDHUP != 0 || !c.answer()) {
				c.ended.Store(true)
				l.news.Store(true)
			}
		}
	}
}

// collect returns the arrivals since it was last called.
func (l *lobby) collect() []arrival {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.news.Store(false)
	arrivals := l.arrivals
	l.arrivals = nil
	return arrivals
}

func (l *lobby) dismiss(c *channel) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.byBell, int32(c.bellFD))
	return errors.Join(unix.EpollCtl(l.epoll, unix.EPOLL_CTL_DEL, c.bellFD, nil), c.close())
}

func (l *lobby) close() (err error) {
	l.mu.Lock()
	l.cancel()
	l.mu.Unlock()
	l.work.Wait()
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, c := range l.byBell {
		err = errors.Join(err, c.close())
	}
	clear(l.byBell)
	return errors.Join(err, unix.Close(l.event), unix.Close(l.epoll))
}
