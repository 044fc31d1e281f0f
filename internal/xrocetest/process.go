package xrocetest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/xroce/xroce/testenv"
)

// Process is a program that runs in the background.
type Process struct {
	*os.Process
	tb             testing.TB
	stdout, stderr string
	wait           func() error
}

// Start starts a program inside a namespace. It is killed when the test ends, or
// after Patience.
func Start(tb testing.TB, ns *testenv.Namespace, program string, args ...string) *Process {
	tb.Helper()
	ctx, cancel := context.WithTimeout(tb.Context(), Patience)
	tb.Cleanup(cancel)
	dir := tb.TempDir()
	p := &Process{tb: tb, stdout: filepath.Join(dir, "stdout"), stderr: filepath.Join(dir, "stderr")}
	cmd := ns.Command(ctx, program, args...)
	cmd.Stdout, cmd.Stderr = p.create(p.stdout), p.create(p.stderr)
	if err := cmd.Start(); err != nil {
		tb.Fatal(err)
	}
	p.Process, p.wait = cmd.Process, sync.OnceValue(cmd.Wait)
	tb.Cleanup(func() { _ = p.wait() }) // the end of the test's context has killed it
	return p
}

func (p *Process) create(path string) *os.File {
	file, err := os.Create(path)
	if err != nil {
		p.tb.Fatal(err)
	}
	p.tb.Cleanup(func() { _ = file.Close() })
	return file
}

func (p *Process) read(path string) string {
	text, err := os.ReadFile(path)
	if err != nil {
		p.tb.Fatal(err)
	}
	return string(text)
}

// Stdout returns what the program has written to standard output so far.
func (p *Process) Stdout() string { return p.read(p.stdout) }

// Stderr returns what it has written to standard error.
func (p *Process) Stderr() string { return p.read(p.stderr) }

// Await waits until the program has written text to either stream.
func (p *Process) Await(text string) {
	p.tb.Helper()
	Eventually(p.tb, fmt.Sprintf("the output %q", text), func() bool { return strings.Contains(p.Stdout()+p.Stderr(), text) })
}

// Wait waits for the program to end. An error wraps an *exec.ExitError, and
// quotes the output.
func (p *Process) Wait() error {
	if err := p.wait(); err != nil {
		return fmt.Errorf("%w\n%s%s", err, p.Stdout(), p.Stderr())
	}
	return nil
}
