//go:build full

package link

import (
	"runtime"
	"testing"

	"golang.org/x/sys/unix"
)

func TestAnotherCPUWaitsForEarlierFrames(t *testing.T) {
	r, _ := shapedRig(t, "packet", stalled, 2*batchSize)
	runtime.LockOSThread() // The thread ends with the test, and its affinity with it.
	var allowed unix.CPUSet
	must(t, unix.SchedGetaffinity(0, &allowed))
	if allowed.Count() < 2 {
		t.Fatal("this test needs two CPUs")
	}
	cpu := -1
	moveOn := func() {
		cpu++
		for !allowed.IsSet(cpu) {
			cpu++
		}
		var only unix.CPUSet
		only.Set(cpu)
		must(t, unix.SchedSetaffinity(0, &only))
	}

	moveOn()
	for range 2 {
		r.queueShaped(batchSize / 2)
		if !r.Flush() {
			t.Fatal("frames from the same CPU were held back")
		}
	}
	moveOn()
	r.queueShaped(1)
	if r.Flush() {
		t.Error("a frame was sent that could overtake the others")
	}
	r.flush()
}
