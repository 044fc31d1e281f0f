package engine

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
)

// alarm is what the background goroutine sleeps on: doorbells and a timer.
type alarm struct {
	doorbells    []Doorbell
	epoll, timer int
	// at is when the timer fires, or mono.Never if that is not known.
	at mono.Time
	// stopped is closed when the goroutine has ended.
	stopped chan struct{}
}

func newAlarm(doorbells []Doorbell) (_ *alarm, err error) {
	a := &alarm{doorbells: doorbells, at: mono.Never, stopped: make(chan struct{})}
	if a.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, fmt.Errorf("create an epoll descriptor: %w", err)
	}
	if a.timer, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC); err != nil {
		return nil, errors.Join(fmt.Errorf("create a timer: %w", err), unix.Close(a.epoll))
	}
	var watched []int
	for _, doorbell := range doorbells {
		watched = append(watched, doorbell.FD())
	}
	for i, fd := range append(watched, a.timer) {
		// Edge-triggered, so that the timer need not be read.
		event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET, Fd: int32(i)}
		if err := unix.EpollCtl(a.epoll, unix.EPOLL_CTL_ADD, fd, &event); err != nil {
			return nil, errors.Join(fmt.Errorf("watch the doorbell: %w", err), a.close())
		}
	}
	return a, nil
}

// wait needs no lock.
func (a *alarm) wait() {
	var events [4]unix.EpollEvent
	n, _ := unix.EpollWait(a.epoll, events[:], -1) // a signal only costs a pass
	for _, event := range events[:max(n, 0)] {
		if i := int(event.Fd); i < len(a.doorbells) {
			a.doorbells[i].Answer()
		}
	}
}

func (a *alarm) set(at mono.Time) {
	a.at = at
	when := unix.ItimerSpec{Value: unix.NsecToTimespec(max(int64(at), 1))} // 0 would disarm it
	_ = unix.TimerfdSettime(a.timer, unix.TFD_TIMER_ABSTIME, &when, nil)   // the arguments are valid
}

// ensure has the timer fire no later than the deadline.
func (a *alarm) ensure(deadline mono.Time) {
	if deadline < a.at {
		a.set(deadline)
	}
}

// putOff is ensure that also moves a timer that would fire before earliest.
func (a *alarm) putOff(deadline, earliest mono.Time) {
	if deadline < a.at || a.at < earliest {
		a.set(deadline)
	}
}

func (a *alarm) forget() { a.at = mono.Never }

func (a *alarm) close() error { return errors.Join(unix.Close(a.timer), unix.Close(a.epoll)) }
