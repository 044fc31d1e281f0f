// Package forward runs the model of a switch between real interfaces, on a
// thread of its own.
//
// The model is fed the times at which the kernel received the frames. So when
// the thread runs late, frames leave late, but rates, queue depths and marks are
// what they would have been, and no error adds up.
package forward

import (
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/testenv/fabric"
)

// spinFor is the wait below which sleeping would take longer.
const spinFor = 4 * time.Microsecond

// Accuracy says how closely the real switch has followed its model.
type Accuracy struct {
	// Frames have been sent, in all Lateness after they were due.
	Frames                uint64
	Lateness, MaxLateness time.Duration
	// Missed counts frames that the kernel dropped between the switch and a host.
	Missed uint64
}

func (a Accuracy) String() string {
	mean := a.Lateness / time.Duration(max(a.Frames, 1))
	return fmt.Sprintf("%d frames left %v late on average and %v at most; the kernel dropped %d",
		a.Frames, mean.Round(time.Microsecond), a.MaxLateness.Round(time.Microsecond), a.Missed)
}

// A Forwarder is safe for concurrent use.
type Forwarder struct {
	origin  time.Time
	ports   []int32 // interface indices, by fabric.PortID
	bell    int     // an eventfd that ends the thread's sleep
	stopped chan struct{}

	mu       sync.Mutex
	model    *fabric.Switch
	socket   *socket
	accuracy Accuracy
	closed   bool
}

// Start takes over the model, and joins its ports to interfaces of the calling
// thread's namespace, given by their indices in rising order.
func Start(model *fabric.Switch, ports []int32, mtu int) (*Forwarder, error) {
	f := &Forwarder{origin: time.Now(), ports: ports, model: model, stopped: make(chan struct{})}
	var err error
	if f.socket, err = openSocket(mtu); err != nil {
		return nil, err
	}
	if f.bell, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return nil, errors.Join(fmt.Errorf("create an eventfd: %w", err), f.socket.close())
	}
	started := make(chan error)
	go func() {
		defer close(f.stopped)
		runtime.LockOSThread() // and never unlocked, so that the thread's settings end with it
		err := bePunctual()
		if started <- err; err == nil {
			f.run()
		}
	}()
	if err := <-started; err != nil {
		return nil, errors.Join(fmt.Errorf("raise the switch's priority: %w", err), f.Close())
	}
	return f, nil
}

// bePunctual has the calling thread woken on time, and ahead of hosts that spin.
func bePunctual() error {
	return errors.Join(
		unix.Prctl(unix.PR_SET_TIMERSLACK, 1, 0, 0, 0),
		// A short slice is what lets a waking thread preempt, from Linux 6.12.
		unix.SchedSetAttr(0, &unix.SchedAttr{
			Flags: unix.SCHED_FLAG_RESET_ON_FORK, Nice: -20, Runtime: uint64(100 * time.Microsecond),
		}, 0),
	)
}

// Do calls visit with the model, which has seen every frame up to now.
func (f *Forwarder) Do(visit func(model *fabric.Switch, now time.Duration)) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.closed {
		visit(f.model, time.Since(f.origin))
		return
	}
	visit(f.model, f.receive())
	f.ring()
}

// Accuracy returns the figures since Start.
func (f *Forwarder) Accuracy() Accuracy {
	f.mu.Lock()
	defer f.mu.Unlock()
	if !f.closed {
		f.accuracy.Missed = f.socket.countMissed()
	}
	return f.accuracy
}

// Close drops the frames that the switch holds. Later calls do nothing.
func (f *Forwarder) Close() error {
	f.mu.Lock()
	wasClosed := f.closed
	f.closed = true
	f.mu.Unlock()
	if wasClosed {
		return nil
	}
	f.ring()
	<-f.stopped
	return errors.Join(f.socket.close(), unix.Close(f.bell))
}

func (f *Forwarder) ring() {
	_, _ = unix.Write(f.bell, binary.NativeEndian.AppendUint64(nil, 1)) // fails only if it is ringing already
}

func (f *Forwarder) run() {
	for {
		f.mu.Lock()
		if f.closed {
			f.mu.Unlock()
			return
		}
		f.send(f.receive())
		deadline, minDelay := f.model.Deadline(), f.model.MinDelay()
		f.mu.Unlock()
		f.sleep(deadline, minDelay)
	}
}

// receive feeds the model what has arrived, and returns the time.
func (f *Forwarder) receive() time.Duration {
	// The kernel stamps frames with the wall clock, so only their age is of use.
	clock := time.Now()
	now, wall := clock.Sub(f.origin), time.Duration(clock.UnixNano())
	f.socket.receive(func(ifindex int32, at time.Duration, frame []byte) {
		if at > wall {
			clock = time.Now()
			now, wall = clock.Sub(f.origin), time.Duration(clock.UnixNano())
		}
		if port, ok := slices.BinarySearch(f.ports, ifindex); ok {
			f.model.Receive(now-max(wall-at, 0), fabric.PortID(port), frame)
		}
	})
	return now
}

// send sends one batch of what is due.
func (f *Forwarder) send(now time.Duration) {
	for room := true; room; {
		delivery, ok := f.model.Next(now)
		if !ok {
			break
		}
		room = f.socket.queue(f.ports[delivery.To], delivery.Frame)
		late := max(now-delivery.At, 0)
		f.accuracy.Frames++
		f.accuracy.Lateness += late
		f.accuracy.MaxLateness = max(f.accuracy.MaxLateness, late)
	}
	f.socket.flush()
}

func (f *Forwarder) sleep(deadline, minDelay time.Duration) {
	wait := min(deadline-time.Since(f.origin), time.Minute)
	if wait < spinFor {
		return
	}
	watched := [...]unix.PollFd{{Fd: int32(f.bell), Events: unix.POLLIN}, {Fd: int32(f.socket.fd), Events: unix.POLLIN}}
	count := len(watched)
	if wait <= minDelay {
		count-- // What arrives meanwhile cannot be due, and its sender is spared waking the thread.
	}
	timeout := unix.NsecToTimespec(int64(wait))
	_, _ = unix.Ppoll(watched[:count], &timeout, nil) // a signal only costs a pass
	if watched[0].Revents != 0 {
		var rings [8]byte
		_, _ = unix.Read(f.bell, rings[:])
	}
}
