package testenv_test

import (
	"bufio"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/xroce/xroce/testenv"
)

const ownerVariable = "TESTENV_TEST_OWNER"

// startDaemon leaves a process in the host that is nobody's child, in a session
// of its own.
func startDaemon(t *testing.T, host *testenv.Host) int {
	t.Helper()
	output, err := host.Command(t.Context(), "sh", "-c", "setsid sleep 100 >/dev/null 2>&1 & echo $!").Output()
	must(t, err)
	pid, err := strconv.Atoi(strings.TrimSpace(string(output)))
	must(t, err)
	return pid
}

// running is false for a process that has ended, reaped or not.
func running(pid int) bool {
	_, err := os.Stat(fmt.Sprintf("/proc/%d/ns/net", pid))
	return err == nil
}

func TestCloseEndsOnlyItsOwnDaemons(t *testing.T) {
	closed, open := testenv.StartPair(t, testenv.Options{}), testenv.StartPair(t, testenv.Options{})
	doomed, spared := startDaemon(t, closed.B), startDaemon(t, open.B)
	late := closed.A.Command(t.Context(), "true")
	must(t, closed.Close())
	if running(doomed) || !running(spared) {
		t.Errorf("running: %t in the closed network, %t in the open one", running(doomed), running(spared))
	}
	if output, err := late.CombinedOutput(); err == nil || !strings.Contains(string(output), "closed") {
		t.Errorf("a command in the closed network gave %q, %v", output, err)
	}
}

func TestKilledOwnerLeavesNoDaemon(t *testing.T) {
	if os.Getenv(ownerVariable) != "" {
		fmt.Println(startDaemon(t, testenv.StartPair(t, testenv.Options{}).A))
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	owner := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+t.Name()+"$")
	owner.Env = append(os.Environ(), ownerVariable+"=1")
	owner.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	_, err := owner.StdinPipe()
	must(t, err)
	output, err := owner.StdoutPipe()
	must(t, err)
	must(t, owner.Start())
	var daemon int
	_, err = fmt.Fscanln(bufio.NewReader(output), &daemon)
	must(t, err)
	if !running(daemon) {
		t.Fatal("the daemon did not start")
	}
	must(t, syscall.Kill(-owner.Process.Pid, syscall.SIGKILL))
	_ = owner.Wait()
	await(t, "the daemon to end", func() bool { return !running(daemon) })
}
