package engine

import (
	"fmt"
	"os"
	"runtime"
)

// spareCore reports whether the threads that can run now have a CPU each. If the
// kernel does not say, they do.
func spareCore() bool {
	text, _ := os.ReadFile("/proc/loadavg")
	var average float64
	var runnable int
	_, _ = fmt.Sscanf(string(text), "%f %f %f %d/", &average, &average, &average, &runnable)
	return runnable <= runtime.NumCPU()
}
