package guest

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"
)

const insideVariable = "XROCE_TEST_INSIDE_GUEST"

// Inside reports whether this process was started by Rerun.
func Inside() bool { return os.Getenv(insideVariable) != "" }

// Rerun runs the calling test or subtest again in the guest, where Inside is
// true, and fails unless it passes there.
func (g *Guest) Rerun(t *testing.T) {
	t.Helper()
	program, err := os.Executable()
	if err != nil {
		t.Fatal(err)
	}
	pattern := "^" + strings.ReplaceAll(regexp.QuoteMeta(t.Name()), "/", "$/^") + "$"
	result, err := g.Run(t.Context(), fmt.Sprintf("%s=1 '%s' -test.v -test.run '%s'", insideVariable, program, pattern))
	if err != nil {
		t.Fatal(err)
	}
	if !strings.Contains(result.Stdout, "--- PASS: "+t.Name()+" ") {
		t.Fatalf("the test did not run in the guest:\n%s", result.Stdout)
	}
	t.Log(result.Stdout)
}
