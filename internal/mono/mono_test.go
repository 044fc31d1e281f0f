package mono_test

import (
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
)

// XDP stamps packets with the kernel's clock, so the origin must be the same.
func TestNowIsTheKernelsMonotonicClock(t *testing.T) {
	kernel := func() mono.Time {
		var ts unix.Timespec
		if err := unix.ClockGettime(unix.CLOCK_MONOTONIC, &ts); err != nil {
			t.Fatal(err)
		}
		return mono.Time(ts.Nano())
	}
	// Now lags by however long the process was held up while it found the origin.
	if before, now, after := kernel(), mono.Now(), kernel(); now < before.Add(-time.Second) || now > after {
		t.Errorf("Now is %d, between the kernel's %d and %d", now, before, after)
	}
}
