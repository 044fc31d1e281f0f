// Package namespace holds on to a network namespace, so that any goroutine can work in it.
package namespace

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"

	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// A Handle lets any goroutine make sockets in one network namespace.
type Handle struct{ handle netns.NsHandle }

// Current returns the network namespace of the calling thread.
func Current() (*Handle, error) {
	handle, err := currentHandle()
	if err != nil {
		return nil, err
	}
	return &Handle{handle}, nil
}

// Open returns the network namespace of a file such as /proc/PID/ns/net.
func Open(path string) (*Handle, error) {
	// Another process may have put a device there since, which must not be opened.
	file, err := os.OpenFile(path, unix.O_PATH, 0)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	var stat unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &stat) != nil || stat.Type != unix.NSFS_MAGIC {
		return nil, fmt.Errorf("%s is not a namespace", path)
	}
	handle, err := netns.GetFromPath(fmt.Sprint("/proc/self/fd/", file.Fd()))
	if err != nil {
		return nil, fmt.Errorf("open %s: %w", path, err)
	}
	return &Handle{handle}, nil
}

func currentHandle() (netns.NsHandle, error) {
	handle, err := netns.GetFromPath("/proc/thread-self/ns/net")
	if err != nil {
		return handle, fmt.Errorf("find the network namespace: %w; mount /proc", err)
	}
	return handle, nil
}

// Do runs f on a thread inside the namespace. It needs CAP_SYS_ADMIN only if
// the caller's thread is somewhere else.
func (n *Handle) Do(f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := currentHandle()
	if err != nil {
		return err
	}
	defer home.Close()
	if home.Equal(n.handle) {
		return f()
	}
	if err := netns.Set(n.handle); err != nil {
		return fmt.Errorf("enter the device's network namespace: %w", err)
	}
	defer func() {
		if netns.Set(home) != nil {
			runtime.LockOSThread() // never undone, so no other goroutine gets this thread
		}
	}()
	return f()
}

// FD returns the namespace's descriptor, which lasts until Close.
func (n *Handle) FD() int { return int(n.handle) }

// Inode tells the namespace from every other that exists.
func (n *Handle) Inode() uint64 {
	var stat unix.Stat_t
	_ = unix.Fstat(n.FD(), &stat) // fails only after Close
	return stat.Ino
}

// Close lets the namespace go.
func (n *Handle) Close() error { return n.handle.Close() }

// nameDir is where `ip netns` keeps the names of namespaces.
const nameDir = "/run/netns"

// Names returns what `ip netns` calls the namespace.
func (n *Handle) Names() (names []string) {
	entries, _ := os.ReadDir(nameDir) // it exists only once some namespace has a name
	for _, entry := range entries {
		if n.hasName(entry.Name()) {
			names = append(names, entry.Name())
		}
	}
	return names
}

// Deleted reports that the namespace had these names, and now has none at all.
// `ip netns delete` does no more than that.
func (n *Handle) Deleted(had []string) bool {
	return len(had) > 0 && !slices.ContainsFunc(had, n.hasName) && len(n.Names()) == 0
}

// hasName reports whether name is one of Names.
func (n *Handle) hasName(name string) bool {
	var own, named unix.Stat_t
	return unix.Fstat(int(n.handle), &own) == nil && unix.Stat(filepath.Join(nameDir, name), &named) == nil &&
		own.Dev == named.Dev && own.Ino == named.Ino
}
