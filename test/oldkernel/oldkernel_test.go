//go:build full

package oldkernel_test

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv/guest"
)

// The guest has no disk to flush to, and tshark's test does not involve the kernel. Before
// Linux 6.2 an attached device sends no trains.
const notInTheGuest = "PersistentFlush|Tshark|SegmentedTrains"

func TestOnTheOldestKernel(t *testing.T) {
	series := cmp.Or(os.Getenv("XROCE_OLDEST_KERNEL"), "6.1")
	xroce := xrocetest.Binary(t)
	g := guest.Boot(t, guest.Options{Kernel: series, MemoryMiB: 2048, Lifetime: 30 * time.Minute})
	run := func(t *testing.T, command string) string {
		t.Helper()
		result, err := g.Run(t.Context(), command)
		if err != nil {
			t.Fatalf("%v\n%s", err, result.Stdout)
		}
		return result.Stdout
	}
	t.Run("demo", func(t *testing.T) {
		out := run(t, "uname -r && "+xroce+" demo")
		if !strings.HasPrefix(out, series+".") || strings.Count(out, "native XDP mode") != 2 || !strings.Contains(out, "All data was verified") {
			t.Errorf("the demo printed:\n%s", out)
		}
	})
	for _, suite := range []struct{ name, modes, tests string }{
		{"transport", "native,tc", "."},
		{"transport", "native", "StoppedTarget|XDPAnswersEveryShortREAD"},
		{"safety", "tc", "AgentInAnotherPIDNamespace"},
		{"firewall", "tc", "AnOpenPort|Trains|Egress"},
	} {
		t.Run(suite.name+","+suite.modes, func(t *testing.T) {
			program := filepath.Join(t.TempDir(), suite.name+".test")
			if out, err := exec.CommandContext(t.Context(), "go", "test", "-c", "-o", program, "../"+suite.name).CombinedOutput(); err != nil {
				t.Fatalf("%v\n%s", err, out)
			}
			out := run(t, fmt.Sprintf("XROCE_BINARY=%s XROCE_TEST_MODE=%s %s -test.v -test.short -test.run '%s' -test.skip '%s'",
				xroce, suite.modes, program, suite.tests, notInTheGuest))
			if !strings.Contains(out, "--- PASS") {
				t.Errorf("no test ran:\n%s", out)
			}
		})
	}
}
