package main

// #include "abi.h"
import "C"

import (
	"math"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// pacingCapabilities are in kbit/s.
var pacingCapabilities = C.struct_ibv_packet_pacing_caps{
	qp_rate_limit_min: 1, qp_rate_limit_max: math.MaxUint32,
	supported_qpts: 1<<C.IBV_QPT_RC | 1<<C.IBV_QPT_UC | 1<<C.IBV_QPT_UD | 1<<C.IBV_QPT_XRC_SEND,
}

//export coreLimitRate
func coreLimitRate(public *C.struct_ibv_qp, kilobits C.uint32_t) C.int {
	qp := behind[queuePair](public)
	err := qp.SetRateLimit(verbs.Rate(kilobits) * 1000)
	if err == nil {
		qp.rateLimit.Store(uint32(kilobits))
	}
	return code(err)
}

// coreQueryECE gives the extensions that a QP offers or, once they are settled, uses.
//
//export coreQueryECE
func coreQueryECE(public *C.struct_ibv_qp, out *C.struct_ibv_ece) C.int {
	qp := behind[queuePair](public)
	info, err := qp.Query()
	if agreed := qp.agreed.Load(); info.State < verbs.ReadyToReceive && agreed != nil {
		info.Extensions = *agreed
	} else if info.State < verbs.ReadyToReceive {
		info.Extensions = qp.Endpoint().Extensions
	}
	*out = C.struct_ibv_ece{vendor_id: cm.Vendor, options: C.uint32_t(info.Extensions)}
	return code(err)
}

// coreSetECE takes the peer's offer, and leaves in its place what the QP will use.
// Another vendor's options mean nothing here, so they leave the wire standard.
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
	var agreed verbs.Extensions
	if ece.vendor_id == cm.Vendor {
		agreed = verbs.Extensions(ece.options) & qp.Endpoint().Extensions
	}
	qp.agreed.Store(&agreed)
	ece.options = C.uint32_t(agreed)
	return 0
}
