package ondemand

import (
	"context"
	"encoding/json"
	"math"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/loader"
)

// The agent must outlast the program that needed it first, and go on while that is
// stopped, so it is a process of its own. A Go program may have no xroce command at
// hand, and so runs its own executable again. That becomes the starter, which runs it
// once more and exits, so that the agent is nobody's child. Their arguments are the
// interfaces.
const (
	starterName = "xroce-start-agent"
	agentName   = "xroce-agent"
	reportFD    = 3
)

// An agent can run in any program, so this cannot be left to a main function.
func init() {
	if len(os.Args) == 0 || os.Args[0] != starterName && os.Args[0] != agentName {
		return
	}
	report := os.NewFile(reportFD, "report")
	if os.Args[0] == starterName {
		start(os.Args[1:], report)
	} else {
		serve(os.Args[1:], report)
	}
	unix.Exit(0) // unlike os.Exit, without the race detector's delay
}

func start(names []string, report *os.File) {
	// The agent must hold none of the program's pipes, sockets and locks.
	descriptors, _ := os.ReadDir("/proc/self/fd")
	for _, entry := range descriptors {
		if fd, err := strconv.Atoi(entry.Name()); err == nil {
			unix.CloseOnExec(fd)
		}
	}
	cmd := &exec.Cmd{
		Path: self, Args: append([]string{agentName}, names...),
		ExtraFiles: []*os.File{report}, SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	if err := cmd.Start(); err != nil {
		outcomes := make([]outcome, len(names))
		for i := range outcomes {
			outcomes[i].Failure = "start an agent: " + err.Error()
		}
		_ = json.NewEncoder(report).Encode(outcomes) // The program may have gone.
	}
}

// serve returns when every agent has stopped.
func serve(names []string, report *os.File) {
	_ = os.WriteFile("/proc/self/comm", []byte(agentName), 0) // or ps would show "exe"
	_ = os.Chdir("/")
	// Each device's goroutine keeps a processor while it sleeps, and the monitor is slow to take it back.
	runtime.GOMAXPROCS(len(names) + 1)
	signals, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	defer stop()

	var running sync.WaitGroup
	outcomes := make([]outcome, len(names))
	for i, name := range names {
		// There is no other user to be fair to, and each program pays for its own memory.
		a, err := agent.Start(agent.Config{Interface: name, Mode: loader.Socket, OnDemand: true, UserContexts: math.MaxInt, UserMemory: math.MaxInt})
		if outcomes[i] = outcomeOf(err); err != nil {
			continue
		}
		running.Go(func() {
			select {
			case <-a.Done():
			case <-signals.Done():
			}
			_ = a.Close() // There is nobody to tell.
		})
	}
	_ = json.NewEncoder(report).Encode(outcomes) // The program may have gone.
	_ = report.Close()
	running.Wait()
}
