package main

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/xroce/xroce/bench/report"
)

const (
	guestSlowdown = 40
	// The emulator translates each new process's code afresh, which takes tenths of a second.
	guestStretch = 4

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

func guestRows() []row {
	t := table{"Against Soft-RoCE, under emulation", "xroce"}
	beside := func(work string, metric report.Metric, target float64, test string, size int, flags string) row {
		flags += " -u 17" // Emulation stalls for milliseconds.
		return t.row(work, metric, atLeast(target), stockPerftest(attached, test, size, flags), stockPerftest(softRoCE, test, size, flags))
	}
	return []row{
		beside("8 B WRITE latency", report.Median, 1, "write_lat", 8, "-m 1024"),
		beside("8 B SEND latency", report.Median, 2, "send_lat", 8, "-m 1024"),
		beside("8 B READ round trip", report.Median, 2, "read_lat", 8, "-m 1024"),
		beside("Atomic round trip", report.Median, 2, "atomic_lat", 8, "-m 1024"),
		beside("64 B WRITE rate", report.Rate, 4, "write_bw", 64, "-m 1024"),
		beside("64 KiB WRITE, MTU 1024", report.Bandwidth, 2, "write_bw", 64*kib, "-m 1024"),
		beside("64 KiB WRITE, MTU 4096", report.Bandwidth, 1.3, "write_bw", 64*kib, "-m 4096"),
		beside("64 KiB WRITE, MTU 4096, -R", report.Bandwidth, 2, "write_bw", 64*kib, "-m 4096 -R"),
	}
}

// runInGuest boots the guest, and has this program run the section there.
func (s section) runInGuest(ctx context.Context, o options) (results report.Section, err error) {
	host, err := describeRun(ctx, o)
	if err != nil {
		return results, err
	}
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
	if err := json.Unmarshal(text, &results); err != nil {
		return results, err
	}
	run := &results.Runs[0]
	emulated, _, _ := strings.Cut(run.Hardware, ",")
	run.Command, run.Hardware = host.Command, fmt.Sprintf("%s emulated by QEMU on %s", emulated, host.Hardware)
	return results, nil
}

func returnFromGuest(file string, results report.Section) error {
	text, err := json.Marshal(results)
	if err != nil {
		return err
	}
	return os.WriteFile(file, text, 0o600)
}
