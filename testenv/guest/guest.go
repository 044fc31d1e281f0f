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

// Interface is the guest's first interface, which has the device rxe0.
const Interface = "eth0"

// A NIC is a model of network card that the machine emulates.
type NIC string

// The guest runs each with Linux's own driver.
const (
	VirtioNet NIC = "virtio-net"
	E1000E    NIC = "e1000e"
	VMXNet3   NIC = "vmxnet3"
)

// shutdownTime is how long a guest has to power off before it counts as hung.
const shutdownTime = time.Minute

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
	// NIC defaults to VirtioNet.
	NIC NIC
	// SoftiWARP gives Interface the device siw0 in place of rxe0.
	SoftiWARP bool
	// BareNICs, if positive, gives the guest that many interfaces on Bridge,
	// from eth0 on. They are down, with no addresses and no Soft-RoCE.
	BareNICs int
	// Kernel is a series such as "6.1", in place of the script's usual one.
	Kernel string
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

	requests io.WriteCloser
	ready    chan struct{}
	stopped  chan struct{}
	failure  error // Why the machine stopped. Set before stopped is closed.
	clean    bool  // It powered off when asked, with a sound kernel. Set likewise.

	mu   sync.Mutex
	jobs []*Job
}

// Boot starts a guest that lasts as long as the test, and returns once it takes
// commands. That takes several seconds, so give each guest many cases.
//
// The test fails if the guest crashes, or if its kernel ends up tainted or has
// logged a BUG or WARNING.
func Boot(tb testing.TB, opts Options) *Guest {
	tb.Helper()
	g := &Guest{Share: tb.TempDir(), ready: make(chan struct{}), stopped: make(chan struct{})}
	ctx, stop := context.WithCancel(context.Background())
	machine, err := g.command(ctx, opts)
	if err == nil {
		if opts.Kernel != "" {
			machine.Env = append(machine.Environ(), "KERNEL_SERIES="+opts.Kernel)
		}
		err = g.start(machine)
	}
	if err != nil {
		stop()
		tb.Fatalf("start the guest: %v", err)
	}
	tb.Cleanup(func() {
		defer stop()
		hung := time.AfterFunc(shutdownTime, stop)
		defer hung.Stop()
		_ = g.requests.Close() // It is closed already if the machine has stopped.
		<-g.stopped
		if !g.clean {
			tb.Error(g.failure)
		}
	})
	select {
	case <-g.ready:
	case <-g.stopped:
		tb.FailNow() // The clean-up says why.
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
		"--nic", string(cmp.Or(opts.NIC, VirtioNet)),
		"--cpus", strconv.Itoa(cmp.Or(opts.CPUs, 1)),
		"--mem", strconv.Itoa(cmp.Or(opts.MemoryMiB, 1024)),
		"--timeout", strconv.Itoa(int((lifetime + time.Second - 1) / time.Second)),
	}
	if opts.SoftiWARP {
		args = append(args, "--driver", "siw")
	}
	if opts.Bridge == nil {
		return exec.CommandContext(ctx, "bash", append(args, commandLoop)...), nil
	}
	for range max(opts.BareNICs, 1) {
		tap, err := opts.Bridge.AddTap()
		if err != nil {
			return nil, err
		}
		args = append(args, "--tap", tap.Interface)
		if opts.BareNICs > 0 {
			args = append(args, "--bare")
			continue
		}
		g.IPv4, g.IPv6 = tap.IPv4.Addr(), tap.IPv6.Addr()
		args = append(args, "--addr", tap.IPv4.String(), "--addr", tap.IPv6.String())
	}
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
		g.clean = machine.Wait() == nil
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
