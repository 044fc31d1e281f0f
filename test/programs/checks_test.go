package programs

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
)

func compileChecks(t *testing.T) string {
	return compile(t, "cc", "checks", "-libverbs", "-lrdmacm", "-pthread")
}

// TestChecks runs the C program in testdata/checks, which is linked with the
// system's libraries as any other would be.
func TestChecks(t *testing.T) {
	program := compileChecks(t)
	names, err := exec.Command(program).Output()
	if err != nil || len(names) == 0 {
		t.Fatalf("list the checks: %q, %v", names, err)
	}
	host := testenv.StartPair(t, testenv.Options{}).A
	config := xrocetest.Config(t, host)
	if config.Mode != loader.Socket {
		config.Group = "60100" // for limits.c
	}
	n := node{host, xrocetest.Attach(t, host, config)}
	for name := range strings.FieldsSeq(string(names)) {
		t.Run(name, func(t *testing.T) {
			if name == "no_allocation" {
				t.Setenv("GOGC", "off")
			}
			before := n.count(t, "placed_in_xdp")
			n.run(t, program+" "+name)
			placed := n.count(t, "placed_in_xdp") > before
			if strings.HasPrefix(name, "device_memory") && config.Mode != loader.Socket && !placed {
				t.Error("XDP placed nothing")
			}
		})
	}
}
