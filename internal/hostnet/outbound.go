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
		n.judge(p, p.way)
	}
}

// Appeal puts the routes that are blocked to the firewall again.
func (n *Network) Appeal() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, p := range n.paths {
		if p.blocked {
			n.judge(p, p.way)
		}
	}
}

// Refusals counts the routes that have become blocked.
func (n *Network) Refusals() uint64 { return n.refusals.Load() }

// judge is steer, once the firewall has been asked about the way.
func (n *Network) judge(p *path, w way) {
	l := n.view.owner(w.Local)
	blocked := false
	if n.firewall != nil && !w.Loopback {
		blocked = p.blocked // until there is a new verdict
		if l != nil {
			if drops, known := n.firewall(w.Local, w.Peer, l.index); known {
				blocked = drops
			}
		}
	}
	if blocked && !p.blocked {
		n.refusals.Add(1)
		n.log.Warn("the firewall drops what is sent to a peer", zap.Stringer("peer", w.Peer))
	}
	p.blocked = blocked
	n.steer(p, w)
}
