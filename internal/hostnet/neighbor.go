package hostnet

import (
	"errors"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// probeInterval is the least time between two solicitations of a neighbour.
	probeInterval = 250 * time.Millisecond

	staticStates = netlink.NUD_PERMANENT | netlink.NUD_NOARP
	validStates  = staticStates | netlink.NUD_REACHABLE | netlink.NUD_STALE | netlink.NUD_DELAY | netlink.NUD_PROBE
)

// A neighbor is the next hop of some paths. It keeps its last MAC when the
// kernel forgets it: an old address is more use than none.
type neighbor struct {
	hop
	mac    wire.MAC
	known  bool
	probed time.Time
	// gateway is set once the neighbour has led to any address but its own.
	gateway bool
	paths   map[*path]struct{}
}

func (n *Network) joinNeighbor(p *path) {
	if !p.hop.addr.IsValid() {
		return
	}
	nb := n.neighbors[p.hop]
	if nb == nil {
		nb = &neighbor{hop: p.hop, paths: map[*path]struct{}{}}
		n.neighbors[p.hop] = nb
		n.freshen(nb)
	}
	if !nb.gateway && p.hop.addr != p.Peer {
		nb.gateway = true
		select {
		case n.newGateway <- struct{}{}:
		default:
		}
	}
	nb.paths[p] = struct{}{}
	p.neighbor = nb
}

func (n *Network) leaveNeighbor(p *path) {
	nb := p.neighbor
	if nb == nil {
		return
	}
	p.neighbor = nil
	if delete(nb.paths, p); len(nb.paths) == 0 {
		delete(n.neighbors, nb.hop)
	}
}

// learn takes a neighbour's MAC from the kernel's entry, if that has one.
func (n *Network) learn(nb *neighbor, entry *netlink.Neigh) {
	mac, ok := macFrom(entry.HardwareAddr)
	if !ok || entry.State&validStates == 0 {
		return
	}
	isNew := !nb.known || mac != nb.mac
	nb.mac, nb.known = mac, true
	for p := range nb.paths {
		if isNew || p.blocked {
			n.judge(p)
		}
	}
}

// freshen does for a neighbour what traffic through the kernel would: it has a
// missing entry resolved and a stale one confirmed.
func (n *Network) freshen(nb *neighbor) {
	if state, dynamic := n.consult(nb); dynamic && state != netlink.NUD_REACHABLE {
		n.use(nb)
	}
}

// NewGateway has a value once a gateway has come into use.
func (n *Network) NewGateway() <-chan struct{} { return n.newGateway }

// UsesGateways reports whether any followed route goes through a gateway.
func (n *Network) UsesGateways() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, nb := range n.neighbors {
		if nb.gateway {
			return true
		}
	}
	return false
}

// SuspectGateways has every gateway in use probed again.
func (n *Network) SuspectGateways() {
	n.mu.Lock()
	defer n.mu.Unlock()
	for _, nb := range n.neighbors {
		if nb.gateway {
			n.probe(nb, netip.Addr{})
		}
	}
}

// probe asks the whole link who has the neighbour's address. The kernel would
// first spend seconds asking the MAC that it knows. The question comes from
// local if it can, which renews the neighbour's entry for that address too.
func (n *Network) probe(nb *neighbor, local netip.Addr) {
	if nb == nil || time.Since(nb.probed) < probeInterval {
		return
	}
	nb.probed = time.Now()
	state, dynamic := n.consult(nb)
	if !dynamic {
		return
	}
	// The answer needs an entry to land in. But using a stale entry counts as
	// updating it, and ARP then ignores a new MAC for its locktime.
	if state&validStates == 0 {
		n.use(nb)
	}
	l := n.view.link(nb.link)
	if l == nil {
		return
	}
	from, ok := address{local, l}, true
	if n.view.owner(local) != l || local.Is4() != nb.addr.Is4() {
		from, ok = n.view.firstAddress(nb.addr, l)
	}
	if ok {
		n.report(nb, n.solicitor.solicit(from, nb.addr))
	}
}

// consult reads and learns the kernel's entry. An entry that is not dynamic was
// set by someone else, and NTF_USE would strip it of that standing.
func (n *Network) consult(nb *neighbor) (state int, dynamic bool) {
	entry, err := n.readEntry(nb.hop)
	if errors.Is(err, unix.ENOENT) {
		return netlink.NUD_NONE, true
	}
	if err != nil {
		n.report(nb, err)
		return netlink.NUD_NONE, false
	}
	n.learn(nb, entry)
	return entry.State, entry.State&staticStates == 0 &&
		entry.Flags&netlink.NTF_EXT_LEARNED == 0 && entry.FlagsExt == 0
}

func (n *Network) readEntry(h hop) (*netlink.Neigh, error) {
	request := nl.NewNetlinkRequest(unix.RTM_GETNEIGH, 0)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: n.requests}
	request.AddData(&netlink.Ndmsg{Family: uint8(nl.GetIPFamily(h.addr.AsSlice())), Index: uint32(h.link)})
	request.AddData(nl.NewRtAttr(netlink.NDA_DST, h.addr.AsSlice()))
	replies, err := request.Execute(unix.NETLINK_ROUTE, unix.RTM_NEWNEIGH)
	if err != nil {
		return nil, err
	}
	if len(replies) == 0 {
		return nil, unix.ENOENT
	}
	return netlink.NeighDeserialize(replies[0])
}

func (n *Network) use(nb *neighbor) {
	n.report(nb, n.netlink.NeighSet(&netlink.Neigh{LinkIndex: nb.link, IP: nb.addr.AsSlice(), Flags: netlink.NTF_USE}))
}

// report logs a failure that the next probe will retry, as on a link that is down.
func (n *Network) report(nb *neighbor, err error) {
	if err != nil {
		n.log.Debug("neighbour discovery failed", zap.Stringer("neighbour", nb.addr), zap.Error(err))
	}
}
