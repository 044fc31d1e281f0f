// Package cgroup reads the memory limits of processes, under cgroup v1 or v2,
// and admits allocations that fit them.
package cgroup

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"
)

// inheritVariable gives a child the descriptor and the root of a Hierarchy.
const inheritVariable = "XROCE_MEMORY_CGROUPS"

// A Hierarchy is the tree of cgroups that has the memory controller. It is safe
// for concurrent use.
type Hierarchy struct {
	version *version
	mount   *os.File
	// root is the cgroup that the mount shows at its top.
	root string
}

// Open finds a mount of the hierarchy. `ip netns exec` hides it behind a new /sys,
// and mounting cgroup2 again would reset the options of the whole system's. So a
// process that has none uses that of its nearest ancestor.
func Open() (*Hierarchy, error) {
	_, v, err := membership(os.Getpid())
	if err != nil {
		return nil, err
	}
	if number, root, ok := strings.Cut(os.Getenv(inheritVariable), ":"); ok {
		if mount, err := v.open("/proc/self/fd/" + number); err == nil {
			return &Hierarchy{version: v, mount: mount, root: root}, nil
		}
	}
	for pid := os.Getpid(); pid != 0; pid = parentOf(pid) {
		if h := v.mountedFor(pid); h != nil {
			return h, nil
		}
	}
	return nil, errors.New("no memory cgroups are mounted; mount them at /sys/fs/cgroup")
}

// parentOf returns 0 if there is none to be seen.
func parentOf(pid int) int {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return 0
	}
	stat, err := process.Stat()
	if err != nil {
		return 0
	}
	return stat.PPID
}

// mountedFor returns the widest mount that a process can reach, or nil.
func (v *version) mountedFor(pid int) *Hierarchy {
	mounts, _ := procfs.GetProcMounts(pid) // one that cannot be read has none
	slices.SortStableFunc(mounts, func(a, b *procfs.MountInfo) int { return len(a.Root) - len(b.Root) })
	for _, m := range mounts {
		_, hasMemory := m.SuperOptions[controller]
		if m.FSType != v.filesystem || v == &v1 && !hasMemory || outside(m.Root) {
			continue
		}
		if mount, err := v.open(fmt.Sprintf("/proc/%d/root%s", pid, m.MountPoint)); err == nil {
			return &Hierarchy{version: v, mount: mount, root: m.Root}
		}
	}
	return nil
}

// open fails if another mount has covered the directory.
func (v *version) open(dir string) (*os.File, error) {
	mount, err := os.OpenFile(dir, unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, err
	}
	var stat unix.Statfs_t
	if err := unix.Fstatfs(int(mount.Fd()), &stat); err != nil || stat.Type != v.magic {
		return nil, errors.Join(fmt.Errorf("%s is not a mount of %s", dir, v.filesystem), err, mount.Close())
	}
	return mount, nil
}

// outside reports that a path leaves this process's cgroup namespace.
func outside(name string) bool { return strings.HasPrefix(name+"/", "/../") }

// membership returns a process's memory cgroup.
func membership(pid int) (string, *version, error) {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return "", nil, err
	}
	groups, err := process.Cgroups()
	if err != nil {
		return "", nil, err
	}
	if i := slices.IndexFunc(groups, func(g procfs.Cgroup) bool { return slices.Contains(g.Controllers, controller) }); i >= 0 {
		return groups[i].Path, &v1, nil
	}
	if i := slices.IndexFunc(groups, func(g procfs.Cgroup) bool { return g.HierarchyID == 0 }); i >= 0 {
		return groups[i].Path, &v2, nil
	}
	return "", nil, fmt.Errorf("process %d is in no memory cgroup", pid)
}

// Of returns the cgroup that a process is in now.
func (h *Hierarchy) Of(pid int) (Group, error) {
	name, _, err := membership(pid)
	if err != nil {
		return Group{}, err
	}
	if outside(name) || !strings.HasPrefix(name+"/", strings.TrimSuffix(h.root, "/")+"/") {
		return Group{}, fmt.Errorf("the cgroup %q of process %d is not mounted here", name, pid)
	}
	return Group{hierarchy: h, name: path.Clean(name)}, nil
}

// PassTo lets Open succeed in a command, when this process's ancestors are gone.
func (h *Hierarchy) PassTo(cmd *exec.Cmd) {
	cmd.ExtraFiles = append(cmd.ExtraFiles, h.mount)
	fd := unix.Stderr + len(cmd.ExtraFiles)
	cmd.Env = append(cmd.Environ(), inheritVariable+"="+strconv.Itoa(fd)+":"+h.root)
}

// Close lets the mount go.
func (h *Hierarchy) Close() error { return h.mount.Close() }
