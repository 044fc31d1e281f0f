package hostnet

import (
	"net/netip"

	"go.uber.org/zap"
)

// A Firewall is the host's, for what it sends. The zero value passes everything.
type Firewall struct {
	// Drops says whether it drops RoCE from local to peer, on the link with that index.
	Drops func(local, peer netip.Addr, link int, egress bool) (drops, known bool)
	// Egress is set if it has rules that a packet meets only once its next hop is resolved.
	Egress bool
}

// Obey has each route that is followed, and each later one, put to a firewall. It does
// not use the last one after it has returned.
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
	if p.neighbor != nil && !p.neighbor.known {
		return // until it is learnt
	}
	blocked := n.blocks(p)
	if blocked && !p.blocked {
		n.refusals.Add(1)
		n.log.Warn("the firewall drops what is sent to a peer", zap.Stringer("peer", p.Peer))
	}
	p.blocked = blocked
	n.publish(p)
}

func (n *Network) blocks(p *path) bool {
	f, l := n.firewall, n.view.owner(p.Local)
	switch {
	case f.Drops == nil || p.Loopback:
		return false
	case l == nil:
		return p.blocked
	}
	// A MAC that the kernel has forgotten is no way round rules that cannot be asked.
	unasked := f.Egress && n.awaitsNeighbor(p.hop)
	drops, known := f.Drops(p.Local, p.Peer, l.index, f.Egress)
	if unasked && !n.awaitsNeighbor(p.hop) { // The probe has had it resolved.
		drops, known = f.Drops(p.Local, p.Peer, l.index, f.Egress)
		unasked = false
	}
	return unasked || drops || !known && p.blocked
}

// awaitsNeighbor reports whether what the kernel sends by a hop waits, short of the egress hook.
func (n *Network) awaitsNeighbor(h hop) bool {
	if !h.addr.IsValid() {
		return false
	}
	entry, err := n.readEntry(h)
	return err != nil || entry.State&validStates == 0
}
