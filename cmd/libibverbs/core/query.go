package main

// #include "abi.h"
import "C"

import (
	"fmt"
	"math"
	"math/bits"
	"net/netip"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/libibverbs/sysfs"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

const (
	portNumber = 1
	// partID is none that perftest knows, or it would expect that hardware's features.
	partID = 0x7872
	// unlimited is the count of objects that only memory limits.
	unlimited = 1 << 24
	// Programs size their timeouts by this: 4.096 µs times 2 to its power.
	ackDelay = 10

	// The nominal link: one lane of 10 Gbit/s.
	width1X, speed10G                = 1, 4
	physicalDisabled, physicalLinkUp = 3, 5
	portRequiresGRH                  = 1
)

//export coreQueryDevice
func coreQueryDevice(public *C.struct_ibv_context, out *C.struct_ibv_device_attr_ex) C.int {
	const capabilities = C.IBV_DEVICE_AUTO_PATH_MIG | C.IBV_DEVICE_CURR_QP_STATE_MOD | C.IBV_DEVICE_PORT_ACTIVE_EVENT |
		C.IBV_DEVICE_SYS_IMAGE_GUID | C.IBV_DEVICE_RC_RNR_NAK_GEN | C.IBV_DEVICE_SRQ_RESIZE | C.IBV_DEVICE_MEM_WINDOW |
		C.IBV_DEVICE_XRC | C.IBV_DEVICE_MEM_MGT_EXTENSIONS | C.IBV_DEVICE_MEM_WINDOW_TYPE_2B
	id := as[C.struct_device](public.device).guid
	*out = C.struct_ibv_device_attr_ex{
		orig_attr: C.struct_ibv_device_attr{
			node_guid: id, sys_image_guid: id, vendor_id: cm.Vendor, vendor_part_id: partID,
			max_mr_size: math.MaxInt64, page_size_cap: ^C.uint64_t(os.Getpagesize() - 1),
			device_cap_flags: capabilities, atomic_cap: C.IBV_ATOMIC_GLOB,
			max_qp: C.int(verbs.MaxQPs), max_qp_wr: verbs.MaxQueueDepth, max_sge: verbs.MaxBuffers, max_sge_rd: verbs.MaxBuffers,
			max_cq: unlimited, max_cqe: verbs.MaxCQDepth, max_pd: unlimited, max_ah: unlimited,
			max_mr: C.int(verbs.MaxKeys), max_mw: C.int(verbs.MaxKeys),
			max_qp_rd_atom: C.int(verbs.MaxReads), max_qp_init_rd_atom: C.int(verbs.MaxReads),
			max_res_rd_atom: C.int(verbs.MaxReads * verbs.MaxQPs),
			max_mcast_grp:   C.int(verbs.MaxGroups), max_mcast_qp_attach: C.int(verbs.MaxGroupMembers),
			max_total_mcast_qp_attach: C.int(verbs.MaxGroups * verbs.MaxGroupMembers),
			max_srq:                   C.int(verbs.MaxSRQs), max_srq_wr: verbs.MaxQueueDepth, max_srq_sge: verbs.MaxBuffers,
			max_pkeys: C.uint16_t(len(contextOf(public).Port().PKeys)), local_ca_ack_delay: ackDelay, phys_port_cnt: 1,
		},
		device_cap_flags_ex: capabilities, phys_port_cnt_ex: 1,
		completion_timestamp_mask: math.MaxUint64, hca_core_clock: 1e6, // kHz
		packet_pacing_caps: pacingCapabilities, max_dm_size: maxDMSize,
	}
	setText(out.orig_attr.fw_ver[:], sysfs.FirmwareVersion)

	const messages = C.IBV_ODP_SUPPORT_SEND | C.IBV_ODP_SUPPORT_RECV | C.IBV_ODP_SUPPORT_SRQ_RECV
	const reliable = messages | C.IBV_ODP_SUPPORT_WRITE | C.IBV_ODP_SUPPORT_READ | C.IBV_ODP_SUPPORT_ATOMIC
	out.odp_caps.general_caps, out.xrc_odp_caps = C.IBV_ODP_SUPPORT|C.IBV_ODP_SUPPORT_IMPLICIT, reliable
	paging := &out.odp_caps.per_transport_caps
	paging.rc_odp_caps, paging.uc_odp_caps, paging.ud_odp_caps = reliable, messages|C.IBV_ODP_SUPPORT_WRITE, messages
	if iwarp {
		narrowDevice(out)
	}
	return 0
}

func (c *context) port(number C.uint32_t) (verbs.Port, error) {
	if number != portNumber {
		return verbs.Port{}, invalid(fmt.Sprintf("there is no port %d, only port 1", number))
	}
	port := c.Port()
	port.Addresses = gids(&port)
	return port, nil
}

func mtuCode(mtu verbs.MTU) uint32 { return uint32(max(bits.Len(uint(mtu))-8, 0)) }

func mtuOf(code uint32) verbs.MTU {
	if code < C.IBV_MTU_256 || code > C.IBV_MTU_4096 {
		return 0
	}
	return 128 << code
}

//export coreQueryPort
func coreQueryPort(public *C.struct_ibv_context, number C.uint32_t, out *C.struct_ibv_port_attr) C.int {
	port, err := contextOf(public).port(number)
	if err != nil {
		return code(err)
	}
	*out = C.struct_ibv_port_attr{
		state: C.IBV_PORT_DOWN, phys_state: physicalDisabled, max_mtu: C.IBV_MTU_4096, active_mtu: mtuCode(port.MTU),
		gid_tbl_len: C.int(len(port.Addresses)), pkey_tbl_len: C.uint16_t(len(port.PKeys)),
		port_cap_flags: sysfs.PortCapabilities,
		max_msg_sz:     verbs.MaxMessage, max_vl_num: 1, active_width: width1X, active_speed: speed10G,
		link_layer: C.IBV_LINK_LAYER_ETHERNET, flags: portRequiresGRH,
	}
	if iwarp {
		out.port_cap_flags, out.flags = sysfs.IWARPPortCapabilities, 0
	}
	if port.Up {
		out.state, out.phys_state = C.IBV_PORT_ACTIVE, physicalLinkUp
	}
	return 0
}

func gidOf(addr netip.Addr) C.union_ibv_gid { return addr.As16() }
func addrOf(gid C.union_ibv_gid) netip.Addr { return netip.AddrFrom16(gid).Unmap() }

func gidEntry(port *verbs.Port, index int) C.struct_ibv_gid_entry {
	return C.struct_ibv_gid_entry{
		gid: gidOf(port.Addresses[index]), gid_index: C.uint32_t(index), port_num: portNumber,
		gid_type: gidType(), ndev_ifindex: C.uint32_t(port.Index),
	}
}

// coreQueryGID gives ENODATA for an empty entry.
//
//export coreQueryGID
func coreQueryGID(public *C.struct_ibv_context, number, index C.uint32_t, out *C.struct_ibv_gid_entry) C.int {
	port, err := contextOf(public).port(number)
	switch {
	case err != nil:
		return code(err)
	case int(index) >= len(port.Addresses):
		return code(invalid(fmt.Sprintf("the GID table has %d entries", len(port.Addresses))))
	case !port.Addresses[index].IsValid():
		return C.ENODATA
	}
	*out = gidEntry(&port, int(index))
	return 0
}

//export coreQueryGIDTable
func coreQueryGIDTable(public *C.struct_ibv_context, out *C.struct_ibv_gid_entry, room C.size_t, count *C.size_t) C.int {
	port, _ := contextOf(public).port(portNumber) // it exists
	var entries []C.struct_ibv_gid_entry
	for i, addr := range port.Addresses {
		if addr.IsValid() {
			entries = append(entries, gidEntry(&port, i))
		}
	}
	if room == 0 || C.size_t(len(entries)) > room {
		return code(invalid(fmt.Sprintf("there are %d GIDs, and room for %d", len(entries), room)))
	}
	*count = C.size_t(copy(unsafe.Slice(out, len(entries)), entries))
	return 0
}

//export coreQueryPKey
func coreQueryPKey(public *C.struct_ibv_context, number C.uint32_t, index C.int, out *C.__be16) C.int {
	port, err := contextOf(public).port(number)
	if err != nil {
		return code(err)
	}
	if index < 0 || int(index) >= len(port.PKeys) {
		return code(invalid(fmt.Sprintf("the P_Key table has %d entries", len(port.PKeys))))
	}
	*out = C.__be16(swap16(uint16(port.PKeys[index])))
	return 0
}

//export coreFindPKey
func coreFindPKey(public *C.struct_ibv_context, number C.uint32_t, pkey C.__be16, index *C.int) C.int {
	port, err := contextOf(public).port(number)
	if *index = C.int(slices.Index(port.PKeys, verbs.PKey(swap16(uint16(pkey))))); err == nil && *index < 0 {
		err = unix.ENOENT
	}
	return code(err)
}
