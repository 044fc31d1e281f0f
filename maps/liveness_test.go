package maps

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"sync"
	"syscall"
	"testing"
)

// The kernel sends a child its Pdeathsig when the thread that forked it ends.
func TestLivenessEndsNoThread(t *testing.T) {
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	context, err := os.Create(filepath.Join(t.TempDir(), "context"))
	check(err)
	defer context.Close()
	check(context.Truncate(int64(os.Getpagesize())))

	// Each child is forked by a thread of its own.
	children := make([]*exec.Cmd, 8)
	errs := make([]error, len(children))
	var forked, unlocked sync.WaitGroup
	forked.Add(len(children))
	for i := range children {
		children[i] = exec.CommandContext(t.Context(), "sleep", "60")
		children[i].SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		unlocked.Go(func() {
			runtime.LockOSThread()
			defer runtime.UnlockOSThread()
			errs[i] = children[i].Start()
			forked.Done()
			forked.Wait()
		})
	}
	unlocked.Wait()
	check(errors.Join(errs...))

	for range 100 {
		liveness, err := HoldLiveness(Files{Context: context})
		check(err)
		check(liveness.Close())
	}
	for _, child := range children {
		check(child.Process.Signal(syscall.SIGTERM))
		if err := child.Wait(); child.ProcessState.Sys().(syscall.WaitStatus).Signal() != syscall.SIGTERM {
			t.Errorf("a child had already ended: %v", err)
		}
	}
}
