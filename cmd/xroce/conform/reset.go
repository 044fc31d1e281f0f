package conform

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"sync"
	"syscall"
	"time"
)

const (
	// resetLimit allows for loading a bitstream.
	resetLimit = 5 * time.Minute
	stopLimit  = 5 * time.Second
)

// A reset is one run of the user's command.
type reset struct {
	cmd    *exec.Cmd
	output *os.File
	// read is closed at the end of the output, after lastLine is set, and exited after failure is.
	ready, read, exited chan struct{}
	lastLine            string
	failure             error
}

// runReset returns once the command has succeeded, or has printed a line that starts with
// "ready". stop ends it, if it still runs.
func runReset(ctx context.Context, command string) (stop func(), err error) {
	r, err := startReset(command)
	if err != nil {
		return nil, fmt.Errorf("run the reset command: %w", err)
	}
	select {
	case <-r.ready:
	case <-r.exited:
		err = r.outcome()
	case <-time.After(resetLimit):
		err = fmt.Errorf(`it has neither ended nor printed "ready" in %v`, resetLimit)
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		r.stop()
		return nil, fmt.Errorf("the reset command `%s`: %w", command, err)
	}
	return r.stop, nil
}

func startReset(command string) (*reset, error) {
	output, input, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	r := &reset{cmd: exec.Command("sh", "-c", command), output: output, ready: make(chan struct{}), read: make(chan struct{}), exited: make(chan struct{})}
	r.cmd.Stdout, r.cmd.Stderr = input, input
	r.cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := errors.Join(r.cmd.Start(), input.Close()); err != nil {
		return nil, errors.Join(err, output.Close())
	}
	go r.watch()
	go func() {
		defer close(r.exited)
		r.failure = r.cmd.Wait()
	}()
	return r, nil
}

// watch reads to the end, so that whatever the command has left running can go on writing.
func (r *reset) watch() {
	defer close(r.read)
	defer r.output.Close()
	setReady := sync.OnceFunc(func() { close(r.ready) })
	for lines := bufio.NewScanner(r.output); lines.Scan(); {
		if r.lastLine = lines.Text(); strings.HasPrefix(r.lastLine, "ready") {
			setReady()
		}
	}
	_, _ = io.Copy(io.Discard, r.output) // after a line that is too long
}

// outcome follows the command's exit. One that was ready may well fail with its QP.
func (r *reset) outcome() error {
	switch {
	case r.failure == nil:
		return nil
	case !closes(r.read, time.Second):
		return r.failure
	case isClosed(r.ready):
		return nil
	}
	return fmt.Errorf("%w: %s", r.failure, cmp.Or(r.lastLine, "it printed nothing"))
}

// stop waits for the output too, since the shell may go before its children.
func (r *reset) stop() {
	if isClosed(r.exited) {
		return
	}
	_ = syscall.Kill(-r.cmd.Process.Pid, syscall.SIGTERM) // it may have just ended
	if !closes(r.read, stopLimit) || !closes(r.exited, stopLimit) {
		_ = syscall.Kill(-r.cmd.Process.Pid, syscall.SIGKILL)
	}
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

func closes(c <-chan struct{}, within time.Duration) bool {
	select {
	case <-c:
		return true
	case <-time.After(within):
		return false
	}
}
