package main

// #include "abi.h"
import "C"

import "github.com/xroce/xroce/verbs"

//export coreAllocPD
func coreAllocPD(context *C.struct_ibv_context, out **C.struct_ibv_pd) C.int {
	pd, err := contextOf(context).NewPD()
	if err == nil {
		*out = exposePD(context, pd)
	}
	return code(err)
}

func exposePD(context *C.struct_ibv_context, pd *verbs.PD) *C.struct_ibv_pd {
	public := expose[C.struct_ibv_pd](context, pd)
	public.context, public.handle = context, numberOf(public)
	return public
}

// coreAllocParentDomain never calls the program's allocators: the queues are the core's own.
//
//export coreAllocParentDomain
func coreAllocParentDomain(context *C.struct_ibv_context, attr *C.struct_ibv_parent_domain_init_attr, out **C.struct_ibv_pd) C.int {
	const known = C.IBV_PARENT_DOMAIN_INIT_ATTR_ALLOCATORS | C.IBV_PARENT_DOMAIN_INIT_ATTR_PD_CONTEXT
	switch {
	case attr.comp_mask&^known != 0:
		return code(unsupported("this attribute of a parent domain"))
	case attr.pd == nil || attr.pd.context != context:
		return code(invalid("a parent domain needs a PD of its context"))
	}
	*out = exposePD(context, behind[verbs.PD](attr.pd))
	dependOn(*out, attr.pd)
	dependOn(*out, attr.td)
	return 0
}

//export coreDeallocPD
func coreDeallocPD(pd *C.struct_ibv_pd) C.int {
	err := inUse(pd, "objects")
	if err == nil && !isDependent(pd) { // a parent domain is only another name for its PD
		err = behind[verbs.PD](pd).Close()
	}
	return destroyed(pd, err)
}

// threadDomain is an ibv_td: a promise that lets a provider skip locks. The core keeps its own.
type threadDomain struct{ _ byte }

//export coreAllocTD
func coreAllocTD(context *C.struct_ibv_context, out **C.struct_ibv_td) C.int {
	*out = expose[C.struct_ibv_td](context, new(threadDomain))
	(*out).context = context
	return 0
}

//export coreDeallocTD
func coreDeallocTD(td *C.struct_ibv_td) C.int { return destroyed(td, inUse(td, "parent domains")) }
