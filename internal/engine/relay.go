package engine

import (
	"os"

	"golang.org/x/sys/unix"
)

// relay is the Borrower of goroutines. Its set is in Go's poller, so the thread that a
// packet wakes makes the pass, and then runs the goroutine that was waiting for it.
type relay struct {
	Borrower
	// file is nil until the relay is first needed.
	file *os.File
}

// Park comes before a goroutine sleeps until some other has completed its work.
func (e *Engine) Park() {
	l := &e.Policy.loan
	if e.alarm == nil {
		return
	}
	l.park(e.latest)
	if !l.active && l.grants(e.latest) {
		if e.startRelay() {
			e.lend(&e.relay.Borrower)
		} else {
			l.refused()
		}
	}
	e.Rest()
}

// startRelay reports whether there is a relay. Without one, waking is only slower.
func (e *Engine) startRelay() bool {
	r := &e.relay
	if r.file != nil {
		return true
	}
	epoll, err := newEpoll()
	if err != nil {
		return false
	}
	_ = unix.SetNonblock(epoll, true) // it is open; the poller takes only such descriptors
	r.epoll, r.file = epoll, os.NewFile(uintptr(epoll), "doorbells")
	conn, _ := r.file.SyscallConn() // fails only for a nil file
	go func() {
		// If the poller has refused the set, the watchdog ends each loan.
		_ = conn.Read(func(uintptr) (done bool) { return !e.passOn() })
	}()
	return true
}

// passOn serves the relay's doorbells, and reports whether the engine is still open.
func (e *Engine) passOn() bool {
	if !e.Enter() {
		return false
	}
	if e.holder == &e.relay.Borrower {
		e.alarm.answer(e.relay.epoll)
		e.disarm()
	}
	e.Leave()
	return true
}

// close must not hold the lock, for which the relay's goroutine may be waiting.
func (r *relay) close() error {
	if r.file == nil {
		return nil
	}
	return r.file.Close()
}
