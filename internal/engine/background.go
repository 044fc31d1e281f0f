package engine

import (
	"errors"
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

// backgroundSlice is the shortest time slice that the scheduler allows.
const backgroundSlice = 100 * time.Microsecond

// Start starts the background goroutine, and needs no lock. That counts its wake-ups in *wakeups.
func (e *Engine) Start(doorbells []Doorbell, wakeups *uint64) (err error) {
	if e.clock != nil {
		return nil
	}
	if e.alarm, err = newAlarm(doorbells); err != nil {
		return err
	}
	running.Store(e, nil)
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
	running.Delete(e)
	e.Recall(e.holder)
	e.alarm.set(0)
	e.Unlock()
	<-e.alarm.stopped
	return errors.Join(e.relay.close(), e.alarm.close())
}

// quickenThread gives the goroutine a thread with a short time slice, which lets it
// preempt a program that spins and takes no privilege. Without it, wake-ups are only slower.
// The thread must not end with the goroutine: any child that it once forked would get
// its parent-death signal.
func quickenThread() (restore func()) {
	runtime.LockOSThread()
	usual, err := unix.SchedGetAttr(0, 0)
	if err == nil {
		short := *usual
		short.Runtime = uint64(backgroundSlice)
		err = unix.SchedSetAttr(0, &short, 0)
	}
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(lockRetry), 0, 0, 0) // cannot fail
	return func() {
		_ = unix.Prctl(unix.PR_SET_TIMERSLACK, 0, 0, 0, 0) // 0 restores the default
		if err != nil || unix.SchedSetAttr(0, usual, 0) == nil {
			runtime.UnlockOSThread()
		}
	}
}

func (e *Engine) runBackground(wakeups *uint64) {
	defer close(e.alarm.stopped)
	defer quickenThread()()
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
