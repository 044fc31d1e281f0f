package main

// #include "abi.h"
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/libibverbs/sysfs"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// cmID is an rdma_cm_id.
type cmID struct {
	*cm.ID
	// mu guards the rest, and the route in the program's struct.
	mu sync.Mutex
	qp *queuePair
	// offer is what rdma_set_local_ece gave, if that may be one of ours.
	offer *offer
	// groups holds what the program gave with each join, for its event.
	groups map[netip.Addr]C.uintptr_t
}

var ids sources[*cm.ID]

func exposeID(id *cm.ID, channel *C.struct_rdma_event_channel) *C.struct_rdma_cm_id {
	public := &expose[C.struct_cm_id](nil, &cmID{ID: id, groups: map[netip.Addr]C.uintptr_t{}}).public
	public.channel, public.ps = channel, uint32(id.Space())
	for number, service := range qpTypes {
		if service.kind == id.Type() {
			public.qp_type = number
		}
	}
	ids.add(id, unsafe.Pointer(public))
	return public
}

// refresh brings the fields that programs read up to date.
func refresh(public *C.struct_rdma_cm_id) C.int {
	id := behind[cmID](public)
	id.mu.Lock()
	defer id.mu.Unlock()
	var port verbs.Port
	route := &public.route
	if name := id.Interface(); name != "" {
		if errno := takeDevice(public, name); errno != 0 {
			return errno
		}
		port = contextOf(public.verbs).Port()
		path, mtu := id.Path()
		if iwarp {
			path.Local, path.Peer = sysfs.IWARPGID(port.MAC), netip.Addr{} // so there is no path record
		}
		const exactly = 2
		record := C.struct_ibv_sa_path_rec{
			sgid: gidOf(path.Local), dgid: gidOf(path.Peer), pkey: C.__be16(swap16(uint16(port.PKeys[0]))),
			flow_label: C.__be32(swap32(path.FlowLabel)), hop_limit: C.uint8_t(path.HopLimit),
			traffic_class: C.uint8_t(path.TrafficClass), sl: C.uint8_t(path.ServiceLevel), reversible: 1, numb_path: 1,
			mtu_selector: exactly, mtu: C.uint8_t(mtuCode(mtu)), rate_selector: exactly, rate: C.IBV_RATE_10_GBPS,
		}
		*as[C.struct_rdma_ib_addr](&route.addr.addr) = C.struct_rdma_ib_addr{sgid: record.sgid, dgid: record.dgid, pkey: record.pkey}
		if storage := &as[C.struct_cm_id](public).path; path.Peer.IsValid() {
			*storage, route.path_rec, route.num_paths = record, storage, 1
		}
	}
	setAddress(unsafe.Pointer(&route.addr.anon0), id.LocalAddr(), port.Index)
	setAddress(unsafe.Pointer(&route.addr.anon1), id.RemoteAddr(), port.Index)
	return 0
}

// takeDevice gives the program's struct its context, once: a device that returns has another.
func takeDevice(public *C.struct_rdma_cm_id, iface string) C.int {
	if public.verbs != nil {
		return 0
	}
	pd, errno := sharedPD(iface)
	if errno != 0 {
		return errno
	}
	public.verbs, public.port_num = pd.context, portNumber
	if public.pd == nil {
		public.pd = pd
	}
	return 0
}

func refreshUnless(public *C.struct_rdma_cm_id, err error) C.int {
	if err != nil {
		return code(err)
	}
	return refresh(public)
}

//export coreCreateID
func coreCreateID(channel *C.struct_rdma_event_channel, space C.uint16_t, qpType C.uint32_t, out **C.struct_rdma_cm_id) C.int {
	service, ok := qpTypes[uint32(qpType)]
	if !ok {
		return code(invalid(fmt.Sprintf("there is no QP type %d", qpType)))
	}
	host, err := sharedHost()
	if err != nil {
		return loudCode(err)
	}
	id, err := host.NewID(behind[eventChannel](channel).Channel, cm.PortSpace(space), service.kind)
	if err == nil {
		*out = exposeID(id, channel)
	}
	return code(err)
}

//export coreDestroyID
func coreDestroyID(public *C.struct_rdma_cm_id) C.int {
	id := behind[cmID](public)
	ids.remove(id.ID)
	code(id.Close()) // it is gone even if leaving a group failed
	return 0
}

// coreForgetID follows coreDestroyID, once no event that names the ID is in use.
//
//export coreForgetID
func coreForgetID(public *C.struct_rdma_cm_id) C.int { return destroyed(public, nil) }

// coreMigrateID gives the count of the ID's events that were read until then.
//
//export coreMigrateID
func coreMigrateID(public *C.struct_rdma_cm_id, channel *C.struct_rdma_event_channel, given *C.uint32_t) C.int {
	public.channel = channel
	behind[cmID](public).Migrate(behind[eventChannel](channel).Channel)
	*given = C.uint32_t(atomic.LoadUint32(as[uint32](&handleOf(public).events)))
	return 0
}

//export coreBindAddress
func coreBindAddress(public *C.struct_rdma_cm_id, address *C.struct_sockaddr) C.int {
	local, err := addressOf(address)
	if err == nil && !local.IsValid() {
		err = invalid("the address is missing")
	}
	if err == nil {
		err = behind[cmID](public).Bind(local)
	}
	return refreshUnless(public, err)
}

//export coreListen
func coreListen(public *C.struct_rdma_cm_id, backlog C.int) C.int {
	return refreshUnless(public, behind[cmID](public).Listen(int(backlog)))
}

//export coreResolveAddress
func coreResolveAddress(public *C.struct_rdma_cm_id, source, destination *C.struct_sockaddr, milliseconds C.int) C.int {
	local, localErr := addressOf(source)
	peer, peerErr := addressOf(destination)
	if err := errors.Join(localErr, peerErr); err != nil {
		return code(err)
	}
	setAddress(unsafe.Pointer(&public.route.addr.anon1), peer, 0)
	return code(behind[cmID](public).ResolveAddr(local, peer, time.Duration(milliseconds)*time.Millisecond))
}

//export coreResolveRoute
func coreResolveRoute(public *C.struct_rdma_cm_id) C.int {
	return code(behind[cmID](public).ResolveRoute())
}

// coreAdoptQP has the ID drive whatever QP its struct now names, or none.
//
//export coreAdoptQP
func coreAdoptQP(public *C.struct_rdma_cm_id) C.int {
	id, qp := behind[cmID](public), behind[queuePair](public.qp)
	defer id.noteState()
	id.mu.Lock()
	defer id.mu.Unlock()
	var err error
	if qp == nil {
		err = id.SetQP(nil)
	} else if qp != id.qp {
		err = id.SetQP(qp.QP)
	}
	if err == nil {
		id.qp = qp
	}
	return code(err)
}

// noteState updates the state in the struct of the ID's QP, which it may have moved.
func (id *cmID) noteState() {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.qp == nil {
		return
	}
	if info, err := id.qp.Query(); err == nil {
		// The program may destroy the QP at any time, without telling the ID.
		id.qp.context.sources.visit(verbs.Event{QP: id.qp.QP}, func(public unsafe.Pointer) {
			(*C.struct_ibv_qp)(public).state = uint32(info.State)
		})
	}
}

func privateData(data unsafe.Pointer, length C.uint8_t) []byte {
	if length == 0 || data == nil {
		return nil
	}
	return C.GoBytes(data, C.int(length))
}

func paramsOf(in *C.struct_rdma_conn_param) *cm.Params {
	if in == nil {
		return nil
	}
	return &cm.Params{
		PrivateData:        privateData(in.private_data, in.private_data_len),
		ResponderResources: uint8(in.responder_resources), InitiatorDepth: uint8(in.initiator_depth),
		Retries: uint8(in.retry_count), RNRRetries: uint8(in.rnr_retry_count),
		FlowControl: in.flow_control != 0, SRQ: in.srq != 0, QPN: verbs.QPN(in.qp_num),
	}
}

func prepareHandshake(public *C.struct_rdma_cm_id, params *C.struct_rdma_conn_param) C.int {
	if errno := coreAdoptQP(public); errno != 0 {
		return errno
	}
	return code(behind[cmID](public).settleOffer(params))
}

//export coreConnect
func coreConnect(public *C.struct_rdma_cm_id, params *C.struct_rdma_conn_param) C.int {
	if errno := prepareHandshake(public, params); errno != 0 {
		return errno
	}
	return code(behind[cmID](public).Connect(paramsOf(params)))
}

//export coreAccept
func coreAccept(public *C.struct_rdma_cm_id, params *C.struct_rdma_conn_param) C.int {
	if errno := prepareHandshake(public, params); errno != 0 {
		return errno
	}
	defer behind[cmID](public).noteState()
	return code(behind[cmID](public).Accept(paramsOf(params)))
}

//export coreReject
func coreReject(public *C.struct_rdma_cm_id, forOptions C.bool, data unsafe.Pointer, length C.uint8_t) C.int {
	reason := cm.ByApplication
	if forOptions {
		reason = cm.VendorOptionDenied
	}
	return code(behind[cmID](public).Reject(reason, privateData(data, length)))
}

//export coreEstablish
func coreEstablish(public *C.struct_rdma_cm_id) C.int { return code(behind[cmID](public).Establish()) }

//export coreNotifyID
func coreNotifyID(public *C.struct_rdma_cm_id) C.int { return code(behind[cmID](public).Notify()) }

//export coreDisconnect
func coreDisconnect(public *C.struct_rdma_cm_id) C.int {
	defer behind[cmID](public).noteState()
	return code(behind[cmID](public).Disconnect())
}

//export coreInitQPAttr
func coreInitQPAttr(public *C.struct_rdma_cm_id, out *C.struct_ibv_qp_attr, fields *C.int) C.int {
	attr, mask, err := behind[cmID](public).QPAttr(verbs.State(narrow(out.qp_state)))
	if err == nil && public.verbs == nil {
		err = invalid("the ID has no device until its address is resolved")
	}
	if err == nil {
		// Extensions reach a program's own QP through ibv_set_ece.
		*out, *fields = attributesOf(contextOf(public.verbs), &attr), C.int(mask&^verbs.AttrExtensions)
	}
	return code(err)
}

//export coreSetOption
func coreSetOption(public *C.struct_rdma_cm_id, level, option C.int, value unsafe.Pointer, size C.size_t) C.int {
	id := behind[cmID](public)
	switch {
	case level != C.RDMA_OPTION_ID || option < 0 || option > C.RDMA_OPTION_ID_ACK_TIMEOUT:
		return code(unsupported(fmt.Sprintf("option %d of level %d", option, level)))
	case option == C.RDMA_OPTION_ID_TOS && size == 1:
		return code(id.SetTOS(*(*uint8)(value)))
	case option == C.RDMA_OPTION_ID_ACK_TIMEOUT && size == 1:
		return code(id.SetACKTimeout(*(*uint8)(value)))
	case option == C.RDMA_OPTION_ID_REUSEADDR && size == C.sizeof_int:
		return code(id.SetReuseAddr(*(*C.int)(value) != 0))
	case option == C.RDMA_OPTION_ID_AFONLY && size == C.sizeof_int:
		return code(id.SetV6Only(*(*C.int)(value) != 0))
	default:
		return code(fmt.Errorf("option %d does not take %d bytes: %w", option, size, unix.EINVAL))
	}
}
