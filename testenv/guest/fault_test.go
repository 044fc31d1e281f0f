//go:build full

package guest_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/xroce/xroce/testenv/guest"
)

// A recorder keeps the errors that would fail a test.
type recorder struct {
	testing.TB
	errors string
}

func (r *recorder) Error(args ...any) { r.errors += fmt.Sprintln(args...) }

func TestAnUnsoundGuestFailsTheTest(t *testing.T) {
	const powerOff = "/run/busybox poweroff -f; sleep 1000"
	for _, c := range []struct {
		name, command, want string
		stops               bool
	}{
		{"taint", "echo 64 >/proc/sys/kernel/tainted", "tainted is 64", false},
		{"warning", "echo 'WARNING: made up' >/dev/kmsg", "WARNING: made up", false},
		{"bug, then gone", "echo 'BUG: made up' >/dev/kmsg; " + powerOff, "fault:", true},
		{"panic", "echo c >/proc/sysrq-trigger", "Kernel panic", true},
		{"gone", powerOff, "stopped before the command finished", true},
	} {
		var test recorder
		t.Run(c.name, func(t *testing.T) {
			test.TB = t
			t.Cleanup(func() {
				if !strings.Contains(test.errors, c.want) {
					t.Errorf("no %q among the test's errors: %s", c.want, test.errors)
				}
			})
			_, err := guest.Boot(&test, guest.Options{}).Run(t.Context(), c.command)
			if stopped := err != nil && strings.Contains(err.Error(), "the guest stopped"); stopped != c.stops {
				t.Errorf("the command ended with %v", err)
			}
		})
	}
}
