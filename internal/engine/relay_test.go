package engine

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
)

// rung is a source whose arrivals are the rings of its own doorbell.
type rung struct {
	engine *Engine
	fd     int
	// inBackground says of each arrival whether the background goroutine took it.
	inBackground chan bool
}

func (s *rung) FD() int                      { return s.fd }
func (s *rung) Answer()                      {}
func (s *rung) Pending() bool                { return false }
func (s *rung) Arm(Wake) bool                { return false }
func (s *rung) Transmit(mono.Time) mono.Time { return mono.Never }

func (s *rung) Receive(mono.Time) bool {
	_, err := unix.Read(s.fd, make([]byte, 8))
	if err == nil {
		s.inBackground <- s.engine.serving.Load()
	}
	return err == nil
}

func TestGoroutinesThatKeepSleepingAreServedThroughThePoller(t *testing.T) {
	fd, err := unix.Eventfd(0, unix.EFD_NONBLOCK|unix.EFD_CLOEXEC)
	if err != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	s := &rung{fd: fd, inBackground: make(chan bool, 1)}
	e := New(s, nil)
	s.engine = e
	if err := e.Start([]Doorbell{s}, new(uint64)); err != nil {
		t.Fatal(err)
	}
	// arrivals has packets arrive until so many were served in the way that is wanted.
	arrivals := func(count int, inBackground bool, before func()) {
		t.Helper()
		for patience := time.After(time.Minute); count > 0; {
			before()
			if _, err := unix.Write(fd, []byte{1, 0, 0, 0, 0, 0, 0, 0}); err != nil {
				t.Fatal(err)
			}
			select {
			case got := <-s.inBackground:
				if got == inBackground {
					count--
				}
			case <-patience:
				t.Fatalf("%d arrivals are left to serve, in the background: %t", count, inBackground)
			}
		}
	}
	arrivals(100, false, func() {
		e.Lock()
		e.Now()
		e.Park()
		e.Unlock()
	})
	arrivals(1, true, func() {})
	e.Lock()
	if err := e.Close(); err != nil {
		t.Error(err)
	}
}
