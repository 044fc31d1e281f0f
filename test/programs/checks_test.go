package programs

import (
	"os/exec"
	"strings"
	"testing"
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
	n := startLab(t).client
	for name := range strings.FieldsSeq(string(names)) {
		t.Run(name, func(t *testing.T) {
			if name == "no_allocation" {
				t.Setenv("GOGC", "off")
			}
			before := n.count(t, "placed_in_xdp")
			n.run(t, program+" "+name)
			if placed := n.count(t, "placed_in_xdp") > before; strings.HasPrefix(name, "device_memory") && !placed {
				t.Error("XDP placed nothing")
			}
		})
	}
}
