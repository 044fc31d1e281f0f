//go:build full

package main

import (
	"encoding/json"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/namespace/holders"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

func TestAgentsGoWithTheirContainer(t *testing.T) {
	t.Parallel()
	if !holders.Complete() {
		t.Fatal("a supervisor must see all of the machine's processes; run this test in the initial PID namespace")
	}
	outer := testenv.StartPair(t, testenv.Options{}).A
	container := xrocetest.Start(t, outer.Namespace, "unshare", "--net", "sh", "-c", `
		ip link add one type veth peer name two && "$0" attach one && "$0" attach two && "$0" status --json
		echo started; exec sleep 60`, xrocetest.Binary(t))
	container.Await("started")
	var agents [2]protocol.Status
	decoder := json.NewDecoder(strings.NewReader(container.Stdout()))
	for i := range agents {
		check(t, decoder.Decode(&agents[i]))
		agent, err := os.FindProcess(agents[i].AgentPID)
		check(t, err)
		t.Cleanup(func() { _ = agent.Signal(syscall.SIGTERM) }) // the network's watchdog does not reach them
	}
	time.Sleep(2 * abandonedInterval)
	if xrocetest.Exited(agents[0].AgentPID) || xrocetest.Exited(agents[1].AgentPID) {
		t.Fatal("an agent has left a container that still runs")
	}
	check(t, container.Kill())
	for _, status := range agents {
		awaitSupervisorExit(t, status)
		if !xrocetest.Exited(status.AgentPID) {
			t.Errorf("the agent of %s is still there", status.Interface)
		}
	}
}
