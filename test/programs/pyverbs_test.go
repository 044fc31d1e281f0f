//go:build full

package programs

import (
	"context"
	"encoding/json"
	"os"
	"strings"
	"testing"
	"time"
)

// A pyverbsResult is the end of one case of rdma-core's own suite.
type pyverbsResult struct {
	// Outcome is "pass", "skip" or "fail".
	Outcome, Detail string
}

// pyverbsSkips pins how many vendor-neutral cases are skipped for each cause, by
// the words of the suite in rdma-core 44. docs/programs.md explains them.
var pyverbsSkips = map[string]int{
	"dmabuf":                       10,
	"QP type 8":                    6,
	"Raw Packet QP":                5,
	"Extended CQ is not supported": 4,
	"Some object imports":          1,
	"Importing a device":           1,
}

const (
	pyverbsPasses = 140
	// Cases that need huge pages pass or are skipped, as the machine has them.
	pyverbsHugePageCases = 3
	pyverbsPatience      = 10 * time.Minute
)

func parsePyverbs(t *testing.T, file string) (results map[string]pyverbsResult) {
	t.Helper()
	text, err := os.ReadFile(file)
	if err == nil {
		err = json.Unmarshal(text, &results)
	}
	if err != nil {
		t.Fatal(err)
	}
	return results
}

func (n node) runPyverbs(t *testing.T) map[string]pyverbsResult {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), pyverbsPatience)
	defer cancel()
	file := t.TempDir() + "/results"
	if out, err := n.Command(ctx, xroce, "run", "testdata/run-pyverbs", file, "--dev", "xroce_xr0").CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return parsePyverbs(t, file)
}

func TestPyverbs(t *testing.T) {
	passes, hugePageCases, skips := 0, 0, map[string]int{}
	for name, result := range startLab(t).client.runPyverbs(t) {
		switch {
		case result.Outcome == "fail":
			t.Errorf("%s failed:\n%s", name, result.Detail)
		case strings.Contains(name, "huge"):
			hugePageCases++
		case result.Outcome == "pass":
			passes++
		default:
			skips[skipCause(name, result.Detail)]++
		}
	}
	if passes != pyverbsPasses || hugePageCases != pyverbsHugePageCases {
		t.Errorf("%d cases passed and %d need huge pages, want %d and %d", passes, hugePageCases, pyverbsPasses, pyverbsHugePageCases)
	}
	for cause, want := range pyverbsSkips {
		if skips[cause] != want {
			t.Errorf("%d cases were skipped for %q, want %d", skips[cause], cause, want)
		}
		delete(skips, cause)
	}
	for cause := range skips {
		t.Errorf("unexpected skip of %s", cause)
	}
}

func skipCause(name, detail string) string {
	for cause := range pyverbsSkips {
		if strings.Contains(detail, cause) {
			return cause
		}
	}
	return name + ": " + detail
}
