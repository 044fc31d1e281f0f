package main

// #include "abi.h"
import "C"

import (
	"errors"
	"fmt"
	"unsafe"

	"github.com/xroce/xroce/internal/rdma/memory"
	"github.com/xroce/xroce/verbs"
)

// maxDMSize is the largest ibv_dm. Programs expect little and take all that is
// reported, and this is the kernel's memory.
const maxDMSize = 64 << 20

// deviceMemory is an ibv_dm. It has no PD, so an MR in a private one holds its bytes.
type deviceMemory struct {
	pd     *verbs.PD
	holder *verbs.MR
	bytes  []byte
}

func newDeviceMemory(device *verbs.Device, size, align int) (dm *deviceMemory, err error) {
	dm = new(deviceMemory)
	if dm.pd, err = device.NewPD(); err != nil {
		return nil, err
	}
	if dm.holder, err = dm.pd.Alloc(size+align-1, 0); err != nil {
		return nil, errors.Join(err, dm.pd.Close())
	}
	padding := -memory.Address(dm.holder.Bytes()) % uintptr(align)
	dm.bytes = dm.holder.Bytes()[padding:][:size]
	return dm, nil
}

//export coreAllocDM
func coreAllocDM(context *C.struct_ibv_context, attr *C.struct_ibv_alloc_dm_attr, out **C.struct_dm) C.int {
	if attr.comp_mask != 0 || attr.length == 0 || attr.length > maxDMSize || maxDMSize>>attr.log_align_req == 0 {
		return code(invalid(fmt.Sprintf("device memory has a length and an alignment from 1 to %d bytes, and no other attribute", maxDMSize)))
	}
	dm, err := newDeviceMemory(contextOf(context).Device, int(attr.length), 1<<attr.log_align_req)
	if err == nil {
		*out = expose[C.struct_dm](context, dm)
		**out = C.struct_dm{
			public: C.struct_ibv_dm{context: context, comp_mask: C.IBV_DM_MASK_HANDLE, handle: numberOf(*out)},
			bytes:  as[C.char](unsafe.SliceData(dm.bytes)), length: attr.length,
		}
	}
	return creationCode(err)
}

//export coreFreeDM
func coreFreeDM(public *C.struct_ibv_dm) C.int {
	err := inUse(public, "MRs")
	if dm := behind[deviceMemory](public); err == nil {
		err = errors.Join(dm.holder.Close(), dm.pd.Close())
	}
	return destroyed(public, err)
}

//export coreRegisterDM
func coreRegisterDM(pd *C.struct_ibv_pd, dm *C.struct_ibv_dm, offset C.uint64_t, length C.size_t, flags C.uint, out **C.struct_ibv_mr) C.int {
	bytes, access := behind[deviceMemory](dm).bytes, accessOf(flags)
	switch size := C.size_t(len(bytes)); {
	case dm.context != pd.context:
		return code(invalid("the device memory is another context's"))
	case access&(verbs.ZeroBased|verbs.OnDemand) != verbs.ZeroBased:
		return code(invalid("an MR of device memory must be zero-based, and not paged on demand"))
	case offset > size || length > size-offset:
		return code(invalid(fmt.Sprintf("the device memory has only %d bytes", size)))
	}
	mr, err := behind[verbs.PD](pd).Register(bytes[offset:][:length], access)
	if err == nil {
		*out = exposeMR(pd, &region{MR: mr, onDM: true})
		(*out).addr = nil
		dependOn(*out, dm)
	}
	return creationCode(err)
}
