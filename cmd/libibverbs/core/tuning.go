package main

// #include "abi.h"
import "C"

import (
	"math"

	"github.com/xroce/xroce/verbs"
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
