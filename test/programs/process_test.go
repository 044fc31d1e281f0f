package programs

import (
	"path/filepath"
	"strconv"
	"testing"

	"golang.org/x/sys/unix"
)

// TestHosts loads the library into processes that have runtimes or limits of their own.
func TestHosts(t *testing.T) {
	n := startLab(t).client
	t.Run("AddressSanitizer", func(t *testing.T) {
		n.run(t, compile(t, "cc", "sanitized", "-fsanitize=address", "-libverbs", "-lrdmacm"))
	})
	t.Run("Go", func(t *testing.T) {
		program := filepath.Join(prefix, "gohost")
		output(t, "env", "CGO_ENABLED=1", "go", "build", "-buildvcs=false", "-o", program, "./testdata/gohost")
		n.run(t, program)
	})
	t.Run("one CPU", func(t *testing.T) {
		var allowed unix.CPUSet
		if err := unix.SchedGetaffinity(0, &allowed); err != nil {
			t.Fatal(err)
		}
		cpu := 0
		for !allowed.IsSet(cpu) {
			cpu++
		}
		n.run(t, "taskset -c "+strconv.Itoa(cpu)+" "+compileChecks(t)+" affinity_and_limits")
	})
}
