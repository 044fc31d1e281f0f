package main

import (
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

func TestLogOutlastsAnAgentThatStopsUnasked(t *testing.T) {
	t.Parallel()
	host := testenv.StartPair(t, testenv.Options{}).A
	// In a /run of its own, no other test's attach sweeps the log.
	shell := xrocetest.Start(t, host.Namespace, "unshare", "--mount", "sh", "-c", `
		mount -t tmpfs run /run && "$0" attach xr0 --mode generic && "$0" status --json
		echo started; exec sleep 60`, xrocetest.Binary(t))
	shell.Await("started")
	var status protocol.Status
	check(t, json.NewDecoder(strings.NewReader(shell.Stdout())).Decode(&status))
	xrocetest.IP(t, host.Namespace, "link set xr0 xdpgeneric off")
	awaitSupervisorExit(t, status)
	log, err := os.ReadFile(fmt.Sprintf("/proc/%d/root%s", shell.Pid, status.Log))
	check(t, err)
	wantMatches(t, string(log), `stopped.*"error"`)
}
