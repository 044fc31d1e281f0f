// Package noroot_test uses xroce as nobody, where nothing is attached. Every program
// runs as it would in a container on Linux 5.10, and dies if it calls bpf.
package noroot_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

// These are copies that any user can run. program is this one.
var xroce, program string

func TestMain(m *testing.M) {
	if len(os.Args) > 1 && roles[os.Args[1]] != nil {
		exitIf(roles[os.Args[1]](os.Args[2:]))
		return
	}
	dir, err := os.MkdirTemp("", "xroce-noroot")
	exitIf(err)
	xroce, program = filepath.Join(dir, "xroce"), filepath.Join(dir, "program")
	status := 1
	if err := install(dir); err != nil {
		fmt.Fprintln(os.Stderr, err)
	} else {
		status = m.Run()
	}
	_ = os.RemoveAll(dir) // it is only temporary
	os.Exit(status)
}

func install(dir string) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	command, err := xrocetest.BuildBinary()
	if err != nil {
		return err
	}
	for _, step := range [][]string{{"cp", command, xroce}, {"cp", self, program}, {"chmod", "-R", "a+rX", dir}} {
		if out, err := exec.Command(step[0], step[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", step, err, out)
		}
	}
	return nil
}

func exitIf(err error) {
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

const nobodyUID, otherUID = 65534, 4000

// A user runs programs on a host.
type user struct {
	*testenv.Host
	t       *testing.T
	uid     int
	wrapper []string
}

func nobody(t *testing.T, host *testenv.Host) user { return user{Host: host, t: t, uid: nobodyUID} }
func other(t *testing.T, host *testenv.Host) user  { return user{Host: host, t: t, uid: otherUID} }

// inUserNamespace returns the same user, inside a new one with that mapping for each program.
func (u user) inUserNamespace(mapping string) user {
	u.wrapper = []string{"unshare", "--user", mapping}
	return u
}

func (u user) start(command ...string) *xrocetest.Process {
	u.t.Helper()
	const bare = `mount -t tmpfs -o ro none /sys && mount -t tmpfs -o ro none /run && exec "$@"`
	drop := []string{"setpriv", fmt.Sprint("--reuid=", u.uid), fmt.Sprint("--regid=", u.uid), "--clear-groups"}
	args := slices.Concat([]string{"-c", bare, "sh"}, drop, u.wrapper, []string{program, "confine"}, command)
	p := xrocetest.Start(u.t, u.Namespace, "sh", args...)
	u.t.Cleanup(func() {
		if u.t.Failed() && p.Stderr() != "" {
			u.t.Logf("%s: %s", command, p.Stderr())
		}
	})
	return p
}

// run returns the output of a command that must succeed.
func (u user) run(command ...string) string {
	u.t.Helper()
	p := u.start(command...)
	if err := p.Wait(); err != nil {
		u.t.Fatalf("%s: %v", command, err)
	}
	return p.Stdout()
}

// fails requires a command to fail, with output that matches.
func (u user) fails(want string, command ...string) {
	u.t.Helper()
	p := u.start(command...)
	if p.Wait() == nil {
		u.t.Fatalf("%s succeeded:\n%s", command, p.Stdout())
	}
	requireMatch(u.t, want, p.Stdout()+p.Stderr())
}

// serve starts an echo server on the CM's port of every device.
func (u user) serve(port string) *xrocetest.Process {
	u.t.Helper()
	p := u.start(program, "echo", "[::]:"+port)
	p.Await("listening")
	return p
}

func (u user) status(iface string) (status protocol.Status) {
	u.t.Helper()
	check(u.t, json.Unmarshal([]byte(u.run(xroce, "status", "--json", iface)), &status))
	return status
}

func (u user) counters(iface string) (counters map[string]uint64) {
	u.t.Helper()
	check(u.t, json.Unmarshal([]byte(u.run(xroce, "stats", "--json", iface)), &counters))
	return counters
}

// processes returns those of a host that are not root's.
func processes(t *testing.T, host *testenv.Host) (pids []int) {
	t.Helper()
	var own unix.Stat_t
	check(t, unix.Stat(host.Path(), &own))
	all, err := procfs.AllProcs()
	check(t, err)
	for _, p := range all {
		var namespace unix.Stat_t
		if unix.Stat(fmt.Sprintf("/proc/%d/ns/net", p.PID), &namespace) != nil || namespace.Ino != own.Ino {
			continue
		}
		if status, err := p.NewStatus(); err == nil && status.UIDs[0] != 0 {
			pids = append(pids, p.PID)
		}
	}
	return pids
}

func requireMatch(t *testing.T, want, output string) {
	t.Helper()
	if !regexp.MustCompile("(?m)" + want).MatchString(output) {
		t.Fatalf("nothing matches %q in:\n%s", want, strings.TrimSpace(output))
	}
}
