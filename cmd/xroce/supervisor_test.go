package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/xroce/xroce/cmd/xroce/logfile"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

// supervised returns a host with a background agent.
func supervised(t *testing.T, flags string) (*testenv.Host, protocol.Status) {
	t.Helper()
	host := testenv.StartPair(t, testenv.Options{}).A
	succeed(t, host, "attach xr0 "+flags)
	return host, supervisedStatus(t, host)
}

func supervisedStatus(t *testing.T, host *testenv.Host) protocol.Status {
	t.Helper()
	status := statusOf(t, host)
	if status.SupervisorPID == 0 || status.Log == "" {
		t.Fatalf("there is no supervisor, or no log: %+v", status)
	}
	return status
}

func awaitRestart(t *testing.T, host *testenv.Host, before protocol.Status) (after protocol.Status) {
	t.Helper()
	xrocetest.Eventually(t, "a new agent", func() bool {
		err := host.Do(func() (err error) {
			after, err = client.Ask("", protocol.GetStatus)
			return err
		})
		return err == nil && after.AgentPID != before.AgentPID
	})
	return after
}

// duringThePause kills the agent, and holds its supervisor back while act runs.
func duringThePause(t *testing.T, status protocol.Status, act func()) {
	t.Helper()
	check(t, syscall.Kill(status.SupervisorPID, syscall.SIGSTOP))
	xrocetest.Kill(t, status.AgentPID)
	act()
	check(t, syscall.Kill(status.SupervisorPID, syscall.SIGCONT))
}

func awaitSupervisorExit(t *testing.T, status protocol.Status) {
	t.Helper()
	xrocetest.Eventually(t, "the supervisor to exit", func() bool { return xrocetest.Exited(status.SupervisorPID) })
}

func wantNothingLeft(t *testing.T, host *testenv.Host, status protocol.Status) {
	t.Helper()
	awaitSupervisorExit(t, status)
	xrocetest.Eventually(t, "the log to go", func() bool {
		_, err := os.Stat(status.Log)
		return errors.Is(err, fs.ErrNotExist)
	})
	if links := describeLinks(t, host); strings.Contains(links, "xdp") || strings.Contains(links, "xroce-tc") {
		t.Errorf("the program is still there:\n%s", links)
	}
	if sockets := xrocetest.Run(t, host.Namespace, "ss", "-Hxl"); sockets != "" {
		t.Errorf("an agent is still there: %s", sockets)
	}
}

func TestCrashedAgentComesBack(t *testing.T) {
	t.Parallel()
	pair := attachedPair(t, "--cc none --metrics 9479")
	a, b := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)
	end, _ := xrocetest.Connect(t, a, pair.A.IPv4, b, pair.B.IPv4)
	before := supervisedStatus(t, pair.B)
	if text := succeed(t, pair.B, "status"); !strings.Contains(text, before.Log) || before.Log == statusOf(t, pair.A).Log {
		t.Errorf("%s is not shown, or not this namespace's own:\n%s", before.Log, text)
	}

	check(t, syscall.Kill(before.AgentPID, syscall.SIGABRT)) // which the runtime reports as it does a panic
	after := awaitRestart(t, pair.B, before)
	if after.Congestion != "none" || len(after.Contexts) != 1 || after.Contexts[0].Memory != before.Contexts[0].Memory {
		t.Errorf("%+v became %+v", before, after)
	}
	check(t, end.Transfer())
	xrocetest.Connect(t, a, pair.A.IPv6, b, pair.B.IPv6)
	xrocetest.Eventually(t, "metrics", func() bool { return xrocetest.Run(t, pair.B.Namespace, "ss", "-Hltn") != "" })
	log, err := os.ReadFile(after.Log)
	check(t, err)
	wantMatches(t, string(log), `context opened`, `^goroutine \d+`, `the agent is down`, `context adopted`)

	// Whoever killed the agent in order to attach again may come after the restart.
	succeed(t, pair.B, "attach xr0 --cc dcqcn")
	awaitSupervisorExit(t, before)
	last := supervisedStatus(t, pair.B)
	if _, err := os.Stat(last.Log); err != nil || last.Congestion != "dcqcn" {
		t.Errorf("got %+v, %v", last, err)
	}
	check(t, end.Transfer())
	succeed(t, pair.B, "detach xr0 --force")
	wantNothingLeft(t, pair.B, last)
}

func TestSupervisorLeavesNothingBehind(t *testing.T) {
	t.Parallel()
	for name, end := range map[string]func(*testing.T, *testenv.Host, protocol.Status){
		"signal": func(t *testing.T, _ *testenv.Host, s protocol.Status) {
			check(t, syscall.Kill(s.SupervisorPID, syscall.SIGTERM))
		},
		"signal in the pause": func(t *testing.T, _ *testenv.Host, s protocol.Status) {
			duringThePause(t, s, func() { check(t, syscall.Kill(s.SupervisorPID, syscall.SIGTERM)) })
		},
		"detach in the pause": func(t *testing.T, host *testenv.Host, s protocol.Status) {
			duringThePause(t, s, func() { succeed(t, host, "detach xr0") })
		},
		"interface deleted in the pause": func(t *testing.T, host *testenv.Host, s protocol.Status) {
			duringThePause(t, s, func() { xrocetest.IP(t, host.Namespace, "link delete xr0") })
		},
		"both killed": func(t *testing.T, host *testenv.Host, s protocol.Status) {
			xrocetest.KillAgent(t, s)
			succeed(t, host, "detach xr0")
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			host, status := supervised(t, "")
			end(t, host, status)
			wantNothingLeft(t, host, status)
		})
	}
}

func TestSupervisorLetsADeletedNamespaceGo(t *testing.T) {
	t.Parallel()
	host := testenv.StartPair(t, testenv.Options{}).A
	name := fmt.Sprint("xroce-supervised-", os.Getpid())
	holder := xrocetest.Start(t, host.Namespace, "sh", "-c", "echo inside; exec sleep 60")
	holder.Await("inside")
	check(t, exec.CommandContext(t.Context(), "ip", "netns", "attach", name, fmt.Sprint(holder.Pid)).Run())
	unname := func() { _ = exec.Command("ip", "netns", "delete", name).Run() }
	t.Cleanup(unname)
	succeed(t, host, "attach xr0")
	status := supervisedStatus(t, host)
	duringThePause(t, status, unname)
	wantNothingLeft(t, host, status)
}

// The first supervisor must not bring back flags that have been replaced.
func TestSupervisorTakesOverOnlyItsOwnProgram(t *testing.T) {
	t.Parallel()
	host, first := supervised(t, "--group 4242")
	duringThePause(t, first, func() {
		succeed(t, host, "attach xr0")
		xrocetest.KillAgent(t, supervisedStatus(t, host))
	})
	awaitSupervisorExit(t, first)
	refuse(t, host, "status", "no xroce agent")
	succeed(t, host, "detach xr0")
	wantNothingLeft(t, host, first)
}

// Each hook has a program of its own, which the supervisor must know for the agent's.
func TestAgentComesBackAfterChangingItsMode(t *testing.T) {
	t.Parallel()
	host := testenv.StartPair(t, testenv.Options{}).A
	xrocetest.IP(t, host.Namespace, "link delete xr0", "tuntap add xr0 mode tap", "link set xr0 up mtu 9000")
	succeed(t, host, "attach xr0")
	awaitMode(t, host, "tc")
	xrocetest.IP(t, host.Namespace, "link set xr0 mtu 1500")
	awaitMode(t, host, "native")
	before := supervisedStatus(t, host)
	xrocetest.Kill(t, before.AgentPID)
	after := awaitRestart(t, host, before)
	succeed(t, host, "detach xr0")
	wantNothingLeft(t, host, after)
}

func TestMovedInterfaceLosesTheProgram(t *testing.T) {
	t.Parallel()
	for name, when := range map[string]func(*testing.T, protocol.Status, func()){
		"under the agent": func(_ *testing.T, _ protocol.Status, move func()) { move() },
		"in the pause":    duringThePause,
	} {
		for _, mode := range []string{"generic", "tc"} {
			t.Run(name+","+mode, func(t *testing.T) {
				t.Parallel()
				pair := testenv.StartPair(t, testenv.Options{})
				xrocetest.IP(t, pair.A.Namespace, "link add nomad type veth")
				succeed(t, pair.A, "attach nomad --mode "+mode)
				var status protocol.Status
				check(t, json.Unmarshal([]byte(succeed(t, pair.A, "status --json")), &status))
				when(t, status, func() { xrocetest.IP(t, pair.A.Namespace, "link set nomad netns "+pair.B.Path()) })
				awaitSupervisorExit(t, status)
				logfile.Sweep() // an agent that stops unasked leaves its log
				wantNothingLeft(t, pair.B, status)
			})
		}
	}
}
