package hostnet

import (
	"net/netip"

	"go.uber.org/zap"
)

// A Firewall says whether the host drops RoCE from local to peer, on the link with that index.
type Firewall func(local, peer netip.Addr, link int) (drops, known bool)

// Obey has each route that is followed, and each later one, put to a firewall or, if
// that is nil, to none. It does not use the last one after it has returned.
func (n *Network) Obey(firewall Firewall) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.firewall = firewall
	for _, p := range n.paths {
		n.judge(p)
	}
}

// Appeal puts the routes that are blocked to the firewall again.
func (n *Network) Appeal() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, p := range n.paths {
		if p.blocked {
			n.judge(p)
		}
	}
}

// Refusals counts the routes that have become blocked.
func (n *Network) Refusals() uint64 { return n.refusals.Load() }

// judge is publish, once the firewall has been asked.
func (n *Network) judge(p *path) {
	l := n.view.owner(p.Local)
	blocked := false
	if n.firewall != nil && !p.Loopback {
		blocked = p.blocked // until there is a new verdict
		if l != nil {
			if drops, known := n.firewall(p.Local, p.Peer, l.index); known {
				blocked = drops || blocked && n.awaitsNeighbor(p.hop)
			}
		}
	}
	if blocked && !p.blocked {
		n.refusals.Add(1)
		n.log.Warn("the firewall drops what is sent to a peer", zap.Stringer("peer", p.Peer))
	}
	p.blocked = blocked
	n.publish(p)
}

// awaitsNeighbor reports whether what the kernel sends by a hop waits, short of the egress hook.
func (n *Network) awaitsNeighbor(h hop) bool {
	if !h.addr.IsValid() {
		return false
	}
	entry, err := n.readEntry(h)
	return err != nil || entry.State&validStates == 0
}
