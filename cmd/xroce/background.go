package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"syscall"
	"time"

	"github.com/cilium/ebpf"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/xroce/logfile"
	"github.com/xroce/xroce/cmd/xroce/metrics"
	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/client"
)

// Without --foreground, `xroce attach` runs itself again as a supervisor, which runs
// itself again as the agent. Each finds its role in roleVariable, and sends its
// parent reports on reportFD until the device can be opened.
const (
	roleVariable = "XROCE_BACKGROUND_AGENT"
	reportFD     = 3

	// exitUnasked is the status of an agent that stopped for a cause, which is in its log.
	exitUnasked = 3

	agentTimerSlack = 500 * time.Microsecond
)

type role struct {
	// Index is the interface's, which outlasts a change of name.
	Index int
	// Supervision is nil for the supervisor itself.
	Supervision *agent.Supervision
}

// A report has one field set.
type report struct {
	Attaching ebpf.ProgramID
	Ready     bool
	Failure   string
}

// A reporter is the child's end of the pipe.
type reporter struct{ pipe *os.File }

func (r reporter) send(message report) {
	_ = json.NewEncoder(r.pipe).Encode(message) // the parent may have gone
}

// finish ends the parent's wait. An agent that changes its mode reports on.
func (r reporter) finish(err error) {
	if err != nil {
		r.send(report{Failure: err.Error()})
	} else {
		r.send(report{Ready: true})
	}
}

// A child is this command, run again in another role.
type child struct {
	*exec.Cmd
	pipe    *os.File
	reports *json.Decoder
	// programs are those that it has put on the interface, or was about to.
	programs []ebpf.ProgramID
}

// startChild runs this very build, even if another has taken its name since.
func startChild(r role, prepare func(*exec.Cmd)) (*child, error) {
	text, err := json.Marshal(r)
	if err != nil {
		return nil, err
	}
	reports, pipe, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer pipe.Close()
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: os.Args, Dir: "/",
		Env:        append(os.Environ(), roleVariable+"="+string(text)),
		ExtraFiles: []*os.File{pipe},
	}
	prepare(cmd)
	if err := cmd.Start(); err != nil {
		return nil, errors.Join(fmt.Errorf("start the agent: %w; try --foreground", err), reports.Close())
	}
	return &child{Cmd: cmd, pipe: reports, reports: json.NewDecoder(reports)}, nil
}

// awaitReady returns once the device can be opened, or else the child has exited.
func (c *child) awaitReady() error {
	for {
		switch r, err := c.nextReport(); {
		case err != nil:
			return fmt.Errorf("the agent died while starting (%w); run it with --foreground to see why", c.Wait())
		case r.Failure != "":
			_ = c.Wait() // its status says no more
			return errors.New(r.Failure)
		case r.Ready:
			return nil
		}
	}
}

func (c *child) nextReport() (r report, err error) {
	if err = c.reports.Decode(&r); r.Attaching != 0 && !slices.Contains(c.programs, r.Attaching) {
		c.programs = append(c.programs, r.Attaching)
	}
	return r, err
}

// readToEnd takes the reports up to the child's exit.
func (c *child) readToEnd() {
	defer c.pipe.Close()
	for err := error(nil); err == nil; {
		_, err = c.nextReport()
	}
}

// attachInBackground plays this process's part.
func attachInBackground(config agent.Config, metricsAddress string) error {
	text := os.Getenv(roleVariable)
	if text == "" {
		return startSupervisor(config.Interface)
	}
	var r role
	if err := json.Unmarshal([]byte(text), &r); err != nil {
		return fmt.Errorf("%s is only for xroce's own use; unset it", roleVariable)
	}
	_ = os.WriteFile("/proc/self/comm", []byte(filepath.Base(os.Args[0])), 0) // or ps would show "exe"
	unix.CloseOnExec(reportFD)                                                // the pipe's end tells of this process's
	parent := reporter{os.NewFile(reportFD, "report")}
	var err error
	if r.Supervision == nil {
		err = supervise(r.Index, parent)
	} else {
		config.Supervision = *r.Supervision
		err = runSupervisedAgent(r.Index, config, metricsAddress, parent)
	}
	if err != nil {
		parent.finish(err)
		return errReported
	}
	return nil
}

// errReported makes the command fail in silence.
var errReported = errors.New("")

func startSupervisor(name string) error {
	iface, err := client.FindInterface(name)
	if err != nil {
		return err
	}
	// Children inherit this thread's slack. With the default, Go's monitor thread wakes
	// every 20 µs while the agent is busy, and costs it a fifth of its connection rate.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(agentTimerSlack), 0, 0, 0) // cannot fail
	supervisor, err := startChild(role{Index: iface.Index}, func(cmd *exec.Cmd) {
		cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	})
	if err != nil {
		return err
	}
	return supervisor.awaitReady()
}

// runSupervisedAgent fails only if the agent does not start. Why it stopped
// is in its log.
func runSupervisedAgent(index int, config agent.Config, metricsAddress string, supervisor reporter) error {
	// The device's goroutine keeps a processor while it sleeps, and the monitor is slow to take it back.
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), 2))
	iface, err := net.InterfaceByIndex(index)
	if err != nil {
		return err
	}
	config.Interface, config.Log = iface.Name, zap.NewNop()
	config.Supervision.Attaching = func(id ebpf.ProgramID) { supervisor.send(report{Attaching: id}) }
	var log *logfile.Log
	if path := config.Supervision.Log; path != "" {
		if log, err = logfile.Inherit(path); err != nil {
			return err
		}
		config.Log = newLogger(log)
	}
	// A restart opens its port last. That must not keep the device down, nor be in
	// the way of an `xroce attach` that wins the interface.
	var lateAddress string
	if len(config.Supervision.Leftover) > 0 {
		lateAddress, metricsAddress = metricsAddress, ""
	}
	started := false
	err = runAgent(config, metricsAddress, func(ctx context.Context) {
		started = true
		supervisor.finish(nil)
		if lateAddress != "" {
			if err := metrics.Serve(ctx, lateAddress, config.Interface, config.Log); err != nil {
				config.Log.Warn("no metrics", zap.Error(err))
			}
		}
	})
	if !started {
		return err
	}
	if err != nil {
		os.Exit(exitUnasked)
	}
	if log != nil && os.Getppid() != config.Supervision.PID {
		_ = log.Close() // for a supervisor that has been killed
	}
	return nil
}
