// Package mono is the clock of the data path: CLOCK_MONOTONIC as an integer,
// which is also what XDP stamps on arriving packets.
package mono

import (
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// Time is an instant, in nanoseconds since boot.
type Time int64

// Never is later than every other Time.
const Never Time = math.MaxInt64

// Add returns the instant d after t.
func (t Time) Add(d time.Duration) Time { return t + Time(d) }

// Sub returns how long after u that t is.
func (t Time) Sub(u Time) time.Duration { return time.Duration(t - u) }

// The runtime reads the same clock without a system call, but hides its origin.
// Being preempted between the two readings would skew every Time for good, so
// the closest of several pairs counts. In this order, Now is never behind the
// kernel, whose timers would otherwise seem to fire early.
var origin, originTime = func() (runtimeTime time.Time, kernelTime Time) {
	closest := time.Duration(math.MaxInt64)
	for range 16 {
		var ts unix.Timespec
		before := time.Now()
		_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &ts) // fails only for an unknown clock
		if gap := time.Since(before); gap < closest {
			closest, runtimeTime, kernelTime = gap, before, Time(ts.Nano())
		}
	}
	return runtimeTime, kernelTime
}()

// Now reads the clock.
func Now() Time { return originTime.Add(time.Since(origin)) }
