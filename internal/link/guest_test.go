//go:build full

package link

import (
	"os"
	"strings"
	"testing"

	"github.com/xroce/xroce/testenv/guest"
)

// The guest's kernel has a fixed budget for each send, and publishes its
// progress late.
func TestOnGuestKernel(t *testing.T) {
	self, err := os.Executable()
	must(t, err)
	result, err := guest.Boot(t, guest.Options{CPUs: 2}).Run(t.Context(), self+" -test.v -test.skip "+t.Name())
	must(t, err)
	if !strings.Contains(result.Stdout, "--- PASS: TestFullBatchesArriveIntact") {
		t.Errorf("the links were not tested:\n%s", result.Stdout)
	}
}
