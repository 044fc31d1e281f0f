package hostnet

import (
	"fmt"
	"runtime"

	"github.com/vishvananda/netns"
)

// A Namespace lets any goroutine make sockets in one network namespace.
type Namespace struct{ handle netns.NsHandle }

// CurrentNamespace returns the network namespace of the calling thread.
func CurrentNamespace() (*Namespace, error) {
	handle, err := currentHandle()
	if err != nil {
		return nil, err
	}
	return &Namespace{handle}, nil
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
func (n *Namespace) Do(f func() error) error {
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

// Close lets the namespace go.
func (n *Namespace) Close() error { return n.handle.Close() }
