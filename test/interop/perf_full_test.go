//go:build full

package interop

import (
	"fmt"
	"testing"

	"github.com/xroce/xroce/cmd/xroce/perf"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv/guest"
)

func TestPerfAgainstStockTools(t *testing.T) { startLab(t).perfAgainstStockTools(t) }

func (l lab) perfAgainstStockTools(t *testing.T) {
	for _, test := range perf.Tests() {
		small, large, ipv6 := plainCase(test, "-m 1024"), plainCase(test, "-m 4096"), plainCase(test, "")
		small.ownFlags, large.ownFlags, ipv6.ipv6 = "--memory heap", "--verify", true
		for _, c := range []perfCase{small, large, ipv6} {
			l.runPerfCase(t, c)
		}
	}
}

func TestPerfThroughTheCM(t *testing.T) {
	l := startLab(t)
	for _, test := range perf.Tests() {
		l.runPerfCase(t, plainCase(test, "-R"))
	}
	l.runPerfCase(t, perfCase{test: "read_bw", flags: "-R -b -q 3 -s 64 -n 20", size: 64, iterations: 60})
}

func TestPerfWithXroceInTheGuest(t *testing.T) {
	l, binary := startLab(t), xrocetest.Binary(t)
	// XDP takes the packets before Soft-RoCE could, so it can stay.
	if _, err := l.guest.Run(patiently(t), binary+" attach "+guest.Interface); err != nil {
		t.Fatal(err)
	}
	for i, test := range perf.Tests() {
		// Take turns, so that each verb meets both roles, memories and IP versions.
		guestServes, memory := test.Latency, []string{"device", "heap"}[(i+i/2)%2]
		flags := fmt.Sprintf("perf %s %s -u 18 --verify --json --memory %s", test, plainCase(test, "").flags, memory)
		if i%4 >= 2 {
			flags += " --ipv6"
		}
		t.Run(flags, func(t *testing.T) {
			var job *guest.Job
			var outside *xrocetest.Process
			if guestServes {
				job = l.startInGuest(t, binary+" "+flags)
				if err := job.Await(patiently(t), "Waiting for a client"); err != nil {
					t.Fatal(err)
				}
				outside = l.startXroce(t, flags+" "+l.guest.IPv4.String())
			} else {
				outside = l.startXroce(t, flags)
				outside.Await("Waiting for a client")
				job = l.startInGuest(t, binary+" "+flags+" "+l.host.IPv4.String())
			}
			inside, err := job.Wait(patiently(t))
			if err != nil {
				t.Fatal(err)
			}
			if err := outside.Wait(); err != nil {
				t.Fatal(err)
			}
			stdout := outside.Stdout()
			if !guestServes {
				stdout = inside.Stdout
			}
			if row := lastResult(t, stdout); !row.Verified || row.Iterations != 20 {
				t.Errorf("the client reports %s", stdout)
			}
		})
	}
}

func TestPerfFlagsAgainstStockTools(t *testing.T) {
	const group = "255:5:0:0:0:0:0:0:0:0:0:0:0:0:0:7"
	l := startLab(t)
	// Soft-RoCE joins a group's MAC address only, so its IP stack would drop the packets.
	// The guest then sends nothing out to this group, so xroce listens to another.
	if _, err := l.guest.Run(patiently(t), "ip address add ff05::7/128 autojoin dev "+guest.Interface); err != nil {
		t.Fatal(err)
	}
	for _, c := range []perfCase{
		{test: "write_lat", flags: "-a -n 5", size: 8 << 20, iterations: 5},
		{test: "read_bw", flags: "-a -n 5", size: 8 << 20, iterations: 5},
		{test: "write_bw", flags: "-b -s 64 -n 200", size: 64, iterations: 200},
		{test: "send_bw", flags: "-b -s 64 -n 200", size: 64, iterations: 200},
		{test: "atomic_bw", flags: "-b -A CMP_AND_SWAP -n 200", size: 8, iterations: 200},
		{test: "write_bw", flags: "-q 4 -s 64 -n 200 -l 10", size: 64, iterations: 800},
		{test: "send_bw", flags: "-q 4 --use-srq -s 64 -n 200", size: 64, iterations: 800},
		{test: "write_bw", flags: "-D 1 -s 1024", size: 1024},
		{test: "send_bw", flags: "-D 1 -s 1024", size: 1024},
		{test: "write_bw", flags: "-R -D 3 -s 1024", size: 1024}, // long enough to probe the peer
		{test: "write_lat", flags: "-D 1", size: 2},
		{test: "send_lat", flags: "-D 1", size: 2},
		{test: "read_lat", flags: "-n 20", ownFlags: "-e", size: 2, iterations: 20},
		{test: "write_bw", flags: "-c UC -s 9001 -n 20", size: 9001, iterations: 20},
		{test: "send_lat", flags: "-c UC -s 9001 -n 20", size: 9001, iterations: 20},
		{test: "send_bw", flags: "-c UD -a -n 10 -m 256", size: 256, iterations: 10},
		{test: "send_lat", flags: "-c UD -a -n 10 -m 256", ipv6: true, size: 256, iterations: 10},
		{test: "send_bw", flags: "-g -s 64 -n 20 -M " + group, ownFlags: "-M ff05::17", ipv6: true, size: 64, iterations: 20},
		{test: "send_lat", flags: "-g -n 20 -M " + group, ownFlags: "-M ff05::17", ipv6: true, size: 2, iterations: 20},
	} {
		l.runPerfCase(t, c)
	}
}
