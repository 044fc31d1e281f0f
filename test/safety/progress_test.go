package safety_test

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

// shareOneCore puts this process, and those that it starts, on one core
// until the test ends.
func shareOneCore(t *testing.T) {
	var all, one unix.CPUSet
	check(t, unix.SchedGetaffinity(0, &all))
	for cpu := 0; one.Count() == 0; cpu++ {
		if all.IsSet(cpu) {
			one.Set(cpu)
		}
	}
	pin := func(cpus *unix.CPUSet) {
		for _, thread := range rig.Must(os.ReadDir("/proc/self/task")) {
			_ = unix.SchedSetaffinity(rig.Must(strconv.Atoi(thread.Name())), cpus) // it may have ended
		}
	}
	pin(&one)
	t.Cleanup(func() { pin(&all) })
}

const spinner = "while :; do :; done"

// Each end is a process with the default timeout, and ordinary memory needs the
// target's library to get the core for every packet.
func TestEveryDepthOnOneBusyCore(t *testing.T) {
	pair := attachProcesses(t)
	program := xrocetest.Binary(t)
	shareOneCore(t)
	for order := range 11 {
		depth, test := 1<<order, []string{"read_bw", "send_bw", "write_bw"}[order%3]
		t.Run(fmt.Sprint(test, " at depth ", depth), func(t *testing.T) {
			xrocetest.Start(t, pair.A.Namespace, "sh", "-c", spinner)
			args := []string{"perf", test, "--verify", "--memory", "heap", "-s", "4096", "-t", fmt.Sprint(depth), "-n", fmt.Sprint(max(100, 3*depth))}
			server := xrocetest.Start(t, pair.B.Namespace, program, args...)
			server.Await("aiting")
			client := xrocetest.Start(t, pair.A.Namespace, program, append(args, pair.B.IPv4.String())...)
			check(t, errors.Join(client.Wait(), server.Wait()))
		})
	}
}

func TestSlowReceiverWithTheShortestRNRTimer(t *testing.T) {
	w := rig.Veth(t)
	shareOneCore(t)
	xrocetest.Start(t, w.A.Host.Namespace, "sh", "-c", spinner)
	w.Once(t, "RC", func(c *rig.Case) {
		const messages, pause = 40, 25 * time.Millisecond
		c.Attr.MinRNRTimer, c.Attr.Timeout = 1, 14 // 10 µs and 67 ms
		a, b := c.Connect(verbs.RC)
		began, spent := time.Now(), cpuTime()
		for id := range uint64(messages) {
			a.Post(verbs.SendWR{ID: id, Op: verbs.Send, Local: a.MR.Slice(0, 3000)})
		}
		for id := range uint64(messages) {
			time.Sleep(pause)
			b.Recv(id, 0, 3000)
			b.Received(id, verbs.Success) // first, so that only its timers move the sender
			a.Sent(id, verbs.Success)
		}
		elapsed, naks := time.Since(began), c.Counted(w.B, "nak_rnr")
		c.Logf("%d RNR NAKs and %v of CPU in %v", naks, cpuTime()-spent, elapsed)
		// The timer alone would allow 100 a millisecond, which is all that a core can do.
		if naks < messages/2 || naks > 3*int(elapsed.Milliseconds()) {
			c.Error("want some NAKs, and at most 3 a millisecond")
		}
	})
}

func cpuTime() time.Duration {
	var spent unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_PROCESS_CPUTIME_ID, &spent) // the clock exists
	return time.Duration(spent.Nano())
}
