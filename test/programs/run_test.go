package programs

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

func waitStatus(t *testing.T, p *xrocetest.Process) syscall.WaitStatus {
	t.Helper()
	exit, ok := errors.AsType[*exec.ExitError](p.Wait())
	if !ok {
		t.Fatalf("the program succeeded: %s%s", p.Stdout(), p.Stderr())
	}
	return exit.Sys().(syscall.WaitStatus)
}

func requireRefusal(t *testing.T, p *xrocetest.Process, status int, remedy string) {
	t.Helper()
	if got := waitStatus(t, p).ExitStatus(); got != status || strings.Count(p.Stderr(), "\n") != 1 || !strings.Contains(p.Stderr(), remedy) {
		t.Errorf("status %d and %q, want status %d and one line with %q", got, p.Stderr(), status, remedy)
	}
}

func TestRun(t *testing.T) {
	const member, stranger = "--reuid=60001 --regid=60001 --groups=60100", "--reuid=60002 --regid=60002 --clear-groups"
	host := testenv.StartPair(t, testenv.Options{}).A
	n := node{Host: host}
	as := func(user, command string) *xrocetest.Process {
		return xrocetest.Start(t, host.Namespace, "setpriv", strings.Fields(user+" "+xroce+" run "+command)...)
	}

	requireRefusal(t, xrocetest.Start(t, host.Namespace, "unshare", "--net", xroce, "run", "ibv_devices"), 1, "ip link set lo up")
	n.agent = xrocetest.Attach(t, host, agent.Config{Group: "60100"})

	t.Run("bad input", func(t *testing.T) {
		requireRefusal(t, n.start(t, ""), 1, "name a program")
		requireRefusal(t, n.start(t, "no-such-program"), 127, "install it")
		requireRefusal(t, n.start(t, "/etc/passwd"), 126, "permission denied")
		requireRefusal(t, xrocetest.Start(t, host.Namespace, xroce, "run", "-d", "xr0", "ibv_devinfo"), 1, "come after its name")
	})
	t.Run("exit status", func(t *testing.T) {
		if got := waitStatus(t, xrocetest.Start(t, host.Namespace, xroce, "run", "sh", "-c", "exit 42")).ExitStatus(); got != 42 {
			t.Errorf("status %d, want 42", got)
		}
	})
	t.Run("signal", func(t *testing.T) {
		p := n.serve(t, "rping -s")
		if err := p.Signal(syscall.SIGTERM); err != nil {
			t.Fatal(err)
		}
		if got := waitStatus(t, p); got.Signal() != syscall.SIGTERM {
			t.Errorf("wait status %#x, want death by SIGTERM", got)
		}
	})
	t.Run("files", func(t *testing.T) {
		requireMatch(t, `^xr0$`, n.run(t, "ls /sys/class/infiniband/xroce_xr0/device/net/"))
		requireMatch(t, `^RoCE v2$`, n.run(t, "cat /sys/class/infiniband/xroce_xr0/ports/1/gid_attrs/types/0"))
		if _, err := os.Stat("/dev/infiniband/xroce_xr0"); err == nil {
			t.Error("the host's /dev has changed")
		}
	})
	t.Run("ordinary users", func(t *testing.T) {
		requireRefusal(t, as(stranger, "ibv_devinfo"), 1, "join that group")
		server := as(member, "rping -s -V -C 10")
		xrocetest.Eventually(t, "rping to listen", func() bool { return n.agent.CMStats().Ports > 0 })
		if err := errors.Join(as(member, "rping -c -V -C 10 -a "+host.IPv4.String()).Wait(), server.Wait()); err != nil {
			t.Fatal(err)
		}
	})
	t.Run("library beside the binary", func(t *testing.T) {
		dir := filepath.Join(t.TempDir(), "with space")
		moved := filepath.Join(dir, "xroce")
		xrocetest.Run(t, host.Namespace, "install", "-D", xroce, moved)
		xrocetest.Run(t, host.Namespace, "cp", "-a", filepath.Join(prefix, "lib/xroce"), filepath.Join(dir, "lib"))
		requireMatch(t, `xroce_xr0`, xrocetest.Run(t, host.Namespace, moved, "run", "ibv_devices"))
		requireMatch(t, `with space/lib/libibverbs`, xrocetest.Run(t, host.Namespace, moved, "run", "cat", "/proc/self/maps"))
	})
}
