package agent

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/loader"
)

// initialPIDNamespace is the kernel's fixed inode number for it.
const initialPIDNamespace = 0xeffffffc

// A process is the owner of an earlier agent's context.
type process struct {
	// pid is 0, and pidfd nil, for one outside this PID namespace.
	pid   int
	pidfd *os.File
}

// findProcess reports whether an owner may be alive. The recorded PID is only a
// hint, since the agent that recorded it may have been in another PID namespace.
func findProcess(owner loader.Owner) (p process, living bool) {
	if owner.Process&fromToken != 0 {
		return process{}, true
	}
	p, hintErr := openProcess(owner.PID, owner.Process)
	if p.pidfd != nil {
		return p, true
	}
	all, listErr := procfs.AllProcs()
	for _, candidate := range all {
		if p, _ := openProcess(candidate.PID, owner.Process); p.pidfd != nil {
			return p, true
		}
	}
	return process{}, hintErr != nil || listErr != nil || !seesEveryProcess()
}

// openProcess returns no pidfd, and no error, unless pid has that processID.
func openProcess(pid int, id uint64) (process, error) {
	fd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if errors.Is(err, unix.ESRCH) || errors.Is(err, unix.EINVAL) || errors.Is(err, unix.ENOENT) {
		return process{}, nil
	}
	if err != nil {
		return process{}, err
	}
	pidfd := os.NewFile(uintptr(fd), "pidfd")
	found, err := processID(pidfd)
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) { // It has just gone.
		return process{}, pidfd.Close()
	}
	if err != nil || found != id {
		return process{}, errors.Join(err, pidfd.Close())
	}
	return process{pid: pid, pidfd: pidfd}, nil
}

func seesEveryProcess() bool {
	var namespace unix.Stat_t
	return unix.Stat("/proc/self/ns/pid", &namespace) == nil && namespace.Ino == initialPIDNamespace
}

func commandOf(pid int) string {
	name, err := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
	if err != nil {
		return "unknown" // it is in another PID namespace, or hidden
	}
	return strings.TrimSuffix(string(name), "\n")
}

// awaitExit returns when the process of a pidfd has exited, or the pidfd is closed.
func awaitExit(process *os.File) {
	raw, err := process.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Read(func(fd uintptr) bool {
		for {
			ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			if !errors.Is(err, unix.EINTR) {
				return ready > 0
			}
		}
	})
}
