// Package rtlink reads and marks one interface over rtnetlink.
package rtlink

import (
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Read is netlink.LinkByIndex without the data of each virtual function, which
// a driver may fetch from its firmware while it holds the RTNL lock. It asks
// through socket or, if that is nil, in the calling thread's namespace.
//
// The error matches unix.ENODEV if there is no such interface.
func Read(socket *nl.SocketHandle, index int) (netlink.Link, error) {
	return read(socket, index)
}

// ReadPeer is Read for the other end of a veth, in whichever namespace that is.
func ReadPeer(socket *nl.SocketHandle, veth netlink.Link) (netlink.Link, error) {
	attrs := veth.Attrs()
	if attrs.NetNsID < 0 {
		return read(socket, attrs.ParentIndex)
	}
	return read(socket, attrs.ParentIndex, nl.NewRtAttr(unix.IFLA_TARGET_NETNSID, nl.Uint32Attr(uint32(attrs.NetNsID))))
}

// NewRequest returns a command about an interface, for socket if that is not nil.
func NewRequest(socket *nl.SocketHandle, command, index int, attrs ...*nl.RtAttr) *nl.NetlinkRequest {
	request := nl.NewNetlinkRequest(command, unix.NLM_F_ACK)
	if socket != nil {
		request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: socket}
	}
	target := nl.NewIfInfomsg(unix.AF_UNSPEC)
	target.Index = int32(index)
	request.AddData(target)
	for _, attr := range attrs {
		request.AddData(attr)
	}
	return request
}

func read(socket *nl.SocketHandle, index int, attrs ...*nl.RtAttr) (netlink.Link, error) {
	replies, err := NewRequest(socket, unix.RTM_GETLINK, index, attrs...).Execute(unix.NETLINK_ROUTE, unix.RTM_NEWLINK)
	if err != nil {
		return nil, err
	}
	if len(replies) == 0 {
		return nil, unix.ENODEV
	}
	return netlink.LinkDeserialize(nil, replies[0])
}
