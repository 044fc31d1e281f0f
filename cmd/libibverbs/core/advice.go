package main

// #include "abi.h"
import "C"

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/rdma/memory"
	"github.com/xroce/xroce/verbs"
)

// coreAdviseMR faults in pages of on-demand MRs, at once, whether or not it is asked to flush.
//
//export coreAdviseMR
func coreAdviseMR(pd *C.struct_ibv_pd, advice, flags C.uint32_t, list *C.struct_ibv_sge, count C.uint32_t) C.int {
	switch {
	case advice > C.IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT:
		return code(unsupported(fmt.Sprintf("advice %d", advice)))
	case flags&^C.IBV_ADVISE_MR_FLAG_FLUSH != 0 || list == nil:
		return code(invalid("advice needs a list, and its only flag is FLUSH"))
	}
	var need verbs.Access
	if advice == C.IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE {
		need = verbs.LocalWrite
	}
	for _, sge := range unsafe.Slice(list, count) {
		addr, err := locateOnDemand(pd, sge, need)
		if err == nil && advice != C.IBV_ADVISE_MR_ADVICE_PREFETCH_NO_FAULT {
			_, err = memoryAt(addr, C.size_t(sge.length), need)
		}
		if err != nil {
			return code(err)
		}
	}
	return 0
}

func locateOnDemand(pd *C.struct_ibv_pd, sge C.struct_ibv_sge, need verbs.Access) (addr C.uintptr_t, err error) {
	err = fmt.Errorf("no MR has the key %#x: %w", sge.lkey, unix.ENOENT)
	contextOf(pd.context).regions.visit(verbs.Key(sge.lkey), func(found unsafe.Pointer) {
		public := (*C.struct_ibv_mr)(found)
		mr := behind[region](public)
		switch offset, size := uint64(sge.addr)-mr.Addr(), uint64(len(mr.Bytes())); {
		case mr.access&verbs.OnDemand == 0:
			err = invalid("advice is for on-demand MRs")
		case behind[verbs.PD](public.pd) != behind[verbs.PD](pd) || mr.access&need != need:
			err = fmt.Errorf("the MR is another PD's, or not writable: %w", unix.EPERM)
		case offset > size || uint64(sge.length) > size-offset:
			err = fmt.Errorf("the range is not within the MR: %w", unix.EFAULT)
		default:
			addr, err = C.uintptr_t(memory.Address(mr.Bytes()))+C.uintptr_t(offset), nil
		}
	})
	return addr, err
}
