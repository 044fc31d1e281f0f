package agent

import (
	"errors"
	"fmt"
	"net"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"

	"github.com/xroce/xroce/internal/namespace"
	"github.com/xroce/xroce/internal/namespace/holders"
	"github.com/xroce/xroce/loader"
)

// RemoveMoved removes a program, of those given, that an interface has taken with
// it out of the namespace home. The caller must hold no descriptor of any of them.
func RemoveMoved(home *namespace.Handle, programs ...ebpf.ProgramID) error {
	if !slices.ContainsFunc(programs, loader.ProgramExists) {
		return nil
	}
	all, err := holders.All()
	if err != nil {
		return err
	}
	tried := map[uint64]bool{home.Inode(): true}
	for holder := range all {
		if tried[holder.Namespace] {
			continue
		}
		other, err := namespace.Open(holder.Path)
		if err != nil {
			continue // the holder has gone
		}
		tried[holder.Namespace] = true
		found, err := removeFrom(home, other, programs)
		if err = errors.Join(err, other.Close()); found || err != nil {
			return err
		}
	}
	return nil
}

func removeFrom(home, other *namespace.Handle, programs []ebpf.ProgramID) (found bool, err error) {
	// A move gives the new namespace an ID in the old, so most need not be entered.
	var id int
	if err := home.Do(func() (err error) {
		id, err = netlink.GetNetNsIdByFd(other.FD())
		return err
	}); err != nil || id < 0 {
		return false, err
	}
	err = other.Do(func() error {
		interfaces, err := net.Interfaces()
		if err != nil {
			return fmt.Errorf("list network interfaces: %w", err)
		}
		for i := range interfaces {
			if runs, _ := loader.Runs(interfaces[i].Index, programs); runs {
				found = true
				return RemoveLeftover(&interfaces[i], true)
			}
		}
		return nil
	})
	return found, err
}
