// Package safety_test keeps the promises of docs/security.md: what survives a
// death, a flood or a change of the network, and what one user cannot do to another.
package safety_test

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// serverVariable has the test program serve the offer that is its argument.
const serverVariable = "XROCE_SAFETY_SERVER"

func TestMain(m *testing.M) {
	if os.Getenv(serverVariable) == "" {
		os.Exit(m.Run())
	}
	if err := serve(os.Args[1]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// The user and the group of the tests that need no privileges.
const (
	memberUID   = 4000
	memberGID   = 4242
	memberGroup = "4242"
)

var asMember = []string{"setpriv", fmt.Sprint("--reuid=", memberUID), "--regid=" + memberGroup, "--clear-groups"}

// becomeMember calls f in a host's namespace, on a thread that has the member's IDs
// and no capabilities.
func becomeMember(host *testenv.Host, f func() error) error {
	return host.Do(func() error {
		// The library's calls would change every thread.
		const same = ^uintptr(0)
		set := func(call, id uintptr) {
			if _, _, errno := syscall.RawSyscall(call, same, id, same); errno != 0 {
				panic(errno)
			}
		}
		set(syscall.SYS_SETRESGID, memberGID)
		defer set(syscall.SYS_SETRESGID, 0)
		set(syscall.SYS_SETRESUID, memberUID)
		defer set(syscall.SYS_SETRESUID, 0)
		return f()
	})
}

// runServer starts this program as a server on a host, behind any wrapper.
func runServer(t *testing.T, host *testenv.Host, offer string, wrapper ...string) *xrocetest.Process {
	t.Helper()
	// By this name, a user who may not enter the build directory can run it too.
	program := "/proc/self/fd/9"
	self, err := os.Executable()
	check(t, err)
	script := fmt.Sprintf(`exec 9<"$0" env %s=1 %s %s "$1"`, serverVariable, strings.Join(wrapper, " "), program)
	return xrocetest.Start(t, host.Namespace, "sh", "-c", script, self, offer)
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func wantWords(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Errorf("got error %v, want one with %q", err, word)
		}
	}
}

// xroce runs the command on a host, and returns an error that quotes its output.
func xroce(t *testing.T, host *testenv.Host, args string) error {
	t.Helper()
	return xrocetest.Start(t, host.Namespace, xrocetest.Binary(t), strings.Fields(args)...).Wait()
}

// newerBuild returns an xroce that differs from the usual one in its last byte.
func newerBuild(t *testing.T) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "xroce")
	// Written here, it could stay open in a child that another test is forking.
	check(t, exec.CommandContext(t.Context(), "sh", "-c", `cp "$0" "$1" && echo >>"$1"`, xrocetest.Binary(t), path).Run())
	return path
}

func status(t *testing.T, host *testenv.Host) (s protocol.Status) {
	t.Helper()
	xrocetest.Do(t, host.Namespace, func() (err error) {
		s, err = client.Ask("", protocol.GetStatus)
		return err
	})
	return s
}

func counters(t *testing.T, host *testenv.Host) (c map[string]uint64) {
	t.Helper()
	xrocetest.Do(t, host.Namespace, func() (err error) {
		c, err = client.Ask("", protocol.GetCounters)
		return err
	})
	return c
}

func awaitContexts(t *testing.T, host *testenv.Host, n int) {
	t.Helper()
	xrocetest.Eventually(t, fmt.Sprint(n, " contexts"), func() bool { return len(status(t, host).Contexts) == n })
}

// attachArgs are those that put this run's hook on a host.
func attachArgs(t *testing.T, host *testenv.Host) []string {
	t.Helper()
	return xrocetest.AttachCommand(host, xrocetest.HookMode(t, host))
}

// attach is attachArgs as one string.
func attach(t *testing.T, host *testenv.Host) string {
	t.Helper()
	return strings.Join(attachArgs(t, host), " ")
}

// attachProcesses returns a pair whose hosts have agent processes, in this run's modes.
func attachProcesses(t *testing.T) *testenv.Pair { return attachBoth(t, xrocetest.Mode, "") }

// attachHooks is attachProcesses for what only root's agent has: maps in the kernel,
// takeover and other users. The flags are for B's agent.
func attachHooks(t *testing.T, flags string) *testenv.Pair {
	return attachBoth(t, xrocetest.HookMode, flags)
}

func attachBoth(t *testing.T, mode func(testing.TB, *testenv.Host) loader.Mode, flags string) *testenv.Pair {
	t.Helper()
	pair := testenv.StartPair(t, testenv.Options{})
	modeA, modeB := mode(t, pair.A), mode(t, pair.B)
	check(t, xroce(t, pair.A, fmt.Sprint("attach xr0 --mode ", modeA)))
	check(t, xroce(t, pair.B, fmt.Sprint("attach xr0 --mode ", modeB, " ", flags)))
	if modeA == loader.Native && modeB == loader.Native {
		xrocetest.Eventually(t, "replies from XDP", func() bool { return status(t, pair.A).XDPReplies && status(t, pair.B).XDPReplies })
	}
	return pair
}

// killAgent leaves the host with no agent until the next attach.
func killAgent(t *testing.T, host *testenv.Host) {
	t.Helper()
	xrocetest.KillAgent(t, status(t, host))
}

// awaitExit waits for a process that is not a child, and that nobody may reap.
func awaitExit(t *testing.T, pid int) {
	t.Helper()
	xrocetest.Eventually(t, fmt.Sprint("the end of process ", pid), func() bool { return xrocetest.Exited(pid) })
}

// awaitEvent skips other events, but never takes a device's removal for granted.
func awaitEvent(t *testing.T, device *verbs.Device, want verbs.EventType) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
	defer cancel()
	for {
		event, err := device.Events().Wait(ctx)
		if event.Type == want && err == nil {
			return
		}
		if err != nil || event.Type == verbs.EventDeviceRemoved {
			t.Fatalf("waiting for %q: got %q, %v", want, event.Type, err)
		}
	}
}
