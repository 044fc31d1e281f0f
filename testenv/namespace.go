// Package testenv builds networks of Linux namespaces for tests and
// demonstrations: two hosts on a veth pair, or several on a bridge or on a
// switch that delays, drops and marks. It needs root, and never touches the
// machine's own interfaces.
//
// A network leaves nothing behind, even if its process is killed. Its
// namespaces have no names and last only while something holds them, and a
// watchdog process ends whatever still runs in them.
//
// The watchdog, the lasting network's switch and the first moments of each
// Command are the importing program started again under a special name. This
// package's init function takes those runs over, so they never reach main.
package testenv

import (
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"
)

const threadNamespace = "/proc/thread-self/ns/net"

// ErrNeedRoot reports that the process may not make network namespaces.
var ErrNeedRoot = errors.New("making network namespaces needs root; use sudo")

// A Namespace is a network namespace. It is safe for concurrent use.
type Namespace struct {
	file *os.File
	id   namespaceID
}

// namespaceID tells namespaces apart for as long as they exist.
type namespaceID struct{ device, inode uint64 }

func identify(path string) (namespaceID, error) {
	var stat unix.Stat_t
	err := unix.Stat(path, &stat)
	return namespaceID{stat.Dev, stat.Ino}, err
}

func descriptorPath(fd uintptr) string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), fd) }

func openNamespace(path string) (*Namespace, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	id, err := identify(descriptorPath(file.Fd()))
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &Namespace{file: file, id: id}, nil
}

func newNamespace() (ns *Namespace, err error) {
	create := func() error { return unix.Unshare(unix.CLONE_NEWNET) }
	err = visit(create, func() (err error) {
		ns, err = openNamespace(threadNamespace)
		return err
	})
	return ns, err
}

// Do calls f inside the namespace, on the calling goroutine. Sockets that f
// opens stay in the namespace; goroutines that it starts are outside.
func (ns *Namespace) Do(f func() error) error { return visit(ns.enter, f) }

// Path returns a file that names the namespace until its network is closed, as
// nsenter --net takes.
func (ns *Namespace) Path() string { return descriptorPath(ns.file.Fd()) }

func (ns *Namespace) enter() error { return unix.Setns(int(ns.file.Fd()), unix.CLONE_NEWNET) }

// visit calls f on a thread that enter has moved to another namespace. It moves
// the thread back however f ends, so f may call t.Fatal.
func visit(enter, f func() error) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	home, err := os.Open(threadNamespace)
	if err != nil {
		return err
	}
	defer home.Close()
	if err := enter(); errors.Is(err, unix.EPERM) {
		return ErrNeedRoot
	} else if err != nil {
		return fmt.Errorf("enter a network namespace: %w", err)
	}
	defer func() {
		if err := unix.Setns(int(home.Fd()), unix.CLONE_NEWNET); err != nil {
			// Any goroutine might run on this thread next, in the wrong network.
			panic(fmt.Errorf("testenv: leave a network namespace: %w", err))
		}
	}()
	return f()
}

// setSysctls sets files under /proc/sys/net in the calling thread's namespace.
func setSysctls(value string, names ...string) error {
	for _, name := range names {
		if err := os.WriteFile("/proc/sys/net/"+name, []byte(value), 0); err != nil {
			return err
		}
	}
	return nil
}
