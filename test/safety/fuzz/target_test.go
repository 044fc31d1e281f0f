package fuzz_test

import (
	"io"
	"net/netip"
	"slices"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

const (
	qkey     = 0x11111111
	peerQPN  = 0x123456
	receives = 6
)

var group = netip.MustParseAddr("239.5.5.5")

// A node is the process under test, and the host that the packets claim to be from.
type node struct {
	*simnet.Process
	peer   *simnet.Host
	pd     *verbs.PD
	arenas []*arena
}

func newNode(host, peer *simnet.Host) *node {
	n := &node{Process: host.Start(), peer: peer}
	n.pd = rig.Must(n.NewPD())
	n.arenas = newArenas(n.pd)
	return n
}

// A target is a QP that is ready for packets.
type target struct {
	*verbs.QP
	node     *node
	service  wire.Service
	cq       *verbs.CQ
	srq      *verbs.SRQ
	mtu      int
	envelope wire.Envelope
	// shared is the QP as XDP has it, from which packets learn what would be right.
	shared *maps.QP
	// windowKey is one that a SEND may invalidate.
	windowKey verbs.Key
	made      []io.Closer
}

func keep[T io.Closer](q *target, object T) T {
	q.made = append(q.made, object)
	return object
}

func (q *target) close() {
	for _, object := range slices.Backward(q.made) {
		must(object.Close())
	}
}

var services = map[verbs.QPType]wire.Service{
	verbs.RC: wire.RC, verbs.UC: wire.UC, verbs.UD: wire.UD, verbs.XRCInitiator: wire.XRC, verbs.XRCTarget: wire.XRC,
}

func (n *node) newTarget(t *tape, kind verbs.QPType, extensions verbs.Extensions) *target {
	q := &target{node: n, service: services[kind], mtu: pick(t, 256, 1024, 4096)}
	q.envelope = wire.Envelope{SourceMAC: n.peer.MAC, DestMAC: n.Host.MAC, Source: n.peer.IPv4, Dest: n.Host.IPv4, HopLimit: 64}
	if t.oneIn(2) {
		q.envelope.Source, q.envelope.Dest = n.peer.IPv6, n.Host.IPv6
	}
	q.cq = keep(q, rig.Must(n.NewCQ(256)))
	config := verbs.QPConfig{Type: kind, SendCQ: q.cq, RecvCQ: q.cq, QKey: qkey, Local: q.envelope.Dest}
	switch {
	case kind == verbs.XRCTarget:
		config.Domain = keep(q, rig.Must(n.NewXRCDomain()))
		q.srq = keep(q, rig.Must(n.pd.NewSRQ(verbs.SRQConfig{Domain: config.Domain, CQ: q.cq})))
	case (kind == verbs.RC || kind == verbs.UD) && t.oneIn(3):
		q.srq = keep(q, rig.Must(n.pd.NewSRQ(verbs.SRQConfig{})))
		config.SRQ = q.srq
	}
	q.QP = keep(q, rig.Must(n.pd.NewQP(config)))
	q.shared = &n.State().QPs[int(q.Number())%maps.MaxQPs]
	if kind == verbs.UD {
		must(q.Activate())
		must(q.Join(group))
	} else {
		must(q.Connect(verbs.Endpoint{
			Addr: q.envelope.Source, QPN: peerQPN, PSN: wire.MaxPSN - wire.PSN(t.below(16)),
			MTU: verbs.MTU(q.mtu), MaxReads: verbs.MaxReads, Extensions: extensions,
		}))
	}
	if kind != verbs.XRCInitiator {
		q.postReceives(t)
	}
	return q
}

// buffer returns part of an MR, which as often as not touches one of its guards.
func buffer(t *tape, mr *verbs.MR, length int) verbs.Buffer {
	return mr.Slice(pick(t, 0, regionLen-length, t.below(regionLen-length+1)), length)
}

func (q *target) postReceives(t *tape) {
	post := q.PostRecv
	if q.srq != nil {
		post = q.srq.PostRecv
	}
	for range receives {
		local := pick(t, q.node.arenas...).local
		wr := verbs.RecvWR{Local: buffer(t, local, pick(t, regionLen, regionLen, q.mtu+verbs.GRHLen, t.below(300)))}
		if t.oneIn(4) {
			wr.More = []verbs.Buffer{buffer(t, local, t.below(regionLen))}
		}
		rig.Must(post(wr))
	}
}

// bindWindow lends the peer the second half of an open MR.
func (q *target) bindWindow(t *tape) {
	mr, window := pick(t, q.node.arenas...).open, keep(q, rig.Must(q.node.pd.NewWindow(verbs.Type2)))
	q.windowKey = window.NextKey()
	rig.Must(q.PostSend(verbs.SendWR{Op: verbs.Bind, Flags: verbs.Unsignaled, Bind: &verbs.Binding{
		Window: window, Key: q.windowKey, MR: mr, Addr: mr.Addr() + regionLen/2, Len: regionLen / 2, Access: verbs.RemoteWrite | verbs.RemoteRead,
	}}))
}
