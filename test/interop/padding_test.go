//go:build full

package interop

import (
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
)

// The last packet of each message has fragments, which its ACK keeps as padding.
func TestSoftRoCETakesPaddedACKs(t *testing.T) {
	l := startLabWith(t, agent.Config{Mode: loader.Native})
	xrocetest.Run(t, l.bridge.Switch, "ethtool", "-K", l.host.Port, "gro", "on")
	xrocetest.Eventually(t, "replies from XDP", func() bool { return l.agent.Status().XDPReplies })
	for _, test := range []string{"write_bw", "send_bw"} {
		l.runPerfRole(t, perfCase{test: test, flags: "-m 4096 -s 12000 -n 20", size: 12000, iterations: 20}, false)
	}
	counters, err := l.agent.Counters()
	if err != nil {
		t.Fatal(err)
	}
	if counters["answered_in_xdp"] < 40 {
		t.Errorf("XDP answered %d of 40 messages", counters["answered_in_xdp"])
	}
}
