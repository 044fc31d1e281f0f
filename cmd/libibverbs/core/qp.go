package main

// #include "abi.h"
import "C"

import (
	"math"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/libibverbs/sysfs"
	"github.com/xroce/xroce/verbs"
)

// queuePair is an ibv_qp.
type queuePair struct {
	*verbs.QP
	context   *context
	datagram  bool
	signalAll bool
	// rateLimit is in kbit/s.
	rateLimit atomic.Uint32
	// peerOffer is what ibv_set_ece was given, for the move to RTR.
	peerOffer atomic.Pointer[offer]
}

const (
	sendOperations      = C.IBV_QP_EX_WITH_SEND | C.IBV_QP_EX_WITH_SEND_WITH_IMM
	connectedOperations = sendOperations | C.IBV_QP_EX_WITH_RDMA_WRITE | C.IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
		C.IBV_QP_EX_WITH_LOCAL_INV | C.IBV_QP_EX_WITH_BIND_MW
	reliableOperations = connectedOperations | C.IBV_QP_EX_WITH_RDMA_READ | C.IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
		C.IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | C.IBV_QP_EX_WITH_SEND_WITH_INV | C.IBV_QP_EX_WITH_ATOMIC_WRITE | C.QP_EX_WITH_FLUSH

	// Devices round the inline size up, and some programs count on it.
	minInline = 64
)

var qpTypes = map[uint32]struct {
	kind       verbs.QPType
	operations C.uint64_t
	// ignored are attributes that Linux lets a program give, though the type has none.
	ignored verbs.AttrMask
}{
	C.IBV_QPT_RC:       {verbs.RC, reliableOperations, 0},
	C.IBV_QPT_UC:       {verbs.UC, connectedOperations, 0},
	C.IBV_QPT_UD:       {verbs.UD, sendOperations, 0},
	C.IBV_QPT_XRC_SEND: {verbs.XRCInitiator, reliableOperations, verbs.AttrMaxPeerReads | verbs.AttrMinRNRTimer},
	C.IBV_QPT_XRC_RECV: {verbs.XRCTarget, 0, verbs.AttrMaxReads | verbs.AttrRetries | verbs.AttrRNRRetries},
}

// configOf returns the PD in which to make a QP, and what to make.
func configOf(attr *C.struct_ibv_qp_init_attr_ex) (*verbs.PD, verbs.QPConfig, error) {
	const known = C.IBV_QP_INIT_ATTR_PD | C.IBV_QP_INIT_ATTR_XRCD | C.IBV_QP_INIT_ATTR_CREATE_FLAGS | C.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS
	has := func(field C.uint32_t) bool { return attr.comp_mask&field != 0 }
	service, ok := qpTypes[attr.qp_type]
	defaults := sysfs.InheritedQPDefaults()
	config := verbs.QPConfig{Type: service.kind, Standard: defaults.Standard, Paths: defaults.Paths}
	switch {
	case !ok:
		return nil, config, unsupported("QPs other than RC, UC, UD and XRC")
	case has(^C.uint32_t(known)), has(C.IBV_QP_INIT_ATTR_CREATE_FLAGS) && attr.create_flags != 0:
		return nil, config, unsupported("QP creation flags, segmentation offload and receive hashing")
	case has(C.IBV_QP_INIT_ATTR_SEND_OPS_FLAGS) && attr.send_ops_flags&^service.operations != 0:
		return nil, config, unsupported("an operation that this type of QP does not have")
	case service.kind == verbs.XRCTarget && has(C.IBV_QP_INIT_ATTR_XRCD) && attr.xrcd != nil:
		domain := behind[xrcDomain](attr.xrcd)
		config.Domain = domain.XRCDomain
		return domain.pd, config, nil
	case !has(C.IBV_QP_INIT_ATTR_PD) || attr.pd == nil:
		return nil, config, invalid("a QP needs a PD, or if it is an XRC target a domain")
	}
	want := &attr.cap
	config.SendCQ, config.SendDepth = behind[verbs.CQ](attr.send_cq), max(int(want.max_send_wr), 1)
	config.MaxBuffers, config.MaxInline = max(int(want.max_send_sge), 1), max(int(want.max_inline_data), minInline)
	if service.kind != verbs.XRCInitiator {
		config.RecvCQ, config.SRQ = behind[verbs.CQ](attr.recv_cq), behind[verbs.SRQ](attr.srq)
	}
	if config.RecvCQ != nil && config.SRQ == nil {
		config.RecvDepth, config.MaxBuffers = max(int(want.max_recv_wr), 1), max(config.MaxBuffers, int(want.max_recv_sge))
	}
	return behind[verbs.PD](attr.pd), config, nil
}

func (qp *queuePair) capabilities() C.struct_ibv_qp_cap {
	config := qp.Config()
	return C.struct_ibv_qp_cap{
		max_send_wr: C.uint32_t(config.SendDepth), max_send_sge: C.uint32_t(min(config.SendDepth, 1) * config.MaxBuffers),
		max_recv_wr: C.uint32_t(config.RecvDepth), max_recv_sge: C.uint32_t(min(config.RecvDepth, 1) * config.MaxBuffers),
		max_inline_data: C.uint32_t(config.MaxInline),
	}
}

//export coreCreateQP
func coreCreateQP(context *C.struct_ibv_context, attr *C.struct_ibv_qp_init_attr_ex, out **C.struct_ibv_qp) C.int {
	pd, config, err := configOf(attr)
	if err != nil {
		return code(err)
	}
	qp := &queuePair{context: contextOf(context), datagram: config.Type == verbs.UD, signalAll: attr.sq_sig_all != 0}
	if qp.QP, err = pd.NewQP(config); err != nil {
		return queueCode(err, max(config.SendDepth, config.RecvDepth), config.MaxBuffers, config.MaxInline)
	}
	attr.cap = qp.capabilities()
	public := as[C.struct_ibv_qp](expose[C.union_qp_storage](context, qp))
	public.context, public.qp_type, public.qp_num = context, attr.qp_type, C.uint32_t(qp.Number())
	public.handle = numberOf(public)
	if config.Type != verbs.XRCTarget {
		public.pd, public.send_cq, public.recv_cq, public.srq = attr.pd, attr.send_cq, attr.recv_cq, attr.srq
		dependOn(public, attr.pd)
	}
	qp.context.sources.add(verbs.Event{QP: qp.QP}, unsafe.Pointer(public))
	*out = public
	return 0
}

//export coreDestroyQP
func coreDestroyQP(public *C.struct_ibv_qp) C.int {
	qp := behind[queuePair](public)
	err := qp.Close()
	if err == nil {
		qp.context.sources.remove(verbs.Event{QP: qp.QP})
	}
	return destroyed(public, err)
}

// narrow keeps a value that is out of range so, when its type shrinks to a byte.
func narrow(value uint32) uint8 { return uint8(min(value, math.MaxUint8)) }

//export coreModifyQP
func coreModifyQP(public *C.struct_ibv_qp, in *C.struct_ibv_qp_attr, fields C.int) C.int {
	qp := behind[queuePair](public)
	mask := verbs.AttrMask(fields&^C.IBV_QP_RATE_LIMIT) &^ qpTypes[public.qp_type].ignored
	attr := verbs.Attr{
		State: verbs.State(narrow(in.qp_state)), CurrentState: verbs.State(narrow(in.cur_qp_state)),
		NotifyDrained: in.en_sqd_async_notify != 0, Access: accessOf(in.qp_access_flags),
		PKeyIndex: int(in.pkey_index), Port: uint8(in.port_num), QKey: verbs.QKey(in.qkey),
		Migration: verbs.MigrationState(narrow(in.path_mig_state)), MTU: mtuOf(in.path_mtu),
		PeerQPN: verbs.QPN(in.dest_qp_num), RecvPSN: verbs.PSN(in.rq_psn), SendPSN: verbs.PSN(in.sq_psn),
		Timeout: uint8(in.timeout), Retries: uint8(in.retry_cnt), RNRRetries: uint8(in.rnr_retry),
		MinRNRTimer: uint8(in.min_rnr_timer), MaxPeerReads: int(in.max_dest_rd_atomic),
		// perftest gives the peer's limit here. Keeping below it is always allowed.
		MaxReads: min(int(in.max_rd_atomic), verbs.MaxReads),
	}
	var err error
	if mask&verbs.AttrExtensions != 0 {
		err = invalid("the mask has unknown attributes")
	}
	if mask&verbs.AttrState != 0 && attr.State == verbs.ReadyToReceive {
		if attr.Extensions = qp.agreeWith(attr.PeerQPN); attr.Extensions != 0 {
			mask |= verbs.AttrExtensions
		}
	}
	if err == nil && mask&verbs.AttrPath != 0 {
		attr.Path, err = qp.context.pathOf(&in.ah_attr)
	}
	if err == nil && mask&verbs.AttrAltPath != 0 {
		attr.AltPath, err = qp.context.pathOf(&in.alt_ah_attr)
	}
	if err == nil && fields != C.IBV_QP_RATE_LIMIT {
		err = qp.Modify(attr, mask)
	}
	if err != nil {
		if mask&verbs.AttrPath != 0 { // the program is not going to connect
			warnUnlessVerbose(err)
		}
		return codeOr(err, unix.EHOSTUNREACH)
	}
	if mask&verbs.AttrState != 0 {
		public.state = in.qp_state
		if attr.State != verbs.Init {
			qp.peerOffer.Store(nil) // it was for this connection only
		}
	}
	if fields&C.IBV_QP_RATE_LIMIT != 0 {
		return coreLimitRate(public, in.rate_limit)
	}
	return 0
}

//export coreQueryQP
func coreQueryQP(public *C.struct_ibv_qp, out *C.struct_ibv_qp_attr, signalAll *C.int) C.int {
	qp := behind[queuePair](public)
	info, err := qp.Query()
	if err != nil {
		return code(err)
	}
	*out = attributesOf(qp.context, &info.Attr)
	out.cur_qp_state, out.sq_draining = out.qp_state, flag(info.Draining)
	out.cap, out.rate_limit = qp.capabilities(), C.uint32_t(qp.rateLimit.Load())
	public.state, *signalAll = out.qp_state, C.int(flag(qp.signalAll))
	return 0
}

func attributesOf(c *context, a *verbs.Attr) C.struct_ibv_qp_attr {
	port := c.Port()
	out := C.struct_ibv_qp_attr{
		qp_state: uint32(a.State), path_mtu: mtuCode(a.MTU), path_mig_state: uint32(a.Migration),
		qkey: C.uint32_t(a.QKey), rq_psn: C.uint32_t(a.RecvPSN), sq_psn: C.uint32_t(a.SendPSN),
		dest_qp_num: C.uint32_t(a.PeerQPN), qp_access_flags: C.uint(a.Access),
		ah_attr: vectorOf(&port, a.Path), alt_ah_attr: vectorOf(&port, a.AltPath),
		pkey_index: C.uint16_t(a.PKeyIndex), port_num: C.uint8_t(a.Port), en_sqd_async_notify: flag(a.NotifyDrained),
		max_rd_atomic: C.uint8_t(a.MaxReads), max_dest_rd_atomic: C.uint8_t(a.MaxPeerReads),
		min_rnr_timer: C.uint8_t(a.MinRNRTimer), timeout: C.uint8_t(a.Timeout),
		retry_cnt: C.uint8_t(a.Retries), rnr_retry: C.uint8_t(a.RNRRetries),
	}
	if a.AltPath.Peer.IsValid() { // the two paths share these
		out.alt_pkey_index, out.alt_port_num, out.alt_timeout = out.pkey_index, out.port_num, out.timeout
	}
	return out
}
