// Package holders finds what keeps network namespaces alive: the threads in them,
// their mounts, and descriptors of them. It cannot see sockets.
package holders

import (
	"fmt"
	"iter"
	"os"
	"path/filepath"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// A Holder is one reference to a network namespace.
type Holder struct {
	// PID is the process that has the reference, or that sees the mount.
	PID   int
	Mount bool
	// Path opens the namespace, whose inode number is Namespace.
	Path      string
	Namespace uint64
}

// Holds reports whether the reference is still there.
func (h Holder) Holds() bool {
	if !h.Mount {
		now, _ := linkHolder(h.PID, h.Path)
		return h.Path != "" && now == h
	}
	var stat unix.Stat_t
	return unix.Stat(h.Path, &stat) == nil && stat.Ino == h.Namespace
}

// Complete reports whether All covers the machine: whether this process sees, and
// may inspect, even the kernel's first thread.
func Complete() bool {
	const kthreadd, kernelThread = 2, 0x00200000 // PF_KTHREAD
	process, err := procfs.NewProc(kthreadd)
	if err != nil {
		return false
	}
	stat, err := process.Stat()
	_, readable := linkHolder(kthreadd, fmt.Sprintf("/proc/%d/ns/net", kthreadd))
	return err == nil && stat.Flags&kernelThread != 0 && readable
}

// All yields the holders of every namespace, those that are cheapest to find first.
func All() (iter.Seq[Holder], error) {
	processes, err := procfs.AllProcs()
	if err != nil {
		return nil, fmt.Errorf("list processes: %w", err)
	}
	return func(yield func(Holder) bool) {
		for _, find := range []func(pid int) []Holder{links("ns/net"), mounts(), links("task/*/ns/net"), links("fd/*")} {
			for _, process := range processes {
				for _, h := range find(process.PID) {
					if !yield(h) {
						return
					}
				}
			}
		}
	}, nil
}

func links(pattern string) func(pid int) []Holder {
	return func(pid int) (found []Holder) {
		paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/%s", pid, pattern)) // the pattern is valid
		for _, path := range paths {
			if h, ok := linkHolder(pid, path); ok {
				found = append(found, h)
			}
		}
		return found
	}
}

// linkHolder only reads the link, since a descriptor's file system may not answer.
func linkHolder(pid int, path string) (Holder, bool) {
	target, _ := os.Readlink(path)
	inode, ok := parse(target)
	return Holder{PID: pid, Path: path, Namespace: inode}, ok
}

// A view decides which mounts a process sees: those of its mount namespace that
// lie beneath its root. A kernel thread or a chrooted process may see none.
type view struct {
	namespace            string
	rootMount, rootInode uint64
}

func viewOf(pid int) (view, error) {
	namespace, err := os.Readlink(fmt.Sprintf("/proc/%d/ns/mnt", pid))
	if err != nil {
		return view{}, err
	}
	var root unix.Statx_t
	err = unix.Statx(unix.AT_FDCWD, fmt.Sprintf("/proc/%d/root", pid), unix.AT_STATX_DONT_SYNC, unix.STATX_INO|unix.STATX_MNT_ID, &root)
	return view{namespace: namespace, rootMount: root.Mnt_id, rootInode: root.Ino}, err
}

// mounts looks at each view once.
func mounts() func(pid int) []Holder {
	seen := map[view]bool{}
	return func(pid int) (found []Holder) {
		v, err := viewOf(pid)
		if err == nil && seen[v] {
			return nil
		}
		all, err := procfs.GetProcMounts(pid)
		seen[v] = err == nil
		for _, m := range all {
			if inode, ok := parse(m.Root); ok && m.FSType == "nsfs" {
				path := fmt.Sprintf("/proc/%d/root%s", pid, m.MountPoint)
				found = append(found, Holder{PID: pid, Mount: true, Path: path, Namespace: inode})
			}
		}
		return found
	}
}

func parse(name string) (inode uint64, ok bool) {
	if !strings.HasPrefix(name, "net:[") {
		return 0, false
	}
	_, err := fmt.Sscanf(name, "net:[%d]", &inode)
	return inode, err == nil
}
