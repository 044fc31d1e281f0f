package engine

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
)

const (
	// notDoorbell marks any other member of an epoll set. A doorbell has its index.
	notDoorbell = -1
	// maxReady is more than a set has members.
	maxReady = 8
	// The goroutine's set is edge-triggered, so that the timer need not be read.
	edges = unix.EPOLLIN | unix.EPOLLET
)

// alarm is what the background goroutine sleeps on: doorbells and a timer.
type alarm struct {
	doorbells    []Doorbell
	epoll, timer int
	// at is when the timer fires, or mono.Never if that is not known.
	at mono.Time
	// stopped is closed when the goroutine has ended.
	stopped chan struct{}

	// mu keeps the goroutine from answering doorbells that have just been lent.
	mu   sync.Mutex
	lent bool
}

func newEpoll() (int, error) {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return -1, fmt.Errorf("create an epoll descriptor: %w", err)
	}
	return epoll, nil
}

func newAlarm(doorbells []Doorbell) (_ *alarm, err error) {
	a := &alarm{doorbells: doorbells, at: mono.Never, stopped: make(chan struct{})}
	if a.epoll, err = newEpoll(); err != nil {
		return nil, err
	}
	if a.timer, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC); err != nil {
		return nil, errors.Join(fmt.Errorf("create a timer: %w", err), unix.Close(a.epoll))
	}
	err = unix.EpollCtl(a.epoll, unix.EPOLL_CTL_ADD, a.timer, &unix.EpollEvent{Events: edges, Fd: notDoorbell})
	if err = errors.Join(err, a.control(a.epoll, unix.EPOLL_CTL_ADD, edges)); err != nil {
		return nil, errors.Join(fmt.Errorf("watch the doorbell: %w", err), a.close())
	}
	return a, nil
}

// control does the same for each doorbell in an epoll set.
func (a *alarm) control(epoll, operation int, events uint32) (err error) {
	for i, doorbell := range a.doorbells {
		if failed := unix.EpollCtl(epoll, operation, doorbell.FD(), &unix.EpollEvent{Events: events, Fd: int32(i)}); failed != nil {
			err = failed
		}
	}
	return err
}

// wait needs no lock.
func (a *alarm) wait() {
	var events [maxReady]unix.EpollEvent
	n, _ := unix.EpollWait(a.epoll, events[:], -1) // a signal only costs a pass
	a.mu.Lock()
	defer a.mu.Unlock()
	if !a.lent {
		a.answerEach(events[:max(n, 0)])
	}
}

func (a *alarm) answerEach(events []unix.EpollEvent) (rung bool) {
	for _, event := range events {
		if event.Fd != notDoorbell {
			a.doorbells[event.Fd].Answer()
			rung = true
		}
	}
	return rung
}

// answer answers the doorbells that have rung in a borrower's set, and reports whether any had.
func (a *alarm) answer(epoll int) (rung bool) {
	var events [maxReady]unix.EpollEvent
	n, _, errno := unix.RawSyscall6(unix.SYS_EPOLL_PWAIT, uintptr(epoll), uintptr(unsafe.Pointer(&events)), maxReady, 0, 0, 0)
	return errno == 0 && a.answerEach(events[:n])
}

// lend moves the doorbells to another epoll set, and reports whether it could.
func (a *alarm) lend(epoll int) (ok bool) {
	a.setLent(true, 0)
	if a.control(epoll, unix.EPOLL_CTL_ADD, unix.EPOLLIN) != nil {
		a.takeBack(epoll)
		return false
	}
	return true
}

// takeBack undoes lend. A doorbell that is still unanswered then wakes the goroutine.
func (a *alarm) takeBack(epoll int) {
	_ = a.control(epoll, unix.EPOLL_CTL_DEL, 0) // it fails for those that are not there
	a.setLent(false, edges)
}

func (a *alarm) setLent(lent bool, events uint32) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.lent = lent
	_ = a.control(a.epoll, unix.EPOLL_CTL_MOD, events) // they are in the set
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
