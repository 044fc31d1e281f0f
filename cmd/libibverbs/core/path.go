package main

// #include "abi.h"
import "C"

import (
	"fmt"
	"net/netip"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
)

var errNoGID = invalid("RoCE needs a GID for the peer; give the program a GID index, as in -g 0 or -x 0")

// pathOf translates an address vector.
func (c *context) pathOf(attr *C.struct_ibv_ah_attr) (verbs.Path, error) {
	if iwarp {
		warnUnlessVerbose(errNoPaths)
		return verbs.Path{}, errNoPaths
	}
	if attr.is_global == 0 {
		warnUnlessVerbose(errNoGID)
		return verbs.Path{}, errNoGID
	}
	route, table := &attr.grh, c.Port().Addresses
	if int(route.sgid_index) >= len(table) || !table[route.sgid_index].IsValid() {
		return verbs.Path{}, invalid(fmt.Sprintf("GID %d is empty; `xroce status` lists the GIDs", route.sgid_index))
	}
	// UCX leaves the flow label's unused bits set, and devices ignore them.
	return verbs.Path{
		Local: table[route.sgid_index], Peer: addrOf(route.dgid), FlowLabel: uint32(route.flow_label & C.IB_GRH_FLOWLABEL_MASK),
		TrafficClass: uint8(route.traffic_class), HopLimit: uint8(route.hop_limit), ServiceLevel: uint8(attr.sl),
	}, nil
}

// vectorOf undoes pathOf. A path with no local address gets the first of its family.
func vectorOf(port *verbs.Port, path verbs.Path) C.struct_ibv_ah_attr {
	if iwarp || !path.Peer.IsValid() {
		return C.struct_ibv_ah_attr{}
	}
	index := slices.IndexFunc(port.Addresses, func(addr netip.Addr) bool {
		return addr == path.Local || !path.Local.IsValid() && addr.BitLen() == path.Peer.BitLen()
	})
	return C.struct_ibv_ah_attr{
		is_global: 1, port_num: portNumber, sl: C.uint8_t(path.ServiceLevel),
		grh: C.struct_ibv_global_route{
			dgid: gidOf(path.Peer), sgid_index: C.uint8_t(index), flow_label: C.uint32_t(path.FlowLabel),
			hop_limit: C.uint8_t(path.HopLimit), traffic_class: C.uint8_t(path.TrafficClass),
		},
	}
}

//export coreCreateAH
func coreCreateAH(pd *C.struct_ibv_pd, attr *C.struct_ibv_ah_attr, out **C.struct_ibv_ah) C.int {
	c := contextOf(pd.context)
	if _, err := c.port(C.uint32_t(attr.port_num)); err != nil {
		return code(err)
	}
	path, err := c.pathOf(attr)
	if err != nil {
		return code(err)
	}
	ah, err := behind[verbs.PD](pd).NewAH(path)
	if err == nil {
		*out = expose[C.struct_ibv_ah](pd.context, ah)
		(*out).context, (*out).pd, (*out).handle = pd.context, pd, numberOf(*out)
		dependOn(*out, pd)
	}
	return codeOr(err, unix.EHOSTUNREACH)
}

//export coreDestroyAH
func coreDestroyAH(ah *C.struct_ibv_ah) C.int { return destroyed(ah, behind[verbs.AH](ah).Close()) }

//export coreReplyVector
func coreReplyVector(public *C.struct_ibv_context, number C.uint32_t, wc *C.struct_ibv_wc, grh *C.struct_ibv_grh, out *C.struct_ibv_ah_attr) C.int {
	port, err := contextOf(public).port(number)
	if err != nil {
		return code(err)
	}
	if wc.wc_flags&C.IBV_WC_GRH == 0 || grh == nil {
		return code(invalid("the completion is not that of a UD message"))
	}
	path, err := verbs.ReplyPath(unsafe.Slice(as[byte](grh), verbs.GRHLen))
	*out = vectorOf(&port, path)
	return code(err)
}

//export coreAttachGroup
func coreAttachGroup(qp *C.struct_ibv_qp, group *C.union_ibv_gid) C.int {
	return creationCode(behind[queuePair](qp).Join(addrOf(*group)))
}

//export coreDetachGroup
func coreDetachGroup(qp *C.struct_ibv_qp, group *C.union_ibv_gid) C.int {
	return code(behind[queuePair](qp).Leave(addrOf(*group)))
}
