package verbs

import (
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/maps"
)

const (
	// A program that polls again within pollGap is taken to be polling in a loop.
	// It then does all the work, and keeps putting off a watchdog, on which the
	// background goroutine would take over. Doing so costs up to 20 µs in a virtual
	// machine, so the watchdog grows to an eighth of the time spent polling.
	pollGap                  = 200 * time.Microsecond
	minWatchdog, maxWatchdog = time.Millisecond, 16 * time.Millisecond
	// While work comes within busyGap of the last, and the program itself has not
	// called for passiveAfter, the background goroutine looks for more before it
	// sleeps: waking it costs the sender more than that. It does so for minLinger or,
	// on a slow machine, for as long as some passes take.
	busyGap, passiveAfter = 2 * time.Millisecond, 10 * time.Millisecond
	minLinger, maxLinger  = 50 * time.Microsecond, time.Millisecond
	lingerPasses          = 16
	// backgroundSlice is the shortest that the scheduler allows.
	backgroundSlice = 100 * time.Microsecond
)

// background decides who does the work: a caller that polls, or a goroutine that
// sleeps until XDP or a timer wakes it.
type background struct {
	epoll, timer int
	stopped      chan struct{}
	timerAt      mono.Time

	lastPoll, attendedSince mono.Time
	// attended is set while the program polls in a loop, and expecting while its
	// last poll found nothing, so that it is sure to come back.
	attended, expecting bool
	// sleepers are the CQs that are armed or waited on.
	sleepers             map[*CQ]struct{}
	lastPost, lastServed mono.Time
	drained              uint64
}

func (d *Device) notePoll(now mono.Time, expecting bool) {
	if !d.attended && now.Sub(d.lastPoll) < pollGap {
		d.attended, d.attendedSince = true, now
	}
	d.lastPoll, d.expecting = now, expecting
}

// rest arranges for the next pass to happen, whatever the caller does next.
func (d *Device) rest(now mono.Time) {
	if d.clock != nil {
		d.clock.WakeAt(d.nextDue())
		return
	}
	attended := d.attended && len(d.sleepers) == 0
	wake := maps.WakeOnWork | maps.WakeOnAny
	if attended {
		wake = maps.WakeOnWork
		if d.expecting {
			wake = 0
		}
	}
	// XDP saw the old word for whatever it had published before this store.
	if d.setWake(wake) && wake != 0 && !d.state.Inbox.Empty() {
		d.pass(now)
	}

	if !attended {
		d.correctTimers()
		if due := d.nextDue(); due < d.timerAt {
			d.setTimer(due)
		}
		return
	}
	watchdog := min(max(d.lastPoll.Sub(d.attendedSince)/8, minWatchdog), maxWatchdog)
	if due := d.lastPoll.Add(watchdog); d.timerAt > due || d.timerAt.Sub(d.lastPoll) < minWatchdog/2 && d.timerAt != due {
		d.setTimer(due)
	}
}

func (d *Device) setWake(wake uint32) (changed bool) {
	if d.state.Inbox.Wake() == wake {
		return false
	}
	d.state.Inbox.SetWake(wake)
	return true
}

// hush stops the ACKs that a caller is about to draw from waking anyone. On a
// veth they arrive before sending returns, and rest finds them.
func (d *Device) hush() {
	if d.state.Inbox.Wake()&maps.WakeOnAny != 0 {
		d.setWake(0)
	}
}

func (d *Device) setTimer(at mono.Time) {
	d.timerAt = at
	when := unix.ItimerSpec{Value: unix.NsecToTimespec(max(int64(at), 1))} // 0 would disarm it
	_ = unix.TimerfdSettime(d.timer, unix.TFD_TIMER_ABSTIME, &when, nil)   // the arguments are valid
}

func (d *Device) startBackground() (err error) {
	d.sleepers, d.timerAt, d.transmitDue = map[*CQ]struct{}{}, mono.Never, mono.Never
	if d.clock != nil {
		return nil
	}
	if d.epoll, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return fmt.Errorf("create an epoll descriptor: %w", err)
	}
	if d.timer, err = unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC); err != nil {
		return errors.Join(fmt.Errorf("create a timer: %w", err), unix.Close(d.epoll))
	}
	for _, fd := range []int{d.timer, d.state.Doorbell.FD()} {
		// Edge-triggered, so that the timer need not be read.
		event := unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET}
		if err := unix.EpollCtl(d.epoll, unix.EPOLL_CTL_ADD, fd, &event); err != nil {
			return errors.Join(fmt.Errorf("watch the inbox: %w", err), unix.Close(d.timer), unix.Close(d.epoll))
		}
	}
	d.stopped = make(chan struct{})
	go d.runBackground()
	return nil
}

// stopBackground runs once the device is closed.
func (d *Device) stopBackground() error {
	if d.clock != nil {
		return nil
	}
	d.setTimer(0)
	<-d.stopped
	return errors.Join(unix.Close(d.timer), unix.Close(d.epoll))
}

func (d *Device) runBackground() {
	defer close(d.stopped)
	// A short time slice lets the thread preempt a program that spins, and takes no
	// privilege. The thread ends with the goroutine, so nothing else inherits it.
	runtime.LockOSThread()
	if attr, err := unix.SchedGetAttr(0, 0); err == nil {
		attr.Runtime = uint64(backgroundSlice)
		_ = unix.SchedSetAttr(0, attr, 0) // without it, wake-ups are only slower
	}
	var events [2]unix.EpollEvent
	for {
		_, _ = unix.EpollWait(d.epoll, events[:], -1) // a signal only costs a pass
		if d.enter() != nil {
			return
		}
		d.state.Doorbell.Answer()
		d.counters.Wakeups++
		if !d.serve() {
			return
		}
		d.mu.Unlock()
	}
}

// serve works until there is nothing to do, or a poller is back. It lets go of
// the lock between passes, and returns false, without it, if the device closes.
func (d *Device) serve() bool {
	var lingerUntil mono.Time
	for {
		now, before := d.now(), d.drained
		if now >= d.timerAt {
			d.timerAt = mono.Never
		}
		if now.Sub(d.lastPoll) >= minWatchdog/2 {
			d.attended = false
		}
		d.hush()
		d.pass(now)
		if records := d.drained - before; records > 0 {
			done := d.now()
			if now.Sub(d.lastServed) < busyGap && now.Sub(max(d.lastPoll, d.lastPost)) > passiveAfter {
				lingerUntil = done.Add(min(max(lingerPasses*done.Sub(now)/time.Duration(records), minLinger), maxLinger))
			}
			d.lastServed = done
		}
		if d.attended || now >= lingerUntil && d.nextDue() > now {
			d.rest(now)
			return true
		}
		d.mu.Unlock()
		if runtime.GOMAXPROCS(0) == 1 {
			runtime.Gosched()
		}
		if d.enter() != nil {
			return false
		}
	}
}
