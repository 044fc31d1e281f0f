package perf

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/xroce/perf/handshake"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/verbs"
)

const (
	// spinsPerLook is how many empty polls pass between readings of the clock.
	spinsPerLook = 256
	// lookInterval is the longest that a busy or sleeping loop goes without
	// looking for a reason to stop.
	lookInterval = 20 * time.Millisecond
	// farewell is how long a loop goes on after the peer has closed the
	// connection, as a stock write_lat does as soon as its own part is done.
	farewell = 500 * time.Millisecond
	// stallTimeout is how long a test may stand still, beyond the time that the data
	// in flight takes at slowestLink bytes a second.
	stallTimeout = 20 * time.Second
	slowestLink  = 1 << 20

	pollBatch = 128
)

// watch takes a loop's completions, and keeps it from spinning for ever.
type watch struct {
	ctx    context.Context
	peer   *handshake.Peer
	cq     *verbs.CQ
	qps    []*verbs.QP
	events bool
	limit  time.Duration
	// onLook runs whenever the loop looks for a reason to stop.
	onLook func()

	batch [pollBatch]verbs.Completion
	spins int
	// moved is when the loop last got anywhere, and gone when it found the peer gone.
	moved, looked, gone mono.Time

	// nap bounds the sleeps of -e. One serves until it expires, so that a
	// sleep allocates nothing.
	nap    context.Context
	endNap context.CancelFunc
}

// begin starts to watch a loop that has so many bytes in flight at most.
func (w *watch) begin(ctx context.Context, s *session, inFlight int) mono.Time {
	now := mono.Now()
	w.ctx, w.peer, w.cq, w.events = ctx, s.peer, s.cq, s.Events
	w.qps = s.qps
	slowest := float64(slowestLink)
	if s.RateLimit > 0 {
		slowest = min(slowest, s.RateLimit*1e9/8)
	}
	w.limit = stallTimeout + time.Duration(min(float64(inFlight)/slowest, maxDuration.Seconds()))*time.Second
	w.moved, w.looked = now, now
	return now
}

func (w *watch) close() {
	if w.endNap != nil {
		w.endNap()
	}
}

// poll returns the next completions, which are all successful, or none.
func (w *watch) poll() ([]verbs.Completion, error) {
	var n int
	var err error
	if w.events {
		n, err = w.sleep()
	} else {
		n, err = w.cq.Poll(w.batch[:])
	}
	for i := range w.batch[:n] {
		if err := w.batch[i].Err(); err != nil {
			return nil, w.explain(err)
		}
	}
	return w.batch[:n], err
}

func (w *watch) sleep() (int, error) {
	if w.nap == nil || w.nap.Err() != nil {
		w.nap, w.endNap = context.WithTimeout(context.Background(), lookInterval)
	}
	n, err := w.cq.Wait(w.nap, w.batch[:])
	if errors.Is(err, context.DeadlineExceeded) {
		return 0, nil
	}
	return n, err
}

// explain gives a failed completion its likely cause.
func (w *watch) explain(err error) error {
	w.peer.Linger(w.ctx, farewell)
	switch {
	case w.peer.Err() != nil:
		return w.peer.Err()
	case errors.Is(err, verbs.ErrRetryExceeded):
		return w.cause(err)
	case !w.peer.Xroce():
		return fmt.Errorf("%w: give both ends the same test and flags", err)
	}
	return err
}

// cause returns what the QP that failed with a status has found out.
func (w *watch) cause(status error) error {
	for _, qp := range w.qps {
		if info, _ := qp.Query(); errors.Is(info.Err, status) {
			return info.Err
		}
	}
	return status
}

// advance notes that the loop got somewhere, and returns the time.
func (w *watch) advance() (mono.Time, error) {
	w.moved, w.spins = mono.Now(), 0
	if w.moved.Sub(w.looked) < lookInterval {
		return w.moved, nil
	}
	return w.moved, w.look(w.moved)
}

// idle notes that the loop got nowhere. Now and then it returns for how long
// that has been so, and otherwise zero.
func (w *watch) idle() (time.Duration, error) {
	if !w.events && !w.spin() {
		return 0, nil
	}
	now := mono.Now()
	quiet := now.Sub(w.moved)
	if quiet > w.limit {
		return 0, fmt.Errorf("nothing has moved for %v: give both ends the same flags, and check that UDP port 4791 gets through", w.limit)
	}
	return quiet, w.look(now)
}

// spin counts an empty pass. Once there have been many it reports true, and
// offers the CPU to the peer, which may be waiting for this very one.
func (w *watch) spin() bool {
	if w.spins++; w.spins < spinsPerLook {
		return false
	}
	w.spins = 0
	if runtime.GOMAXPROCS(0) == 1 {
		runtime.Gosched()
	}
	_, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) // cannot fail
	return true
}

// look returns the reason to stop, if there is one.
func (w *watch) look(now mono.Time) error {
	w.looked = now
	w.onLook()
	if w.ctx.Err() != nil {
		return context.Cause(w.ctx)
	}
	err := w.peer.Err()
	switch {
	case err == nil || !errors.Is(err, handshake.ErrGone):
		return err
	case w.gone == 0:
		w.gone = now
	case now.Sub(w.gone) > farewell:
		return err
	}
	return nil
}
