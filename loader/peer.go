package loader

import (
	"errors"
	"fmt"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/hostnet/rtlink"
)

// peerIsGeneric reports a veth whose other end runs xroce in generic mode. Generic XDP
// skips whatever tc has redirected, as the tc hook's replies are. A bridge or a router
// between the two clears that mark.
func (h *hook) peerIsGeneric(link netlink.Link) bool {
	if link.Type() != "veth" {
		return false
	}
	peer, err := rtlink.ReadPeer(h.socket, link)
	if err != nil { // its namespace is closed to us, or going away
		return false
	}
	id, mode := xdpOccupant(peer)
	if mode != Generic {
		return false
	}
	program, name, err := openProgram(id)
	if err != nil {
		return errors.Is(err, unix.EPERM)
	}
	defer program.Close()
	return strings.HasPrefix(name, programPrefix)
}

// A peerWatch hears of changes to the other end of a veth, in whichever namespace that is.
type peerWatch struct {
	events *nl.NetlinkSocket
	index  int32
}

func watchPeer(veth netlink.Link) (*peerWatch, error) {
	events, err := nl.Subscribe(unix.NETLINK_ROUTE, unix.RTNLGRP_LINK)
	if err != nil {
		return nil, fmt.Errorf("subscribe to link events: %w", err)
	}
	// This takes CAP_NET_BROADCAST. Without it, the next review finds the change.
	_ = unix.SetsockoptInt(events.GetFd(), unix.SOL_NETLINK, unix.NETLINK_LISTEN_ALL_NSID, 1)
	return &peerWatch{events, int32(veth.Attrs().ParentIndex)}, nil
}

// run calls changed whenever the peer may have changed, until close.
func (w *peerWatch) run(changed func()) {
	for {
		events, _, err := w.events.Receive()
		if err != nil && !errors.Is(err, unix.ENOBUFS) {
			return
		}
		for _, event := range events {
			if nl.DeserializeIfInfomsg(event.Data).Index == w.index {
				changed()
			}
		}
	}
}

// close ends run. w may be nil.
func (w *peerWatch) close() {
	if w != nil {
		w.events.Close()
	}
}
