package main

// #include "abi.h"
import "C"

import (
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// An offer is the options of an ibv_ece: a QP's extensions in the low byte, under
// a signature made of its number. It counts only for a connection to that QP, so
// neither stray bits, such as UCX_RC_ECE sets, nor a QP's own offer can put an
// extension on the wire to a peer that has none.
//
// Its vendor is 0. NCCL hands it to the peer's ibv_set_ece, and forgives only
// EOPNOTSUPP. libibverbs gives that for vendor 0, and mlx5 EINVAL for any other's.
type offer uint32

const (
	extensionBits = 8
	extensionMask = 1<<extensionBits - 1

	_ = uint8(verbs.AllExtensions) // they must fit
)

func offerOf(from verbs.QPN, extensions verbs.Extensions) offer {
	if extensions == 0 {
		return 0
	}
	return offer(from^cm.Vendor)<<extensionBits | offer(extensions&extensionMask)
}

// offerIn gives no offer, and false, for another vendor's options.
func offerIn(ece *C.struct_ibv_ece) (offer, bool) {
	if ece.vendor_id != 0 && ece.vendor_id != cm.Vendor {
		return 0, false
	}
	return offer(ece.options), true
}

func (o offer) ece() C.struct_ibv_ece { return C.struct_ibv_ece{options: C.uint32_t(o)} }

func (o offer) sender() verbs.QPN { return verbs.QPN(o>>extensionBits) ^ cm.Vendor }

// from returns the extensions, if the offer is that QP's.
func (o offer) from(qp verbs.QPN) verbs.Extensions {
	if o.sender() != qp {
		return 0
	}
	return verbs.Extensions(o & extensionMask)
}

// agreeWith returns the extensions for a connection to peer.
func (qp *queuePair) agreeWith(peer verbs.QPN) verbs.Extensions {
	theirs := qp.peerOffer.Load()
	if theirs == nil {
		return 0
	}
	return theirs.from(peer) & qp.Endpoint().Extensions
}

// coreQueryECE gives the extensions that a QP offers or, once they are settled, uses.
//
//export coreQueryECE
func coreQueryECE(public *C.struct_ibv_qp, out *C.struct_ibv_ece) C.int {
	qp := behind[queuePair](public)
	info, err := qp.Query()
	switch theirs := qp.peerOffer.Load(); {
	case info.State >= verbs.ReadyToReceive:
	case theirs != nil:
		info.Extensions = qp.agreeWith(theirs.sender())
	default:
		info.Extensions = qp.Endpoint().Extensions
	}
	*out = offerOf(qp.Number(), info.Extensions).ece()
	return code(err)
}

// coreSetECE takes the peer's offer, and leaves the answer in its place.
//
//export coreSetECE
func coreSetECE(public *C.struct_ibv_qp, ece *C.struct_ibv_ece) C.int {
	qp := behind[queuePair](public)
	info, err := qp.Query()
	if err != nil {
		return code(err)
	}
	if ece.comp_mask != 0 || info.State >= verbs.ReadyToReceive {
		return code(invalid("ECE has no optional fields, and is set before RTR"))
	}
	theirs, _ := offerIn(ece) // another vendor's agrees on nothing
	qp.peerOffer.Store(&theirs)
	ece.options = C.uint32_t(offerOf(qp.Number(), qp.agreeWith(theirs.sender())))
	return 0
}

//export coreSetLocalECE
func coreSetLocalECE(public *C.struct_rdma_cm_id, ece *C.struct_ibv_ece) C.int {
	id := behind[cmID](public)
	id.mu.Lock()
	defer id.mu.Unlock()
	if ours, ok := offerIn(ece); ok {
		id.offer = &ours
		return code(id.SetECE(cm.ECE{}))
	}
	id.offer = nil
	return code(id.SetECE(cm.ECE{Vendor: uint32(ece.vendor_id), Options: uint32(ece.options)}))
}

// settleOffer passes the program's offer on, now that the QP to connect is known.
func (id *cmID) settleOffer(params *C.struct_rdma_conn_param) error {
	id.mu.Lock()
	defer id.mu.Unlock()
	var extensions verbs.Extensions
	switch {
	case id.offer == nil:
		return nil
	case id.qp != nil:
		extensions = id.offer.from(id.qp.Number())
	case params != nil:
		extensions = id.offer.from(verbs.QPN(params.qp_num))
	}
	return id.SetECE(cm.ECE{Vendor: cm.Vendor, Options: uint32(extensions)})
}

//export coreGetRemoteECE
func coreGetRemoteECE(public *C.struct_rdma_cm_id, out *C.struct_ibv_ece) C.int {
	id := behind[cmID](public)
	ece := id.RemoteECE()
	if ece.Vendor != cm.Vendor {
		*out = C.struct_ibv_ece{vendor_id: C.uint32_t(ece.Vendor), options: C.uint32_t(ece.Options)}
		return 0
	}
	attr, _, err := id.QPAttr(verbs.ReadyToReceive)
	*out = offerOf(attr.PeerQPN, verbs.Extensions(ece.Options)).ece()
	return code(err)
}
