// Package history keeps the failures of QPs for an agent that was started on demand, and
// so goes with its last program. There is a file for each user, namespace and interface.
package history

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/privatedir"
)

// keepFor is how long a file outlasts its last failure.
const keepFor = 24 * time.Hour

func directory() string { return fmt.Sprint("/tmp/xroce-failures-", protocol.OuterUID()) }

// prefix names the calling thread's network namespace. Its inode number soon goes to
// another, so that is only for kernels with no cookies.
func prefix() (string, error) {
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return "", os.NewSyscallError("socket", err)
	}
	defer unix.Close(socket)
	id, err := unix.GetsockoptUint64(socket, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	if err != nil {
		var stat unix.Stat_t
		err = unix.Stat("/proc/thread-self/ns/net", &stat)
		id = stat.Ino
	}
	return filepath.Join(directory(), fmt.Sprintf("net%d-", id)), err
}

// Add adds to those of an interface, of which the last protocol.MaxFailures stay. Only the
// interface's agent may call it.
func Add(index int, failures []protocol.QPFailure) error {
	prefix, err := prefix()
	if err = errors.Join(err, privatedir.Make(directory())); err != nil {
		return err
	}
	sweep()
	path := fmt.Sprintf("%sif%d.json", prefix, index)
	text, err := json.Marshal(protocol.LastFailures(append(read(path), failures...)))
	if err != nil {
		return err
	}
	if err := os.WriteFile(path+".new", text, 0o600); err != nil {
		return err
	}
	return os.Rename(path+".new", path)
}

// Load returns the user's failures in the calling thread's network namespace.
func Load() (all []protocol.QPFailure, _ error) {
	if err := privatedir.Check(directory()); errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	sweep()
	prefix, err := prefix()
	if err != nil {
		return nil, err
	}
	paths, err := filepath.Glob(prefix + "*.json")
	for _, path := range paths {
		all = append(all, read(path)...)
	}
	return all, err
}

// read takes a file that is missing or damaged for an empty one.
func read(path string) (failures []protocol.QPFailure) {
	if text, err := os.ReadFile(path); err != nil || json.Unmarshal(text, &failures) != nil {
		return nil
	}
	return failures
}

// sweep removes old files, and those from before the last boot, which reuses the cookies.
func sweep() {
	var system unix.Sysinfo_t
	_ = unix.Sysinfo(&system) // it cannot fail
	limit := min(keepFor, time.Duration(system.Uptime)*time.Second)
	entries, _ := os.ReadDir(directory()) // the next sweep tries again
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil && time.Since(info.ModTime()) > limit {
			_ = os.Remove(filepath.Join(directory(), entry.Name())) // another may have
		}
	}
}
