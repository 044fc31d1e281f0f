//go:build full

package interop

import (
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/loader"
)

// The guest gets xroce's trains as the kernel has cut them apart, and checks each ICRC.
func TestSocketsAgainstSoftRoCE(t *testing.T) {
	l := startLabWith(t, agent.Config{Mode: loader.Socket})
	t.Run("features", l.transportFeatures)
	t.Run("perftest", l.perfAgainstStockTools)
	t.Run("trains", func(t *testing.T) {
		for _, test := range []string{"write_bw", "read_bw", "send_bw"} {
			l.runPerfCase(t, perfCase{test: test, flags: "-m 1024 -s 65536 -n 20", size: 65536, iterations: 20})
		}
	})
	t.Run("CM", cmLab{lab: l}.connectionManager)
	counters, err := l.agent.Counters()
	if err != nil || counters["rx_packets"] == 0 || counters["drop_bad_icrc"] != 0 {
		t.Errorf("%d packets arrived, %d with a wrong ICRC; %v", counters["rx_packets"], counters["drop_bad_icrc"], err)
	}
}
