package main

// #include "abi.h"
import "C"

import (
	"fmt"
	"math"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
)

// region is an ibv_mr.
type region struct {
	*verbs.MR
	// access and iova are as the program gave them.
	access verbs.Access
	iova   uint64
	onDM   bool
}

// accessOf drops the flags that are only hints.
func accessOf(flags C.uint) verbs.Access {
	return verbs.Access(flags &^ (C.IBV_ACCESS_OPTIONAL_RANGE | C.IBV_ACCESS_HUGETLB))
}

// memoryAt returns a program's memory. Unless it is paged on demand, it is faulted
// in as pinning would, so that a bad range fails now and not under a peer's WRITE.
func memoryAt(addr C.uintptr_t, length C.size_t, access verbs.Access) ([]byte, error) {
	onDemand := access&verbs.OnDemand != 0
	switch {
	case length == 0:
		return nil, nil
	case length > math.MaxInt64 || addr+length < addr:
		return nil, invalid("the range runs past the end of the address space")
	}
	page := C.uintptr_t(os.Getpagesize())
	if addr < page {
		return nil, fmt.Errorf("register address %#x: %w", addr, unix.EFAULT)
	}
	if !onDemand {
		advice, use := unix.MADV_POPULATE_READ, "readable"
		if access&(verbs.LocalWrite|verbs.BindWindows) != 0 {
			advice, use = unix.MADV_POPULATE_WRITE, "writable"
		}
		start := addr &^ (page - 1)
		if _, _, errno := unix.Syscall(unix.SYS_MADVISE, uintptr(start), uintptr(addr-start)+uintptr(length), uintptr(advice)); errno != 0 {
			return nil, fmt.Errorf("%d bytes at %#x are not all mapped and %s: %w", length, addr, use, unix.EFAULT)
		}
	}
	return unsafe.Slice(*as[*byte](&addr), length), nil
}

// A registration is an MR's terms, for package verbs.
type registration struct {
	memory []byte
	iova   uint64
	access verbs.Access
}

// registrationOf makes an implicit on-demand MR an explicit one, of every address that
// can be mapped.
func registrationOf(addr C.uintptr_t, length C.size_t, iova uint64, access verbs.Access) (registration, error) {
	if access&verbs.OnDemand != 0 && addr == 0 && length == math.MaxUint64 {
		if iova != 0 {
			return registration{}, invalid("an implicit MR has no IOVA")
		}
		addr = C.uintptr_t(os.Getpagesize())
		length = math.MaxInt64 - addr
		iova = uint64(addr)
		access &^= verbs.ZeroBased
	}
	memory, err := memoryAt(addr, length, access)
	return registration{memory, iova, access}, err
}

func exposeMR(pd *C.struct_ibv_pd, mr *region) *C.struct_ibv_mr {
	public := expose[C.struct_ibv_mr](pd.context, mr)
	public.context, public.pd, public.handle = pd.context, pd, numberOf(public)
	public.addr, public.length = unsafe.Pointer(unsafe.SliceData(mr.Bytes())), C.size_t(len(mr.Bytes()))
	public.lkey, public.rkey = C.uint32_t(mr.Key()), C.uint32_t(mr.Key())
	dependOn(public, pd)
	contextOf(pd.context).regions.add(mr.Key(), unsafe.Pointer(public))
	return public
}

//export coreRegisterMR
func coreRegisterMR(pd *C.struct_ibv_pd, addr C.uintptr_t, length C.size_t, iova C.uint64_t, flags C.uint, out **C.struct_ibv_mr) C.int {
	access := accessOf(flags)
	r, err := registrationOf(addr, length, uint64(iova), access)
	if err != nil {
		return code(err)
	}
	mr, err := behind[verbs.PD](pd).RegisterAt(r.memory, r.iova, r.access)
	if err == nil {
		*out = exposeMR(pd, &region{MR: mr, access: access, iova: uint64(iova)})
		(*out).length = length
		*as[C.uintptr_t](&(*out).addr) = addr
	}
	return creationCode(err)
}

//export coreAllocMR
func coreAllocMR(pd *C.struct_ibv_pd, length C.size_t, flags C.uint, out **C.struct_ibv_mr) C.int {
	mr, err := behind[verbs.PD](pd).Alloc(int(length), accessOf(flags))
	if err == nil {
		*out = exposeMR(pd, &region{MR: mr, access: accessOf(flags), iova: mr.Addr()})
	}
	return creationCode(err)
}

//export coreReregisterMR
func coreReregisterMR(public *C.struct_ibv_mr, changes C.int, pd *C.struct_ibv_pd, addr C.uintptr_t, length C.size_t, flags C.uint) C.int {
	mr := behind[region](public)
	if mr.onDM {
		return code(unsupported("re-registering an MR from ibv_reg_dm_mr"))
	}
	iova, access := uint64(addr), accessOf(flags)
	if changes&C.IBV_REREG_MR_CHANGE_TRANSLATION == 0 {
		addr, length, iova = *as[C.uintptr_t](&public.addr), public.length, mr.iova
	}
	if changes&C.IBV_REREG_MR_CHANGE_ACCESS == 0 {
		access = mr.access
	}
	if changes&C.IBV_REREG_MR_CHANGE_PD == 0 {
		pd = public.pd
	}
	r, err := registrationOf(addr, length, iova, access)
	if err == nil {
		err = mr.Reregister(behind[verbs.PD](pd), r.memory, r.iova, r.access)
	}
	if err == nil {
		redepend(public, public.pd, pd)
		mr.access, mr.iova = access, iova
		public.pd, public.length = pd, length
		*as[C.uintptr_t](&public.addr) = addr
	}
	return code(err)
}

//export coreDeregisterMR
func coreDeregisterMR(public *C.struct_ibv_mr) C.int {
	mr, regions := behind[region](public), &contextOf(public.context).regions
	// Once it is closed, another MR may take its key.
	regions.remove(mr.Key())
	err := mr.Close()
	if err != nil {
		regions.add(mr.Key(), unsafe.Pointer(public))
	}
	return destroyed(public, err)
}

//export coreAllocMW
func coreAllocMW(pd *C.struct_ibv_pd, kind C.enum_ibv_mw_type, out **C.struct_ibv_mw) C.int {
	window, err := behind[verbs.PD](pd).NewWindow(verbs.WindowType(min(kind, math.MaxUint8)))
	if err == nil {
		*out = expose[C.struct_ibv_mw](pd.context, window)
		**out = C.struct_ibv_mw{context: pd.context, pd: pd, handle: numberOf(*out), rkey: C.uint32_t(window.Region().Key), _type: kind}
		dependOn(*out, pd)
	}
	return creationCode(err)
}

//export coreDeallocMW
func coreDeallocMW(mw *C.struct_ibv_mw) C.int { return destroyed(mw, behind[verbs.Window](mw).Close()) }
