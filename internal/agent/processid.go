package agent

import (
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// The top bits of a process's number say where it is from, if not from an inode.
const (
	fromStart = 1 << 62
	fromToken = 1 << 63
	// pidBits holds PID_MAX_LIMIT.
	pidBits = 22
)

// processID returns a number for the process of a pidfd that no later process will
// have, and that is the same from every PID namespace.
func processID(pidfd *os.File) (id uint64, err error) {
	raw, err := pidfd.SyscallConn()
	if err != nil {
		return 0, err
	}
	if closed := raw.Control(func(fd uintptr) { id, err = inodeID(int(fd)) }); closed != nil {
		return 0, closed
	}
	return id, err
}

func inodeID(pidfd int) (uint64, error) {
	var system unix.Statfs_t
	if unix.Fstatfs(pidfd, &system) != nil || system.Type != unix.PID_FS_MAGIC {
		return startID(pidfd) // Before Linux 6.9, all pidfds share one inode.
	}
	var inode unix.Stat_t
	err := unix.Fstat(pidfd, &inode)
	return inode.Ino, err
}

// startID combines the process's start time with its PID in its own namespace.
func startID(pidfd int) (uint64, error) {
	info, err := os.ReadFile(fmt.Sprint("/proc/self/fdinfo/", pidfd))
	if err != nil {
		return 0, err
	}
	// The PIDs run from the namespace of /proc inwards.
	var pids []int
	for line := range strings.Lines(string(info)) {
		if name, values, _ := strings.Cut(line, ":"); name == "Pid" || name == "NSpid" {
			for value := range strings.FieldsSeq(values) {
				pid, _ := strconv.Atoi(value)
				pids = append(pids, pid)
			}
		}
	}
	if len(pids) == 0 || pids[0] <= 0 {
		return 0, unix.ESRCH
	}
	proc, err := procfs.NewProc(pids[0])
	if err != nil {
		return 0, err
	}
	stat, err := proc.Stat()
	if err != nil {
		return 0, err
	}
	return fromStart | stat.Starttime<<pidBits | uint64(pids[len(pids)-1]), nil
}

// tokenID is the number of a process that the kernel cannot name, as one outside this
// PID namespace before Linux 6.9. With no token, it is like no other.
func tokenID(token uint64) uint64 {
	if token == 0 {
		token = rand.Uint64()
	}
	return fromToken | token
}

// mayBeSame allows for two agents of which only one could see the process.
func mayBeSame(x, y uint64) bool { return x == y || (x^y)&fromToken != 0 }
