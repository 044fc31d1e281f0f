package hostnet

import (
	"fmt"

	"github.com/vishvananda/netlink"
)

// ReadState looks once at an interface of the calling thread's network namespace.
// It needs no privilege, and leaves out the speed.
func ReadState(index int) (State, error) {
	v, err := readView(&netlink.Handle{}, index)
	if err != nil {
		return State{}, fmt.Errorf("read the interface's configuration: %w", err)
	}
	return v.state(), nil
}
