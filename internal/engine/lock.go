package engine

import (
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// lockRetry is how long the background goroutine leaves the holder of the lock alone.
	lockRetry = 50 * time.Microsecond
	// lockSpins is about as long as it takes to send a few frames.
	lockSpins = 20000
)

// lock guards a device and every object made from it. Callers and the background
// goroutine avoid blocking on each other, which would have the runtime pass their
// threads between several others.
type lock struct {
	mu sync.Mutex
	// line lets one caller at a time wait for mu. With many waiting, a sync.Mutex soon hands
	// itself from sleeper to sleeper, and every call then costs a wake-up.
	line   sync.Mutex
	closed bool
	// serving is set while the background goroutine has the lock, and waiting while it
	// has been woken and cannot get it.
	serving, waiting atomic.Bool
}

// Lock takes the lock.
func (l *lock) Lock() {
	if !l.mu.TryLock() {
		l.lockSlowly()
	}
}

// lockSlowly spins on the background goroutine, which has mostly just delivered what
// the caller is reacting to, and is sending the ACK.
func (l *lock) lockSlowly() {
	for range lockSpins {
		if !l.serving.Load() {
			break
		}
	}
	l.line.Lock()
	l.mu.Lock()
	l.line.Unlock()
}

// Unlock drops the lock, after a change that sets no work going.
func (l *lock) Unlock() { l.mu.Unlock() }

// Enter takes the lock, unless the engine is closed.
func (l *lock) Enter() bool {
	l.Lock()
	if l.closed {
		l.mu.Unlock()
		return false
	}
	return true
}

// Closed reports whether the engine has closed.
func (l *lock) Closed() bool { return l.closed }

// lockBackground takes the lock, unless a caller that holds it rests first, which
// leaves nothing to do.
func (l *lock) lockBackground() bool {
	if !l.mu.TryLock() {
		pause := unix.NsecToTimespec(int64(lockRetry))
		for l.waiting.Store(true); !l.mu.TryLock(); {
			_ = unix.Nanosleep(&pause, nil)
			if !l.waiting.Load() {
				return false
			}
		}
	}
	l.serving.Store(true)
	return true
}

func (l *lock) unlockBackground() {
	l.serving.Store(false)
	l.mu.Unlock()
}

// dismissBackground sends a waiting background goroutine back to sleep, and reports
// whether there was one.
func (l *lock) dismissBackground() bool {
	if !l.waiting.Load() {
		return false
	}
	l.waiting.Store(false)
	return true
}
