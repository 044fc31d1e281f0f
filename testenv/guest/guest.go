// Package guest boots a virtual machine with Linux Soft-RoCE and runs a test's
// commands in it. The machine is scripts/softroce-vm, which 'make test'
// prepares. It sees the host's files read-only, so it runs the host's programs.
package guest

import (
	"bufio"
	"cmp"
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/xroce/xroce/testenv"
)

// Interface is the guest's virtio-net interface, which has the device rxe0.
const Interface = "eth0"

// commandLoop runs in the guest. For each number that it reads, it starts that
// script of the shared folder in a session of its own, and reports on it.
const commandLoop = `
echo ready 0 0
while read -r job; do
	(
		setsid bash "$SHARE/$job.sh" </dev/null >"$SHARE/$job.out" 2>"$SHARE/$job.err" &
		echo started "$job" $!
		wait $!
		echo exited "$job" $?
	) 2>/dev/null &
done`

// Options describes a guest. The zero value is one with no network.
type Options struct {
	// Bridge, if not nil, is the network that Interface joins, at its MTU.
	Bridge *testenv.Bridge
	// CPUs defaults to 1, and MemoryMiB to 1024.
	CPUs, MemoryMiB int
	// Lifetime bounds the boot and all commands together. It defaults to 5 minutes.
	Lifetime time.Duration
}

// A Guest is a running virtual machine. It is safe for concurrent use.
type Guest struct {
	// IPv4 and IPv6 are the addresses of Interface, if there is a Bridge.
	IPv4, IPv6 netip.Addr
	// Share is a folder that both sides can write, at the same path.
	Share string

	requests io.Writer
	ready    chan struct{}
	stopped  chan struct{}
	failure  error // Why the machine stopped. Set before stopped is closed.

	mu   sync.Mutex
	jobs []*Job
}

// Boot starts a guest that lasts as long as the test, and returns once it takes
// commands. That takes several seconds, so give each guest many cases.
func Boot(tb testing.TB, opts Options) *Guest {
	tb.Helper()
	g := &Guest{Share: tb.TempDir(), ready: make(chan struct{}), stopped: make(chan struct{})}
	ctx, stop := context.WithCancel(context.Background())
	machine, err := g.command(ctx, opts)
	if err == nil {
		err = g.start(machine)
	}
	if err != nil {
		stop()
		tb.Fatalf("start the guest: %v", err)
	}
	tb.Cleanup(func() {
		stop()
		<-g.stopped
	})
	select {
	case <-g.ready:
	case <-g.stopped:
		tb.Fatal(g.failure)
	}
	return g
}

// Script returns the path of a file in the scripts folder, such as softroce-veth.
func Script(name string) string {
	_, thisFile, _, _ := runtime.Caller(0)
	return filepath.Join(filepath.Dir(thisFile), "..", "..", "scripts", name)
}

func (g *Guest) command(ctx context.Context, opts Options) (*exec.Cmd, error) {
	lifetime := cmp.Or(opts.Lifetime, 5*time.Minute)
	args := []string{
		Script("softroce-vm"), "--quiet", "--input", "--share", g.Share,
		"--cpus", strconv.Itoa(cmp.Or(opts.CPUs, 1)),
		"--mem", strconv.Itoa(cmp.Or(opts.MemoryMiB, 1024)),
		"--timeout", strconv.Itoa(int((lifetime + time.Second - 1) / time.Second)),
	}
	if opts.Bridge == nil {
		return exec.CommandContext(ctx, "bash", append(args, commandLoop)...), nil
	}
	tap, err := opts.Bridge.AddTap()
	if err != nil {
		return nil, err
	}
	g.IPv4, g.IPv6 = tap.IPv4.Addr(), tap.IPv6.Addr()
	args = append(args, "--tap", tap.Interface, "--addr", tap.IPv4.String(), "--addr", tap.IPv6.String())
	return opts.Bridge.Switch.Command(ctx, "bash", append(args, commandLoop)...), nil
}

// start runs the machine. If this process dies, the machine's input ends, and it
// powers off.
func (g *Guest) start(machine *exec.Cmd) (err error) {
	logPath := filepath.Join(g.Share, "machine.log")
	log, err := os.Create(logPath)
	if err != nil {
		return err
	}
	defer log.Close()
	machine.Stderr = log
	machine.Cancel = func() error { return machine.Process.Signal(syscall.SIGTERM) }
	if g.requests, err = machine.StdinPipe(); err != nil {
		return err
	}
	reports, err := machine.StdoutPipe()
	if err != nil {
		return err
	}
	if err := machine.Start(); err != nil {
		return err
	}
	go func() {
		for lines := bufio.NewScanner(reports); lines.Scan(); {
			g.handle(lines.Text())
		}
		_ = machine.Wait()
		g.failure = fmt.Errorf("the guest stopped (%v): %s", machine.ProcessState, readText(logPath))
		close(g.stopped)
	}()
	return nil
}

// handle takes one line from commandLoop.
func (g *Guest) handle(report string) {
	var event string
	var index, value int
	if _, err := fmt.Sscan(report, &event, &index, &value); err != nil {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	switch event {
	case "ready":
		close(g.ready)
	case "started":
		g.jobs[index].pid = value
		close(g.jobs[index].started)
	case "exited":
		g.jobs[index].status = value
		close(g.jobs[index].exited)
	}
}

// readText returns what a file holds so far, which is nothing if it is not there yet.
func readText(path string) string {
	text, _ := os.ReadFile(path)
	return string(text)
}
