package rtlink

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// markPrefix starts the alternative name of an interface whose tc ingress runs xroce.
// Unlike an XDP program, one at tcx shows only to root, and comes and goes with no event.
const markPrefix = "xroce-tc-"

func isMark(name string) bool { return strings.HasPrefix(name, markPrefix) }

// Marked reports whether Mark has been called on a link.
func Marked(link netlink.Link) bool { return slices.ContainsFunc(link.Attrs().AltNames, isMark) }

// Hooked reports whether a link may run xroce: it is marked, or has an XDP program.
func Hooked(link netlink.Link) bool {
	xdp := link.Attrs().Xdp
	return xdp != nil && xdp.Attached || Marked(link)
}

// Mark gives an interface an alternative name, unless it has one of ours. The number
// must be unique on the machine, or the name could keep it out of another namespace.
func Mark(socket *nl.SocketHandle, index int, number uint32) error {
	link, err := Read(socket, index)
	if err != nil || Marked(link) {
		return err
	}
	return changeNames(socket, index, unix.RTM_NEWLINKPROP, fmt.Sprint(markPrefix, number))
}

// Unmark undoes Mark.
func Unmark(socket *nl.SocketHandle, index int) error {
	link, err := Read(socket, index)
	if err != nil {
		return err
	}
	for _, name := range link.Attrs().AltNames {
		if isMark(name) {
			err = errors.Join(err, changeNames(socket, index, unix.RTM_DELLINKPROP, name))
		}
	}
	return err
}

func changeNames(socket *nl.SocketHandle, index, command int, name string) error {
	names := nl.NewRtAttr(unix.IFLA_PROP_LIST|unix.NLA_F_NESTED, nil)
	names.AddRtAttr(unix.IFLA_ALT_IFNAME, nl.ZeroTerminated(name))
	if _, err := NewRequest(socket, command, index, names).Execute(unix.NETLINK_ROUTE, 0); err != nil {
		return fmt.Errorf("change the alternative name %s: %w", name, err)
	}
	return nil
}
