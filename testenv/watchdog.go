package testenv

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// A watchdog is a process that kills everything in some namespaces once its
// input closes, which happens however the owner ends.
//
// A parent-death signal would not do. Daemons lose it when they fork, and it
// fires when the thread that started a child exits, which Go's threads may do
// at any time.
type watchdog struct {
	cmd   *exec.Cmd
	input io.Closer
}

// firstExtraFile is the descriptor at which a child finds Cmd.ExtraFiles.
const firstExtraFile = 3

func startWatchdog(namespaces []*Namespace) (*watchdog, error) {
	cmd := &exec.Cmd{
		Path:   thisProgram,
		Args:   []string{watchdogRole, strconv.Itoa(os.Getpid()), strconv.Itoa(len(namespaces))},
		Stderr: os.Stderr,
		// A session of its own spares it the signals sent to the owner's group.
		SysProcAttr: &syscall.SysProcAttr{Setsid: true},
	}
	// While it holds the namespaces, no other can take over their identities.
	for _, ns := range namespaces {
		cmd.ExtraFiles = append(cmd.ExtraFiles, ns.file)
	}
	input, err := cmd.StdinPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return nil, fmt.Errorf("start the watchdog: %w", err)
	}
	return &watchdog{cmd: cmd, input: input}, nil
}

// sweep returns once the namespaces hold no process.
func (w *watchdog) sweep() error {
	if err := errors.Join(w.input.Close(), w.cmd.Wait()); err != nil {
		return fmt.Errorf("end the network's processes: %w", err)
	}
	return nil
}

// watch is the watchdog's main function.
func watch(args []string) error {
	owner, ownerErr := strconv.Atoi(args[0])
	count, countErr := strconv.Atoi(args[1])
	if err := errors.Join(ownerErr, countErr); err != nil {
		return err
	}
	var watched []namespaceID
	for i := range count {
		id, err := identify(descriptorPath(uintptr(firstExtraFile + i)))
		if err != nil {
			return err
		}
		watched = append(watched, id)
	}
	_, _ = io.Copy(io.Discard, os.Stdin)

	// A process may fork while the others die, so go on until none is found.
	for found := true; found; {
		found = false
		entries, err := os.ReadDir("/proc")
		if err != nil {
			return err
		}
		for _, entry := range entries {
			// The owner appears to be inside while its main thread is in Do.
			if pid, err := strconv.Atoi(entry.Name()); err == nil && pid != owner && killIfInside(pid, watched) {
				found = true
			}
		}
	}
	return nil
}

// killIfInside kills a process that is in one of the namespaces, waits for it to
// end, and reports whether it did so.
func killIfInside(pid int, namespaces []namespaceID) bool {
	// Opened before the check, so that a reused number cannot draw the signal.
	process, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		return false
	}
	defer unix.Close(process)
	if id, err := identify(fmt.Sprintf("/proc/%d/ns/net", pid)); err != nil || !slices.Contains(namespaces, id) {
		return false
	}
	if unix.PidfdSendSignal(process, unix.SIGKILL, nil, 0) != nil {
		return false
	}
	ended := []unix.PollFd{{Fd: int32(process), Events: unix.POLLIN}}
	for {
		if _, err := unix.Poll(ended, -1); !errors.Is(err, unix.EINTR) {
			return true
		}
	}
}
