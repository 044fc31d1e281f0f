package cm

import (
	"math/rand/v2"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

const (
	defaultACKTimeout = 16 // 268 ms
	hopLimit          = 64
	// A peer that retries for ever is asked back soon. One that counts its retries
	// gets the longest wait, as from Linux, so that they last.
	shortRNRTimer = 8 // 160 µs
	longRNRTimer  = 0 // 655 ms
)

var (
	transports = map[verbs.QPType]mad.Transport{
		verbs.RC: mad.RC, verbs.UC: mad.UC, verbs.UD: mad.UD, verbs.XRCInitiator: mad.XRC, verbs.XRCTarget: mad.XRC,
	}
	passiveTypes = map[mad.Transport]verbs.QPType{mad.RC: verbs.RC, mad.UC: verbs.UC, mad.UD: verbs.UD, mad.XRC: verbs.XRCTarget}
)

const (
	portAttrs      = verbs.AttrPKeyIndex | verbs.AttrPort
	peerAttrs      = verbs.AttrPath | verbs.AttrMTU | verbs.AttrPeerQPN | verbs.AttrRecvPSN
	responderAttrs = verbs.AttrMaxPeerReads | verbs.AttrMinRNRTimer
	requesterAttrs = verbs.AttrSendPSN | verbs.AttrTimeout | verbs.AttrRetries | verbs.AttrRNRRetries | verbs.AttrMaxReads
)

// stateAttrs is what a connection sets on the way to Init, ReadyToReceive and ReadyToSend
// (IBA 11.2.5.2).
var stateAttrs = map[verbs.QPType][3]verbs.AttrMask{
	verbs.RC:           {portAttrs | verbs.AttrAccess, peerAttrs | responderAttrs, requesterAttrs},
	verbs.UC:           {portAttrs | verbs.AttrAccess, peerAttrs, verbs.AttrSendPSN},
	verbs.UD:           {portAttrs | verbs.AttrQKey, 0, verbs.AttrSendPSN},
	verbs.XRCInitiator: {portAttrs | verbs.AttrAccess, peerAttrs, requesterAttrs},
	verbs.XRCTarget:    {portAttrs | verbs.AttrAccess, peerAttrs | responderAttrs, verbs.AttrSendPSN | verbs.AttrTimeout},
}

// randomPSN makes it unlikely that a packet of an earlier connection is taken (IBA 12.7.31).
func randomPSN() verbs.PSN { return rand.N[verbs.PSN](wire.MaxPSN + 1) }

// SetQP has the ID drive a QP through its states, as after rdma_create_qp; nil
// undoes that. A QP in Reset goes to Init, and for UD on to ReadyToSend.
func (id *ID) SetQP(qp *verbs.QP) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if qp == nil {
		id.qp = nil
		return nil
	}
	switch name := qp.PD().Device().Name(); {
	case id.device == nil:
		return fail(unix.EINVAL, "the ID has no device yet; resolve an address, or bind to one, before giving it a QP")
	case qp.PD().Device().Port().IWARP != (id.host.iwarp != nil):
		return fail(unix.EINVAL, "one of the QP and the connection is iWARP, and the other RoCE; use verbs.Options.IWARP and OpenIWARP together")
	case name != id.device.name && id.host.iwarp == nil: // the kernel routes TCP
		return fail(unix.EINVAL, "the QP is on %s and the connection on %s; make the QP there", name, id.device.name)
	case qp.Config().Type != id.qpType:
		return fail(unix.EINVAL, "the connection needs a QP of type %s, not %s", id.qpType, qp.Config().Type)
	}
	info, err := qp.Query()
	switch {
	case err != nil:
	case info.State == verbs.Reset && id.datagram():
		err = id.modify(qp, verbs.Init, verbs.ReadyToReceive, verbs.ReadyToSend)
	case info.State == verbs.Reset:
		err = id.modify(qp, verbs.Init)
	case info.State != verbs.Init && !id.datagram():
		err = fail(unix.EINVAL, "the QP is in %s; use a new one, or reset it", info.State)
	}
	if err == nil {
		id.qp = qp
	}
	return err
}

func (id *ID) modify(qp *verbs.QP, states ...verbs.State) error {
	for _, state := range states {
		attr, mask := id.attributes(state)
		if state == verbs.Init {
			attr.PKeyIndex = pkeyIndex(qp.PD().Device().Port().PKeys, id.ours.PKey)
		}
		if err := qp.Modify(attr, mask); err != nil {
			return err
		}
	}
	return nil
}

// pkeyIndex finds a partition whatever the membership, or else gives the first.
func pkeyIndex(table []verbs.PKey, pkey verbs.PKey) int {
	const fullMember = 0x8000
	return max(0, slices.IndexFunc(table, func(k verbs.PKey) bool { return k|fullMember == pkey|fullMember }))
}

// startQP goes through Init again because the access flags are only now known.
func (id *ID) startQP() error {
	return id.modify(id.qp, verbs.Init, verbs.ReadyToReceive, verbs.ReadyToSend)
}

// stopQP leaves an iWARP QP to its connection, which knows if it has been reset since.
func (id *ID) stopQP() {
	if id.qp != nil && !id.datagram() && (id.host.iwarp == nil || id.state == failed) {
		_ = id.qp.Modify(verbs.Attr{State: verbs.Error}, verbs.AttrState) // fails only if it is already closed or reset
	}
}

// QPAttr returns what takes a QP to Init, ReadyToReceive or ReadyToSend for this
// connection: rdma_init_qp_attr. The last two need the peer's request or reply.
func (id *ID) QPAttr(state verbs.State) (verbs.Attr, verbs.AttrMask, error) {
	id.mu.Lock()
	defer id.mu.Unlock()
	switch {
	case state < verbs.Init || state > verbs.ReadyToSend:
		return verbs.Attr{}, 0, fail(unix.EINVAL, "a connection has no attributes for %s", state)
	case id.device == nil:
		return verbs.Attr{}, 0, fail(unix.EINVAL, "the ID has no device yet; resolve an address, or bind to one")
	case id.host.iwarp != nil && (state != verbs.Init || id.state == connected): // connecting moves the QP, so these change nothing
		return verbs.Attr{State: state, Access: verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic}, verbs.AttrAccess, nil
	case state != verbs.Init && !id.heard && !id.datagram():
		return verbs.Attr{}, 0, fail(unix.EINVAL, "the attributes for %s come from the peer; wait for its request or reply", state)
	}
	attr, mask := id.attributes(state)
	return attr, mask, nil
}

// Path returns the way to the peer and its MTU, once the address is resolved.
func (id *ID) Path() (verbs.Path, verbs.MTU) {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.path(), id.ours.MTU
}

func (id *ID) path() verbs.Path {
	return verbs.Path{
		Local: id.local.Addr(), Peer: id.peer.Addr(), FlowLabel: id.ours.FlowLabel, HopLimit: hopLimit,
		TrafficClass: id.options.trafficClass.or(id.ours.TrafficClass), ServiceLevel: id.ours.ServiceLevel,
	}
}

func (id *ID) attributes(state verbs.State) (verbs.Attr, verbs.AttrMask) {
	ours, theirs := &id.ours, &id.theirs
	attr, mask := verbs.Attr{State: state, Port: 1}, verbs.AttrState|stateAttrs[id.qpType][state-verbs.Init]
	switch state {
	case verbs.Init:
		if id.datagram() {
			attr.QKey = QKey
		} else if attr.Access = verbs.RemoteWrite; !id.heard || ours.ResponderResources > 0 {
			attr.Access |= verbs.RemoteRead | verbs.RemoteAtomic | verbs.RemoteFlushGlobal | verbs.RemoteFlushPersistent
		}
	case verbs.ReadyToReceive:
		attr.Path, attr.MTU, attr.PeerQPN, attr.RecvPSN = id.path(), ours.MTU, theirs.QPN, ours.PSN
		attr.MaxPeerReads, attr.MinRNRTimer = int(ours.ResponderResources), longRNRTimer
		if ours.RNRRetries == maxRetries {
			attr.MinRNRTimer = shortRNRTimer
		}
		attr.Extensions = extensionsOf(id.offeredECE()) & extensionsOf(theirs.ECE)
		if !id.datagram() && id.qpType != verbs.UC {
			mask |= verbs.AttrExtensions
		}
	default:
		attr.SendPSN, attr.Timeout = theirs.PSN, id.options.ackTimeout.or(ours.ACKTimeout)
		attr.Retries, attr.RNRRetries, attr.MaxReads = ours.Retries, theirs.RNRRetries, int(ours.InitiatorDepth)
	}
	return attr, mask
}

// offeredECE is what the ID says, or will say, in its request or reply.
func (id *ID) offeredECE() ECE {
	if !slices.Contains(unsettled, id.state) {
		return id.ours.ECE
	}
	var ece ECE
	if id.qp != nil {
		ece = ECE{Vendor: Vendor, Options: uint32(id.qp.Endpoint().Extensions)}
	}
	if ece = id.options.ece.or(ece); ece.Vendor != Vendor {
		return ece
	}
	if id.heard { // a reply names only what both ends have
		ece.Options &= uint32(extensionsOf(id.theirs.ECE))
	}
	if ece.Options == 0 {
		return ECE{}
	}
	return ece
}

func extensionsOf(ece ECE) verbs.Extensions {
	if ece.Vendor != Vendor {
		return 0
	}
	return verbs.Extensions(ece.Options) & verbs.AllExtensions
}
