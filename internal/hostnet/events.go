package hostnet

import (
	"errors"
	"fmt"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"
)

const (
	// resyncPause separates two readings of the kernel's tables, so that a host
	// whose routes change all the time keeps the agent only partly busy.
	resyncPause = 20 * time.Millisecond
	// freshenInterval is how often neighbours are kept alive. Every route is
	// looked up again as well, since a redirect or a changed nexthop sends no event here.
	freshenInterval = 5 * time.Second
)

var eventGroups = []uint{
	unix.RTNLGRP_LINK, unix.RTNLGRP_NEIGH,
	unix.RTNLGRP_IPV4_IFADDR, unix.RTNLGRP_IPV4_ROUTE, unix.RTNLGRP_IPV4_RULE,
	unix.RTNLGRP_IPV6_IFADDR, unix.RTNLGRP_IPV6_ROUTE, unix.RTNLGRP_IPV6_RULE,
}

func (n *Network) receiveEvents() {
	for {
		events, _, err := n.events.Receive()
		select {
		case <-n.closing:
			return
		default:
		}
		switch {
		case errors.Is(err, unix.ENOBUFS): // events were lost
			n.linkChanged()
			n.outdateView((*viewReader).forgetAll)
		case err != nil:
			n.observer.Lost(fmt.Errorf("receive the kernel's events: %w", err))
			return
		}
		for i := range events {
			n.handleEvent(&events[i])
		}
	}
}

// handleEvent takes an event only as a hint to ask the kernel, so that their
// order relative to other readings does not matter.
func (n *Network) handleEvent(event *syscall.NetlinkMessage) {
	switch event.Header.Type {
	case unix.RTM_NEWNEIGH:
		if entry, err := netlink.NeighDeserialize(event.Data); err == nil {
			n.neighborChanged(hop{entry.LinkIndex, addrFrom(entry.IP)})
		}
	case unix.RTM_DELNEIGH, unix.RTM_GETNEIGH:
	case unix.RTM_NEWLINK, unix.RTM_DELLINK:
		index := int(nl.DeserializeIfInfomsg(event.Data).Index)
		if index == n.index && event.Header.Type == unix.RTM_NEWLINK {
			n.linkChanged()
		}
		n.outdateView(func(r *viewReader) { r.forget(index) })
	case unix.RTM_NEWADDR, unix.RTM_DELADDR:
		n.outdateView(func(*viewReader) {})
	default:
		n.markOutdated()
	}
}

func (n *Network) linkChanged() {
	n.speedKnown.Store(false)
	n.observer.LinkChanged()
}

func (n *Network) neighborChanged(h hop) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if nb := n.neighbors[h]; nb != nil {
		n.consult(nb)
	}
}

// outdateView has the view read again, after forget has dropped what is stale.
func (n *Network) outdateView(forget func(*viewReader)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	forget(&n.reader)
	n.viewOutdated = true
	n.markOutdated()
}

func (n *Network) markOutdated() {
	n.waysOutdated.Store(true)
	select {
	case n.outdated <- struct{}{}:
	default:
	}
}

func (n *Network) maintain() {
	ticker := time.NewTicker(freshenInterval)
	defer ticker.Stop()
	for {
		select {
		case <-n.closing:
			return
		case <-ticker.C:
		case <-n.outdated:
		}
		began := time.Now()
		n.resync()
		select {
		case <-n.closing:
			return
		case <-time.After(max(resyncPause, time.Since(began))):
		}
	}
}

func (n *Network) resync() {
	n.mu.Lock()
	defer n.mu.Unlock()
	if n.viewOutdated {
		if err := n.refresh(); err != nil {
			if !errors.Is(err, errGone) {
				n.log.Warn("cannot read the interface's configuration", zap.Error(err))
			}
			return
		}
	}
	clear(n.ways)
	for ends, p := range n.paths {
		// A path that has lost its route or address keeps the old one, which may come back.
		if w, err := n.findWay(ends); err == nil {
			n.steer(p, w)
			n.publish(p)
		}
	}
	for _, nb := range n.neighbors {
		n.freshen(nb)
	}
}
