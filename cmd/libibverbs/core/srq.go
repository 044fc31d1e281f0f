package main

// #include "abi.h"
import "C"

import (
	"unsafe"

	"github.com/xroce/xroce/verbs"
)

//export coreCreateSRQ
func coreCreateSRQ(context *C.struct_ibv_context, attr *C.struct_ibv_srq_init_attr_ex, out **C.struct_ibv_srq) C.int {
	const xrcFields = C.IBV_SRQ_INIT_ATTR_XRCD | C.IBV_SRQ_INIT_ATTR_CQ
	config := verbs.SRQConfig{Depth: max(int(attr.attr.max_wr), 1), MaxBuffers: max(int(attr.attr.max_sge), 1)}
	switch {
	case attr.comp_mask&C.IBV_SRQ_INIT_ATTR_PD == 0 || attr.pd == nil:
		return code(invalid("an SRQ needs a PD"))
	case attr.comp_mask&C.IBV_SRQ_INIT_ATTR_TYPE == 0 || attr.srq_type == C.IBV_SRQT_BASIC:
	case attr.srq_type != C.IBV_SRQT_XRC:
		return code(unsupported("tag matching"))
	case attr.comp_mask&xrcFields != xrcFields || attr.xrcd == nil:
		return code(invalid("an XRC SRQ needs a domain and a CQ"))
	default:
		config.Domain, config.CQ = behind[xrcDomain](attr.xrcd).XRCDomain, behind[verbs.CQ](attr.cq)
	}
	srq, err := behind[verbs.PD](attr.pd).NewSRQ(config)
	if err != nil {
		return queueCode(err, config.Depth, config.MaxBuffers, 0)
	}
	attr.attr.max_wr, attr.attr.max_sge = C.uint32_t(config.Depth), C.uint32_t(config.MaxBuffers)
	public := expose[C.struct_ibv_srq](context, srq)
	public.context, public.pd, public.handle = context, attr.pd, C.uint32_t(srq.Number())
	dependOn(public, attr.pd)
	handleOf(public).number = public.handle
	contextOf(context).sources.add(verbs.Event{SRQ: srq}, unsafe.Pointer(public))
	*out = public
	return 0
}

//export coreModifySRQ
func coreModifySRQ(public *C.struct_ibv_srq, attr *C.struct_ibv_srq_attr, mask C.int) C.int {
	srq := behind[verbs.SRQ](public)
	resizes, limits := mask&C.IBV_SRQ_MAX_WR != 0, mask&C.IBV_SRQ_LIMIT != 0
	var err error
	switch {
	case mask&^(C.IBV_SRQ_MAX_WR|C.IBV_SRQ_LIMIT) != 0:
		err = invalid("the mask has unknown attributes")
	case resizes && limits && attr.srq_limit > attr.max_wr:
		err = invalid("the limit is past the new depth")
	case resizes:
		err = srq.Resize(int(attr.max_wr))
	}
	if err == nil && limits {
		err = srq.SetLimit(int(attr.srq_limit))
	}
	return code(err)
}

//export coreQuerySRQ
func coreQuerySRQ(public *C.struct_ibv_srq, out *C.struct_ibv_srq_attr) C.int {
	info, err := behind[verbs.SRQ](public).Query()
	*out = C.struct_ibv_srq_attr{max_wr: C.uint32_t(info.Depth), max_sge: C.uint32_t(info.MaxBuffers), srq_limit: C.uint32_t(info.Limit)}
	return code(err)
}

//export coreDestroySRQ
func coreDestroySRQ(public *C.struct_ibv_srq) C.int {
	srq := behind[verbs.SRQ](public)
	err := srq.Close()
	if err == nil {
		contextOf(public.context).sources.remove(verbs.Event{SRQ: srq})
	}
	return destroyed(public, err)
}
