//go:build full

package xdp_test

import (
	"os"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/guest"
)

// The guest's kernel corrupts its page pool if a program cuts a fragment off a frame.
func TestJumboFramesLeaveTheGuestsKernelWhole(t *testing.T) {
	g := guest.Boot(t, guest.Options{})
	run := func(command string) string {
		t.Helper()
		result, err := g.Run(t.Context(), command)
		if err != nil {
			t.Fatal(err)
		}
		return result.Stdout
	}
	const test = "TestJumboFramesAreAnsweredInXDP"
	if out := run(rig.Must(os.Executable()) + " -test.v -test.run " + test); !strings.Contains(out, "--- PASS: "+test) {
		t.Errorf("no frames were sent:\n%s", out)
	}
	run(xrocetest.Binary(t) + " demo")
	if got := run("cat /proc/sys/kernel/tainted; dmesg | grep -E 'BUG|WARNING' || true"); got != "0\n" {
		t.Errorf("the kernel's taint and complaints:\n%s", got)
	}
}
