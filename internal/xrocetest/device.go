// Package xrocetest puts devices on the hosts of a test network. Every helper
// fails the test if it cannot do its job, and undoes its work when the test ends.
package xrocetest

import (
	"errors"
	"fmt"
	"syscall"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// Attach runs an agent for a host inside this process. The interface defaults
// to the host's own.
func Attach(tb testing.TB, host *testenv.Host, config agent.Config) *agent.Agent {
	tb.Helper()
	if config.Interface == "" {
		config.Interface = host.Interface
	}
	var a *agent.Agent
	Do(tb, host.Namespace, func() (err error) {
		a, err = agent.Start(config)
		return err
	})
	tb.Cleanup(func() {
		if err := a.Close(); err != nil {
			tb.Errorf("detach from %s: %v", config.Interface, err)
		}
	})
	return a
}

// KillAgent kills an agent's process, after the supervisor that would restart it.
func KillAgent(tb testing.TB, status protocol.Status) {
	tb.Helper()
	if status.SupervisorPID != 0 {
		Kill(tb, status.SupervisorPID)
	}
	Kill(tb, status.AgentPID)
}

// Kill kills a process that is not a child, and waits for its end.
func Kill(tb testing.TB, pid int) {
	tb.Helper()
	if err := syscall.Kill(pid, syscall.SIGKILL); err != nil {
		tb.Fatal(err)
	}
	Eventually(tb, fmt.Sprint("the end of process ", pid), func() bool { return Exited(pid) })
}

// Open opens the only device of a host.
func Open(tb testing.TB, host *testenv.Host) *verbs.Device {
	tb.Helper()
	return OpenInterface(tb, host, "")
}

// OpenInterface opens one of a host's devices.
func OpenInterface(tb testing.TB, host *testenv.Host, name string) *verbs.Device {
	tb.Helper()
	var device *verbs.Device
	Do(tb, host.Namespace, func() (err error) {
		device, err = verbs.Open(name, verbs.Options{})
		return err
	})
	tb.Cleanup(func() {
		if err := device.Close(); err != nil && !errors.Is(err, verbs.ErrClosed) {
			tb.Errorf("close %s: %v", device.Name(), err)
		}
	})
	return device
}

// Do calls f inside a namespace.
func Do(tb testing.TB, ns *testenv.Namespace, f func() error) {
	tb.Helper()
	if err := ns.Do(f); err != nil {
		tb.Fatal(err)
	}
}
