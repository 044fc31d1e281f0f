//go:build full

package interop

import (
	"testing"

	"github.com/xroce/xroce/testenv/guest"
)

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
