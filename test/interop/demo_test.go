package interop

import (
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv/guest"
)

func TestDemoInTheGuest(t *testing.T) {
	result, err := guest.Boot(t, guest.Options{}).Run(patiently(t), "uname -r && "+xrocetest.Binary(t)+" demo")
	if err != nil {
		t.Fatal(err)
	}
	if out := result.Stdout; !strings.HasPrefix(out, "6.12.") || strings.Count(out, "native XDP mode") != 2 || !strings.Contains(out, "All data was verified") {
		t.Errorf("the demo printed:\n%s", out)
	}
}
