package testenv_test

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/fabric"
)

const privateVariable = "TESTENV_TEST_PRIVATE_RUN"

// inPrivateRun has the test go on in a process with a /run of its own, so that it
// neither meets the machine's names nor leaves any. It reports whether this is that process.
func inPrivateRun(t *testing.T) bool {
	if os.Getenv(privateVariable) == "" {
		self, err := os.Executable()
		must(t, err)
		child := testenv.StartPair(t, testenv.Options{}).A.Command(t.Context(), self, "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), privateVariable+"=1")
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return false
	}
	must(t, unix.Mount("tmpfs", "/run", "tmpfs", 0, ""))
	return true
}

func TestLastingNetwork(t *testing.T) {
	if !inPrivateRun(t) {
		return
	}
	for _, count := range []int{2, 3} {
		opts := testenv.Options{MTU: 1500, Queues: 2}
		first, err := testenv.Up(count, opts)
		must(t, err)
		again, err := testenv.Up(count, opts)
		must(t, err)
		last := again[count-1]
		if last.MAC.String() != first[count-1].MAC.String() {
			t.Error("a second Up replaced the network")
		}
		output, err := exec.CommandContext(t.Context(), "ip", "-n", last.Name, "-br", "address", "show", last.Interface).CombinedOutput()
		if err != nil || !strings.Contains(string(output), " UP ") || !strings.Contains(string(output), last.IPv4.String()+"/24") {
			t.Errorf("ip shows %q, %v", output, err)
		}

		_, otherCount := testenv.Up(count+1, opts)
		_, otherOptions := testenv.Up(count, testenv.Options{})
		if !errors.Is(otherCount, testenv.ErrDifferent) || !errors.Is(otherOptions, testenv.ErrDifferent) {
			t.Errorf("asking for other networks gave %v and %v", otherCount, otherOptions)
		}

		for _, want := range []bool{true, false} {
			if found, err := testenv.Down(); found != want || err != nil {
				t.Errorf("Down gave %t, %v; want %t", found, err, want)
			}
		}
		if left, err := os.ReadDir("/run/netns"); len(left) > 0 || err != nil {
			t.Errorf("left behind: %v, %v", left, err)
		}
	}
}

func TestLastingSwitch(t *testing.T) {
	if !inPrivateRun(t) {
		return
	}
	config := testenv.SwitchConfig{Ports: []fabric.Port{{Rate: 1e9}, {Delay: time.Millisecond}}, Seed: 7}
	_, err := testenv.UpSwitch(config, testenv.Options{})
	must(t, err)
	t.Cleanup(func() { _, _ = testenv.Down() })
	hosts, err := testenv.UpSwitch(config, testenv.Options{})
	must(t, err)

	// A refusal has crossed the switch both ways.
	output, _ := exec.CommandContext(t.Context(), "ip", "netns", "exec", hosts[0].Name,
		"env", "LC_ALL=C", "bash", "-c", ": </dev/tcp/"+hosts[1].IPv4.String()+"/9").CombinedOutput()
	status, err := testenv.AskSwitch()
	if !strings.Contains(string(output), "refused") || err != nil || status.Stats[0].Frames == 0 {
		t.Errorf("connecting gave %q, and the switch says %+v, %v", output, status, err)
	}

	config.Seed++
	_, otherSeed := testenv.UpSwitch(config, testenv.Options{})
	_, noSwitch := testenv.Up(2, testenv.Options{})
	if !errors.Is(otherSeed, testenv.ErrDifferent) || !errors.Is(noSwitch, testenv.ErrDifferent) {
		t.Errorf("asking for other networks gave %v and %v", otherSeed, noSwitch)
	}

	pid, err := exec.CommandContext(t.Context(), "ip", "netns", "pids", testenv.SwitchName).Output()
	must(t, err)
	namespace := "/proc/" + strings.TrimSpace(string(pid)) + "/ns/net"
	_, before := os.Stat(namespace)
	_, err = testenv.Down()
	must(t, err)
	if _, after := os.Stat(namespace); before != nil || after == nil {
		t.Errorf("looking for the switch's process gave %v before Down and %v after", before, after)
	}
}
