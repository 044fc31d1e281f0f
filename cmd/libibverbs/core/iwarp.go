package main

// #include "abi.h"
import "C"

import (
	"net/netip"
	"os"

	"github.com/xroce/xroce/cmd/libibverbs/sysfs"
	provider "github.com/xroce/xroce/internal/iwarp"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// iwarp says that every device of the process is iWARP's.
var iwarp = sysfs.IWARP()

var errNoPaths = invalid("iWARP has no address vectors: a QP is RC, and the program must connect it through the CM, as perftest does with -R")

func openHost() (*cm.Host, error) {
	if iwarp {
		return cm.OpenIWARP(cm.IWARPOptions{NoCRC: os.Getenv(sysfs.IWARPVariable) == sysfs.WithoutCRC})
	}
	return cm.Open()
}

//export coreSettleConnections
func coreSettleConnections() C.int {
	provider.Settle()
	return 0
}

// narrowDevice takes out what iWARP lacks. It comes after the rest of the attributes.
func narrowDevice(out *C.struct_ibv_device_attr_ex) {
	const lacked = C.IBV_DEVICE_AUTO_PATH_MIG | C.IBV_DEVICE_RC_RNR_NAK_GEN | C.IBV_DEVICE_XRC
	a, paging := &out.orig_attr, &out.odp_caps.per_transport_caps
	a.device_cap_flags &^= lacked
	out.device_cap_flags_ex &^= lacked
	a.max_ah, a.max_mcast_grp, a.max_mcast_qp_attach, a.max_total_mcast_qp_attach = 0, 0, 0, 0
	paging.uc_odp_caps, paging.ud_odp_caps, out.xrc_odp_caps = 0, 0, 0
	out.packet_pacing_caps.supported_qpts = 1 << C.IBV_QPT_RC
}

// gids returns a port's GID table. Programs read its length once, so RoCE's has room
// for addresses to come.
func gids(port *verbs.Port) []netip.Addr {
	if iwarp {
		return []netip.Addr{sysfs.IWARPGID(port.MAC)}
	}
	table := make([]netip.Addr, sysfs.GIDs)
	copy(table, port.Addresses)
	return table
}

func gidType() C.uint32_t {
	if iwarp {
		return C.IBV_GID_TYPE_IB
	}
	return C.IBV_GID_TYPE_ROCE_V2
}
