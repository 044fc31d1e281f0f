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

// The runtime reads the same clock without a system call but hides its origin.
var origin, originTime = func() (time.Time, Time) {
	var ts unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &ts) // fails only for an unknown clock
	return time.Now(), Time(ts.Nano())
}()

// Now reads the clock.
func Now() Time { return originTime.Add(time.Since(origin)) }
