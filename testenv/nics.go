package testenv

import (
	"fmt"
	"testing"

	"github.com/vishvananda/netlink"
)

// StartOnNICs builds a Pair from two interfaces that something else joins, or
// fails the test. It takes them out of the caller's namespace, so it is for the
// spare NICs of a throw-away virtual machine. Options.Queues has no effect.
func StartOnNICs(tb testing.TB, nicA, nicB string, opts Options) *Pair {
	tb.Helper()
	p := new(Pair)
	err := p.build(pairHosts, opts, func() error {
		p.A, p.B = p.Hosts[0], p.Hosts[1]
		if err := p.A.adopt(nicA, p.opts.MTU); err != nil {
			return err
		}
		return p.B.adopt(nicB, p.opts.MTU)
	})
	return closeAfter(tb, p, err)
}

// adopt makes an interface of the calling thread's namespace the host's own.
func (h *Host) adopt(name string, mtu int) error {
	h.Interface = name
	link, err := netlink.LinkByName(name)
	if err == nil {
		err = netlink.LinkSetMTU(link, mtu)
	}
	if err == nil {
		err = netlink.LinkSetNsFd(link, int(h.file.Fd()))
	}
	if err != nil {
		return fmt.Errorf("take %s: %w", name, err)
	}
	return nil
}
