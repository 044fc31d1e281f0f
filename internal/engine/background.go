package engine

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// backgroundSlice is the shortest time slice that the scheduler allows.
const backgroundSlice = 100 * time.Microsecond

// Start starts the background goroutine, and needs no lock. That counts its wake-ups in *wakeups.
func (e *Engine) Start(doorbell Doorbell, wakeups *uint64) (err error) {
	if e.clock != nil {
		return nil
	}
	if e.alarm, err = newAlarm(doorbell); err != nil {
		return err
	}
	go e.runBackground(wakeups)
	return nil
}

// Close makes Enter fail, drops the lock, and waits for the background goroutine to end.
func (e *Engine) Close() error {
	e.closed = true
	if e.alarm == nil {
		e.Unlock()
		return nil
	}
	e.alarm.set(0)
	e.Unlock()
	<-e.alarm.stopped
	return e.alarm.close()
}

func (e *Engine) runBackground(wakeups *uint64) {
	defer close(e.alarm.stopped)
	// A short time slice lets the thread preempt a program that spins, and takes no
	// privilege. The thread ends with the goroutine, so nothing else inherits it.
	runtime.LockOSThread()
	if attr, err := unix.SchedGetAttr(0, 0); err == nil {
		attr.Runtime = uint64(backgroundSlice)
		_ = unix.SchedSetAttr(0, attr, 0) // without it, wake-ups are only slower
	}
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(lockRetry), 0, 0, 0) // cannot fail
	for {
		e.alarm.wait()
		if !e.lockBackground() {
			continue
		}
		if e.closed {
			e.unlockBackground()
			return
		}
		*wakeups++
		e.serve()
	}
}

// serve works until there is nothing to do, or a caller is back. It lets go of the
// lock between passes, and returns without it.
func (e *Engine) serve() {
	alone := runtime.GOMAXPROCS(0) == 1
	for !e.closed {
		now := e.Now()
		if now >= e.alarm.at {
			e.alarm.forget()
		}
		e.Policy.Woken(now)
		e.disarm()
		e.busyPoll()
		arrived := e.Pass(now)
		spin := e.Policy.Served(e.latest, arrived)
		if e.Policy.pollMode || !spin && e.nextDue() > now {
			e.rest(now)
			break
		}
		e.unlockBackground()
		if alone {
			runtime.Gosched()
		}
		if !e.lockBackground() {
			return
		}
	}
	e.unlockBackground()
}
