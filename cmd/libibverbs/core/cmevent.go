package main

// #include "abi.h"
import "C"

import (
	"errors"
	"net/netip"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// eventChannel is an rdma_event_channel.
type eventChannel struct {
	*cm.Channel
	// reading keeps a request's own events behind the one that exposes its ID.
	reading sync.Mutex
}

//export coreCreateEventChannel
func coreCreateEventChannel(out **C.struct_rdma_event_channel) C.int {
	channel, err := cm.NewChannel()
	if err == nil {
		*out = expose[C.struct_rdma_event_channel](nil, &eventChannel{Channel: channel})
		(*out).fd = C.int(channel.FD())
	}
	return code(err)
}

//export coreDestroyEventChannel
func coreDestroyEventChannel(public *C.struct_rdma_event_channel) C.int {
	return destroyed(public, behind[eventChannel](public).Close())
}

// coreNextCMEvent counts a request as an event of its listener.
//
//export coreNextCMEvent
func coreNextCMEvent(public *C.struct_rdma_event_channel, storage *C.struct_cm_event) C.int {
	channel := ifAlive[eventChannel](public)
	if channel == nil {
		return C.EBADF
	}
	channel.reading.Lock()
	defer channel.reading.Unlock()
	event, ok := channel.Next()
	if !ok {
		return C.EAGAIN
	}
	explain(event)
	out := &storage.public
	out.event, out.status = uint32(event.Type), C.int(event.Status())
	if event.Listener == nil {
		if out.id = (*C.struct_rdma_cm_id)(ids.deliver(event.ID)); out.id == nil {
			return C.EAGAIN
		}
	} else if out.listen_id = (*C.struct_rdma_cm_id)(ids.deliver(event.Listener)); out.listen_id != nil {
		out.id = exposeID(event.ID, public)
	} else {
		code(event.ID.Close())
		return C.EAGAIN
	}
	switch event.Type {
	case cm.EventUser:
		out.event, out.status = uint32(event.Note.Kind), C.int(event.Note.Status)
		*as[uint64](&out.param) = event.Note.Argument
		return 0
	case cm.EventAddrResolved, cm.EventRouteResolved, cm.EventConnectRequest:
		if errno := refresh(out.id); errno != 0 {
			out.status = -errno
			if event.Listener == nil {
				out.event++ // each is followed by its error
			}
		}
	case cm.EventEstablished, cm.EventRejected, cm.EventUnreachable, cm.EventConnectError:
		behind[cmID](out.id).noteState()
	default:
	}
	translateParams(storage, event)
	return 0
}

// explain prints the words that a status cannot carry, unasked if the peer is out of reach.
func explain(event *cm.Event) {
	if event.Type == cm.EventAddrError || errors.Is(event.Err, unix.ETIMEDOUT) {
		loudCode(event.Err)
	} else {
		code(event.Err)
	}
}

//export coreRaiseEvent
func coreRaiseEvent(public *C.struct_rdma_cm_id, kind, status C.int, argument C.uint64_t) C.int {
	behind[cmID](public).Raise(cm.Note{Kind: int(kind), Status: int(status), Argument: uint64(argument)})
	return 0
}

func translateParams(storage *C.struct_cm_event, event *cm.Event) {
	out, params := &storage.public, &event.Params
	// The two members of the union begin alike.
	conn := as[C.struct_rdma_conn_param](&out.param)
	if n := copy(unsafe.Slice(as[byte](&storage.private_data), len(storage.private_data)), params.PrivateData); n > 0 {
		conn.private_data, conn.private_data_len = unsafe.Pointer(&storage.private_data), C.uint8_t(n)
	}
	if event.ID.Type() != verbs.UD {
		conn.responder_resources, conn.initiator_depth = C.uint8_t(params.ResponderResources), C.uint8_t(params.InitiatorDepth)
		conn.retry_count, conn.rnr_retry_count = C.uint8_t(params.Retries), C.uint8_t(params.RNRRetries)
		conn.flow_control, conn.srq, conn.qp_num = flag(params.FlowControl), flag(params.SRQ), C.uint32_t(params.QPN)
		return
	}
	ud := as[C.struct_rdma_ud_param](&out.param)
	ud.qp_num, ud.qkey = C.uint32_t(params.QPN), C.uint32_t(params.QKey)
	if out.id.verbs != nil {
		port := contextOf(out.id.verbs).Port()
		ud.ah_attr = vectorOf(&port, event.Path)
	}
	if id := behind[cmID](out.id); event.Type == cm.EventMulticastJoin || event.Type == cm.EventMulticastError {
		id.mu.Lock()
		defer id.mu.Unlock()
		*as[C.uintptr_t](&ud.private_data) = id.groups[event.Path.Peer]
	}
}

func groupOf(address *C.struct_sockaddr) (netip.Addr, error) {
	group, err := addressOf(address)
	return group.Addr().Unmap().WithZone(""), err
}

//export coreJoinMulticast
func coreJoinMulticast(public *C.struct_rdma_cm_id, address *C.struct_sockaddr, sendOnly C.bool, context C.uintptr_t) C.int {
	id := behind[cmID](public)
	id.mu.Lock()
	defer id.mu.Unlock()
	group, err := groupOf(address)
	if err == nil {
		err = id.JoinMulticast(group, bool(sendOnly))
	}
	if err == nil {
		id.groups[group] = context
	}
	return code(err)
}

//export coreLeaveMulticast
func coreLeaveMulticast(public *C.struct_rdma_cm_id, address *C.struct_sockaddr) C.int {
	id := behind[cmID](public)
	id.mu.Lock()
	defer id.mu.Unlock()
	group, err := groupOf(address)
	if err == nil {
		delete(id.groups, group)
		err = id.LeaveMulticast(group)
	}
	return code(err)
}
