package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"

	"github.com/xroce/xroce/bench/report"
)

const (
	guestSlowdown = 40
	// The emulator translates each new process's code afresh, which takes tenths of a second.
	guestStretch = 2

	// The interface and the address are those of scripts/softroce-veth.
	softRoCEInterface    = "v0"
	softRoCEServer       = "192.0.2.2"
	softRoCEClientDevice = "rxe_v0"
	softRoCEServerDevice = "rxe_v1"

	guestSetUp = `set -e
source scripts/softroce-veth
veth_up
rdma link add ` + softRoCEClientDevice + ` type rxe netdev v0
rdma link add ` + softRoCEServerDevice + ` type rxe netdev v1
veth_force
`
)

// byMedian is a work as the guest times it: the emulator's stalls would swamp a mean.
func byMedian(w work) work {
	if w.metric == report.Mean {
		w.metric = report.Median
	}
	return w
}

func guestRows() []row {
	beside := func(w work, mtu int, target report.Target) row {
		flags := fmt.Sprintf("-m %d -u 17", mtu) // Emulation stalls for milliseconds.
		if w.size > mtu {
			w.name += fmt.Sprintf(", path MTU %d", mtu)
		}
		return setting("Guest, attached").row(w.name, byMedian(w).metric, stockPerftest(byDefault, w, flags), stockPerftest(softRoCE, w, flags), target)
	}
	return []row{
		beside(writeLatency, 1024, target(1, 2)),
		beside(sendLatency, 1024, target(1.3, 3)),
		beside(readLatency, 1024, target(1.3, 3)),
		beside(atomicLatency, 1024, target(1.3, 3)),
		beside(writeRate, 1024, target(4, 10)),
		beside(bulkWrite, 1024, target(2, 4)),
		beside(bulkWrite, 4096, target(1.5, 3)),
	}
}

// runInGuest boots the guest, and has this program run the section there.
func (s section) runInGuest(ctx context.Context) (results report.Results, err error) {
	self, err := os.Executable()
	if err != nil {
		return results, err
	}
	share, err := os.MkdirTemp("", "xroce-bench")
	if err != nil {
		return results, err
	}
	defer os.RemoveAll(share)
	file := filepath.Join(share, "results.json")
	args := append([]string{self}, os.Args[1:]...)
	inside := shellWords(append(args, "-only", s.name, "-guest-results", file)...)
	machine := exec.CommandContext(ctx, "scripts/softroce-vm",
		"--quiet", "--driver", s.driver, "--cpus", "2", "--mem", "2048", "--timeout", "3600", "--share", share, s.setUp+inside)
	machine.Stdout, machine.Stderr = os.Stderr, os.Stderr
	machine.Cancel = func() error { return machine.Process.Signal(syscall.SIGTERM) }
	if err := machine.Run(); err != nil {
		return results, fmt.Errorf("the guest: %w", err)
	}
	text, err := os.ReadFile(file)
	if err != nil {
		return results, err
	}
	err = json.Unmarshal(text, &results)
	return results, err
}

func returnFromGuest(file string, results report.Results) error {
	text, err := json.Marshal(results)
	if err != nil {
		return err
	}
	return os.WriteFile(file, text, 0o600)
}
