package loader

import (
	"errors"
	"fmt"
	"net"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/hostnet/rtlink"
)

// openLinksOnly stands in for the netdev family, which came with Linux 6.3. A veth
// whose peer gains or loses an XDP program changes its offloads, which is a link event.
func openLinksOnly() (*netdev, error) {
	return openNetdevOn(unix.NETLINK_ROUTE, 0, unix.RTNLGRP_LINK)
}

// guessFeatures knows only of a veth. Any other driver must be tried.
func guessFeatures(socket *nl.SocketHandle, index int) (xdpFeatures, error) {
	link, err := rtlink.Read(socket, index)
	if err != nil {
		return 0, fmt.Errorf("read XDP features: %w", err)
	}
	if link.Type() != "veth" {
		return 0, nil
	}
	features := featureBasic | featureFrags
	peer, err := rtlink.ReadPeer(socket, link)
	if errors.Is(err, unix.EACCES) || errors.Is(err, unix.ENODEV) || errors.Is(err, unix.EINVAL) {
		return features, nil // Its namespace is closed to us, or going away.
	}
	if err != nil {
		return 0, fmt.Errorf("read the veth's peer: %w", err)
	}
	// A peer with GRO would do too, but that shows only in its own namespace.
	if xdp := peer.Attrs().Xdp; xdp != nil && xdp.AttachMode == nl.XDP_ATTACHED_DRV && peer.Attrs().Flags&net.FlagUp != 0 {
		features |= featureNDOXmit
	}
	return features, nil
}
