package loader

import (
	"errors"
	"fmt"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/netdev.h.
const (
	netdevGet          = 1
	netdevAttrIndex    = 1
	netdevAttrFeatures = 3
)

// xdpFeatures is what a driver says that it can do with XDP.
type xdpFeatures uint64

const (
	featureBasic    xdpFeatures = 1 << 0
	featureNDOXmit  xdpFeatures = 1 << 2
	featureZeroCopy xdpFeatures = 1 << 3
	featureFrags    xdpFeatures = 1 << 5
)

// netdev reads an interface's XDP features from the generic netlink family of
// that name, in the network namespace in which it was opened.
type netdev struct {
	family   uint16 // 0 if the kernel lacks it
	requests *nl.SocketHandle
	events   *nl.SocketHandle
}

func openNetdev() (*netdev, error) {
	family, group, err := findFamily("netdev", "mgmt")
	if errors.Is(err, unix.ENOENT) {
		return openLinksOnly()
	}
	if err != nil {
		return nil, fmt.Errorf("find the netdev netlink family: %w", err)
	}
	return openNetdevOn(unix.NETLINK_GENERIC, family, group)
}

func openNetdevOn(protocol int, family uint16, group uint32) (d *netdev, err error) {
	d = &netdev{family: family}
	if d.requests, err = openNetlink(protocol); err != nil {
		return nil, err
	}
	if d.events, err = openNetlink(protocol); err != nil {
		d.requests.Close()
		return nil, err
	}
	err = unix.SetsockoptInt(d.events.Socket.GetFd(), unix.SOL_NETLINK, unix.NETLINK_ADD_MEMBERSHIP, int(group))
	if err != nil {
		d.close()
		return nil, fmt.Errorf("subscribe to XDP features: %w", err)
	}
	return d, nil
}

// findFamily is netlink.GenlFamilyGet with a sound header; see genlHeader.
func findFamily(name, groupName string) (family uint16, group uint32, err error) {
	request := nl.NewNetlinkRequest(nl.GENL_ID_CTRL, 0)
	request.AddData(genlHeader{nl.GENL_CTRL_CMD_GETFAMILY, nl.GENL_CTRL_VERSION})
	request.AddData(nl.NewRtAttr(nl.GENL_CTRL_ATTR_FAMILY_NAME, nl.ZeroTerminated(name)))
	replies, err := request.Execute(unix.NETLINK_GENERIC, 0)
	if err != nil {
		return 0, 0, err
	}
	for _, reply := range replies {
		attrs, _ := nl.ParseRouteAttrAsMap(reply[nl.SizeofGenlmsg:]) // a bad reply names no group
		groups, _ := nl.ParseRouteAttr(attrs[nl.GENL_CTRL_ATTR_MCAST_GROUPS].Value)
		for _, g := range groups {
			fields, _ := nl.ParseRouteAttrAsMap(g.Value)
			if unix.ByteSliceToString(fields[nl.GENL_CTRL_ATTR_MCAST_GRP_NAME].Value) == groupName {
				return nl.NativeEndian().Uint16(attrs[nl.GENL_CTRL_ATTR_FAMILY_ID].Value),
					nl.NativeEndian().Uint32(fields[nl.GENL_CTRL_ATTR_MCAST_GRP_ID].Value), nil
			}
		}
	}
	return 0, 0, unix.ENOENT
}

func (d *netdev) close() {
	d.requests.Close()
	d.events.Close()
}

func (d *netdev) ask(command uint8, flags int, attrs ...*nl.RtAttr) ([][]byte, error) {
	if d.family == 0 {
		return nil, unix.EOPNOTSUPP
	}
	request := nl.NewNetlinkRequest(int(d.family), flags)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_GENERIC: d.requests}
	request.AddData(genlHeader{command, 1})
	for _, attr := range attrs {
		request.AddData(attr)
	}
	return request.Execute(unix.NETLINK_GENERIC, d.family)
}

func (d *netdev) features(index int) (xdpFeatures, error) {
	if d.family == 0 {
		return guessFeatures(d.requests, index)
	}
	replies, err := d.ask(netdevGet, 0, nl.NewRtAttr(netdevAttrIndex, nl.Uint32Attr(uint32(index))))
	if err != nil {
		return 0, fmt.Errorf("read XDP features: %w", err)
	}
	for _, reply := range replies {
		attrs, err := nl.ParseRouteAttrAsMap(reply[nl.SizeofGenlmsg:])
		if value := attrs[netdevAttrFeatures].Value; err == nil && len(value) == 8 {
			return xdpFeatures(nl.NativeEndian().Uint64(value)), nil
		}
	}
	return 0, errors.New("read XDP features: the kernel's reply has none")
}

// HasZeroCopy reports whether the driver of an interface in the calling thread's
// network namespace has zero-copy AF_XDP.
func HasZeroCopy(index int) (bool, error) {
	d, err := openNetdev()
	if err != nil {
		return false, err
	}
	defer d.close()
	features, err := d.features(index)
	return features&featureZeroCopy != 0, err
}

// genlHeader stands in for nl.Genlmsg, which sends two bytes from beyond its own
// end as the reserved field. This family insists that they are zero.
type genlHeader struct{ command, version uint8 }

func (genlHeader) Len() int            { return nl.SizeofGenlmsg }
func (h genlHeader) Serialize() []byte { return []byte{h.command, h.version, 0, 0} }

// watch calls changed whenever any interface's features may have changed, until close.
func (d *netdev) watch(changed func()) {
	for {
		if _, _, err := d.events.Socket.Receive(); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return
		}
		changed()
	}
}
