package loader

import (
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/hostnet/rtlink"
)

func (h *hook) swapXDP(mode Mode, old, next *ebpf.Program) error {
	fd := func(p *ebpf.Program) []byte {
		if p == nil {
			return nl.Uint32Attr(^uint32(0))
		}
		return nl.Uint32Attr(uint32(p.FD()))
	}
	flags := uint32(unix.XDP_FLAGS_REPLACE | unix.XDP_FLAGS_DRV_MODE)
	if mode == Generic {
		flags = unix.XDP_FLAGS_REPLACE | unix.XDP_FLAGS_SKB_MODE
	}
	xdp := nl.NewRtAttr(unix.IFLA_XDP|unix.NLA_F_NESTED, nil)
	xdp.AddRtAttr(unix.IFLA_XDP_FD, fd(next))
	xdp.AddRtAttr(unix.IFLA_XDP_EXPECTED_FD, fd(old))
	xdp.AddRtAttr(unix.IFLA_XDP_FLAGS, nl.Uint32Attr(flags))
	_, err := rtlink.NewRequest(h.socket, unix.RTM_SETLINK, h.index, xdp).Execute(unix.NETLINK_ROUTE, 0)
	return err
}

func hasXDPProgram(link netlink.Link) bool {
	xdp := link.Attrs().Xdp
	return xdp != nil && xdp.Attached
}

// xdpOccupant returns the ID and mode of the XDP program on a link. The ID is 0 if
// there is none, or if there are several.
func xdpOccupant(link netlink.Link) (ebpf.ProgramID, Mode) {
	xdp := link.Attrs().Xdp
	if xdp == nil {
		return 0, Auto
	}
	if xdp.AttachMode == nl.XDP_ATTACHED_SKB {
		return ebpf.ProgramID(xdp.ProgId), Generic
	}
	return ebpf.ProgramID(xdp.ProgId), Native
}

// foreignXDP returns nil unless a link has an XDP program other than those given.
func foreignXDP(link netlink.Link, ours residents) *ForeignProgramError {
	id, mode := xdpOccupant(link)
	if !hasXDPProgram(link) || id != 0 && ours[mode].id == id {
		return nil
	}
	foreign := &ForeignProgramError{link.Attrs().Name, "other XDP programs"}
	if id == 0 {
		return foreign
	}
	foreign.program = fmt.Sprint("the XDP program ", id)
	if program, name, err := openProgram(id); err == nil {
		_ = program.Close() // only a descriptor
		foreign.program = fmt.Sprintf("the XDP program %q (id %d)", name, id)
	}
	return foreign
}

// A ForeignProgramError says that an interface's XDP program is someone else's.
type ForeignProgramError struct{ iface, program string }

func (e *ForeignProgramError) Error() string {
	return fmt.Sprintf("%s, and has room for only one; use --mode auto or tc, or remove it with `ip link set dev %s xdp off`", e.Cause(), e.iface)
}

// Cause is the error without its remedy.
func (e *ForeignProgramError) Cause() string { return e.iface + " already runs " + e.program }
