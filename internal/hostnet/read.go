package hostnet

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/hostnet/rtlink"
	"github.com/xroce/xroce/internal/roce/wire"
)

var errGone = errors.New("the interface was deleted or moved to another namespace")

// ReadState looks once at an interface of the calling thread's network namespace.
// It needs no privilege, and leaves out the speed.
func ReadState(index int) (State, error) { return readState(viewReader{index: index}) }

// ReadStateForSockets is ReadState as OpenForSockets sees it.
func ReadStateForSockets(index int) (State, error) {
	return readState(viewReader{index: index, sockets: true})
}

func readState(r viewReader) (State, error) {
	r.handle = &netlink.Handle{}
	v, err := r.read()
	if err != nil {
		return State{}, fmt.Errorf("read the interface's configuration: %w", err)
	}
	return v.state(), nil
}

// A viewReader reads views. A host may have thousands of links, so it asks only
// about those that have an address, and only once about unrelated ones.
type viewReader struct {
	index int
	// sockets is set for OpenForSockets.
	sockets bool
	handle  *netlink.Handle
	socket  *nl.SocketHandle
	// unrelated holds the links of the last reading that are neither the
	// interface nor one of its VLANs, by index.
	unrelated map[int]netlink.Link
}

// forget has a link that has changed read again.
func (r *viewReader) forget(index int) { delete(r.unrelated, index) }

func (r *viewReader) forgetAll() { clear(r.unrelated) }

func (r *viewReader) read() (*view, error) {
	own, err := rtlink.Read(r.socket, r.index)
	if errors.Is(err, unix.ENODEV) {
		return nil, errGone
	}
	if err != nil {
		return nil, err
	}
	main, ok := linkFrom(own)
	if !ok && !r.sockets {
		return nil, errGone
	}
	addresses, err := r.usableAddresses()
	if err != nil {
		return nil, err
	}
	others, err := r.otherLinks(addresses)
	if err != nil {
		return nil, err
	}

	v := &view{links: []*link{main}, siblings: map[netip.Addr]wire.MAC{}}
	for _, a := range addresses {
		if l := v.link(a.LinkIndex); l != nil {
			v.addresses = append(v.addresses, address{addrFrom(a.IP), l})
		} else if r.sockets {
			v.addSibling(addrFrom(a.IP), own)
		} else if other, ok := others[a.LinkIndex]; ok {
			v.addOther(addrFrom(a.IP), other)
		}
	}
	v.sortAddresses()
	return v, nil
}

func (r *viewReader) usableAddresses() (usable []netlink.Addr, err error) {
	all, err := wholeDump(func() ([]netlink.Addr, error) { return r.handle.AddrList(nil, netlink.FAMILY_ALL) })
	for _, a := range all {
		addr := addrFrom(a.IP)
		if addr.IsValid() && !addr.IsMulticast() && a.Flags&(unix.IFA_F_TENTATIVE|unix.IFA_F_DADFAILED) == 0 {
			usable = append(usable, a)
		}
	}
	return usable, err
}

// otherLinks returns the links that have the addresses, but for the interface.
func (r *viewReader) otherLinks(addresses []netlink.Addr) (map[int]netlink.Link, error) {
	links := map[int]netlink.Link{}
	unrelated := map[int]netlink.Link{}
	for _, a := range addresses {
		index := a.LinkIndex
		if index == r.index || links[index] != nil {
			continue
		}
		l, known := r.unrelated[index]
		if !known {
			var err error
			if l, err = rtlink.Read(r.socket, index); errors.Is(err, unix.ENODEV) {
				continue
			} else if err != nil {
				return nil, err
			}
		}
		links[index] = l
		if !isVLANOf(l, r.index) {
			unrelated[index] = l
		}
	}
	r.unrelated = unrelated
	return links, nil
}

// wholeDump repeats a dump that a concurrent change has made inconsistent.
func wholeDump[T any](dump func() ([]T, error)) (items []T, err error) {
	for range 10 {
		if items, err = dump(); !errors.Is(err, netlink.ErrDumpInterrupted) {
			break
		}
	}
	return items, err
}
