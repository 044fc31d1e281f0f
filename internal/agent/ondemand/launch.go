package ondemand

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/client"
)

// ExecutableVariable names the xroce command to a library that a C program has loaded.
const ExecutableVariable = "XROCE_EXECUTABLE"

const self = "/proc/self/exe"

// Run runs an executable to its end, with report as its descriptor 3. A library for
// programs that must not see a child replaces it, before any other call.
var Run = func(path string, args []string, report *os.File) error {
	cmd := &exec.Cmd{Path: path, Args: args, ExtraFiles: []*os.File{report}, SysProcAttr: &syscall.SysProcAttr{Setsid: true}}
	if err := cmd.Start(); err != nil {
		return err
	}
	_ = cmd.Wait() // The report says more, and the program may reap its children itself.
	return nil
}

// An outcome is what became of one interface. The agents' process reports one for each.
type outcome struct {
	// Taken says that another agent was first.
	Taken   bool
	Failure string
}

func outcomeOf(err error) outcome {
	if err == nil {
		return outcome{}
	}
	return outcome{Taken: errors.Is(err, client.ErrAttached), Failure: err.Error()}
}

func (o outcome) err() error {
	switch {
	case o.Taken:
		return client.ErrAttached
	case o.Failure != "":
		return errors.New(o.Failure)
	}
	return nil
}

// launch starts agents for interfaces of the calling thread's network namespace, and
// returns an error or nil for each.
func launch(names []string) []error {
	outcomes, err := runStarter(names)
	if err != nil {
		return slices.Repeat([]error{fmt.Errorf("start an agent: %w", err)}, len(names))
	}
	errs := make([]error, len(names))
	for i, o := range outcomes {
		errs[i] = o.err()
	}
	return errs
}

func runStarter(names []string) (outcomes []outcome, err error) {
	path, err := executable()
	if err != nil {
		return nil, err
	}
	reports, pipe, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer reports.Close()
	if err := errors.Join(Run(path, append([]string{starterName}, names...), pipe), pipe.Close()); err != nil {
		return nil, fmt.Errorf("run %s: %w", path, err)
	}
	_ = reports.SetReadDeadline(time.Now().Add(startTime)) // A pipe has deadlines.
	if err := json.NewDecoder(reports).Decode(&outcomes); err != nil || len(outcomes) != len(names) {
		return nil, fmt.Errorf("%s, run again as %s, gave no answer: it ran short of threads or memory (see pids.max and ulimit), or one of its package initialisers failed; mend that, or first run `xroce attach --mode socket %s`",
			path, agentName, names[0])
	}
	return outcomes, nil
}

// executable returns one that has this package's init.
func executable() (string, error) {
	if !inLibrary() {
		return self, nil
	}
	// The environment of a set-user-ID program is its caller's.
	if path := os.Getenv(ExecutableVariable); path != "" && !secureExecution() {
		return path, nil
	}
	return "", fmt.Errorf("a library needs the xroce command for that; use `xroce run`, or set %s to the command's path", ExecutableVariable)
}

func inLibrary() bool {
	info, ok := debug.ReadBuildInfo()
	return ok && slices.ContainsFunc(info.Settings, func(s debug.BuildSetting) bool {
		return s.Key == "-buildmode" && s.Value != "exe" && s.Value != "pie"
	})
}

func secureExecution() bool {
	const atSecure = 23
	vector, _ := unix.Auxv()
	return slices.Contains(vector, [2]uintptr{atSecure, 1})
}
