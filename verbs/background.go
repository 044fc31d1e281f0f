package verbs

import (
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"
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
	// lockRetry is how long the background goroutine leaves the holder of the lock alone.
	lockRetry = 50 * time.Microsecond
	// backgroundSlice is the shortest that the scheduler allows.
	backgroundSlice = 100 * time.Microsecond
)

// background decides who does the work: a caller that polls, or a goroutine that
// sleeps until XDP or a timer wakes it.
type background struct {
	epoll, timer int
	stopped      chan struct{}
	timerAt      mono.Time
	// shutOut is set while the goroutine has been woken, and cannot get the lock.
	shutOut atomic.Bool

	lastPoll, attendedSince mono.Time
	// attended is set while the program polls in a loop, and expecting while its
	// last poll found nothing, so that it is sure to come back.
	attended, expecting bool
	// sleepers are the CQs that are armed or waited on.
	sleepers             map[*CQ]struct{}
	lastPost, lastServed mono.Time
	drained              uint64
	// serving is set while the background goroutine has the lock.
	serving      atomic.Bool
	anticipation anticipation
	spinner      spinner
}

// notePoll follows a poll that began at now.
func (d *Device) notePoll(now mono.Time, expecting bool) {
	if !d.attended && now.Sub(d.lastPoll) < pollGap {
		d.attended, d.attendedSince = true, now
	}
	d.lastPoll, d.expecting = d.latest, expecting
}

// rest arranges for the next pass to happen, whatever the caller does next.
func (d *Device) rest(now mono.Time) {
	if d.clock != nil {
		d.clock.WakeAt(d.nextDue())
		return
	}
	if d.shutOut.Load() {
		d.shutOut.Store(false)
		d.timerAt = mono.Never // it may have fired
	}
	attended := d.attended && (len(d.sleepers) == 0 || d.spinner.spinning > 0)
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
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(lockRetry), 0, 0, 0) // cannot fail
	var events [2]unix.EpollEvent
	for {
		_, _ = unix.EpollWait(d.epoll, events[:], -1) // a signal only costs a pass
		d.state.Doorbell.Answer()
		if !d.takeOver() {
			continue
		}
		if d.closed {
			d.mu.Unlock()
			return
		}
		d.counters.Wakeups++
		d.serve()
	}
}

// takeOver takes the lock, unless a caller that holds it rests first, which leaves
// nothing to take over. Waiting for the lock would have the runtime pass this thread
// and the caller's between several others.
func (d *Device) takeOver() bool {
	if d.mu.TryLock() {
		return true
	}
	pause := unix.NsecToTimespec(int64(lockRetry))
	for d.shutOut.Store(true); d.shutOut.Load(); _ = unix.Nanosleep(&pause, nil) {
		if d.mu.TryLock() {
			return true
		}
	}
	return false
}

// serve works until there is nothing to do, or a caller is back. It lets go of the
// lock between passes, and returns without it, at once if a caller takes over.
func (d *Device) serve() {
	var lingerUntil mono.Time
	alone := runtime.GOMAXPROCS(0) == 1
	for d.serving.Store(true); !d.closed; d.serving.Store(true) {
		now, before := d.now(), d.drained
		if now >= d.timerAt {
			d.timerAt = mono.Never
		}
		if now.Sub(d.lastPoll) >= minWatchdog/2 {
			d.attended = false
		}
		d.hush()
		d.pull()
		d.pass(now)
		passive := now.Sub(max(d.lastPoll, d.lastPost)) > passiveAfter
		if records := d.drained - before; records > 0 {
			done := d.now()
			if now.Sub(d.lastServed) < busyGap && passive {
				lingerUntil = done.Add(min(max(lingerPasses*done.Sub(now)/time.Duration(records), minLinger), maxLinger))
			}
			d.lastServed = done
		}
		lingers := now < lingerUntil || passive && d.intake.patience > 0
		if d.attended || !lingers && d.nextDue() > now {
			d.rest(now)
			break
		}
		d.handBack()
		if alone {
			runtime.Gosched()
		}
		if !d.takeOver() {
			return
		}
	}
	d.handBack()
}

func (d *Device) handBack() {
	d.serving.Store(false)
	d.mu.Unlock()
}

// outwaitSpins is about as long as it takes to send a few frames.
const outwaitSpins = 20000

// lock is for a caller that has found the lock taken. The background goroutine has
// mostly just delivered what the caller is reacting to, and is sending the ACK.
func (d *Device) lock() {
	for range outwaitSpins {
		if !d.serving.Load() {
			break
		}
	}
	d.mu.Lock()
}
