package main

// #include "abi.h"
import "C"

import (
	"errors"
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/notify"
	"github.com/xroce/xroce/verbs"
)

// completionChannel is an ibv_comp_channel. Like its descriptor, it outlasts its context.
type completionChannel struct {
	*notify.Channel[*verbs.CQ]
	// context is nil once that is closed.
	context atomic.Pointer[context]
	cqs     sources[*verbs.CQ]
}

//export coreCreateChannel
func coreCreateChannel(owner *C.struct_ibv_context, out **C.struct_ibv_comp_channel) C.int {
	created, err := notify.NewChannel[*verbs.CQ]()
	if err != nil {
		return code(err)
	}
	fd, err := created.PollFD()
	if err != nil {
		return code(errors.Join(err, created.Close()))
	}
	c, channel := contextOf(owner), &completionChannel{Channel: created}
	channel.context.Store(c)
	*out = expose[C.struct_ibv_comp_channel](nil, channel)
	(*out).context, (*out).fd = owner, C.int(fd)
	c.channels.add(channel, unsafe.Pointer(*out))
	return 0
}

//export coreDestroyChannel
func coreDestroyChannel(public *C.struct_ibv_comp_channel) C.int {
	channel := behind[completionChannel](public)
	channel.cqs.mu.Lock()
	defer channel.cqs.mu.Unlock()
	if n := len(channel.cqs.objects); n > 0 {
		return code(fmt.Errorf("%d CQs still use the channel: %w", n, unix.EBUSY))
	}
	if c := channel.context.Load(); c != nil {
		c.channels.remove(channel)
	}
	return destroyed(public, channel.Close())
}

// coreBlockOnChannel gives the descriptor to sleep on, or -1.
//
//export coreBlockOnChannel
func coreBlockOnChannel(public *C.struct_ibv_comp_channel, first C.bool, fd *C.int) C.int {
	channel := ifAlive[completionChannel](public)
	if channel == nil {
		return C.EBADF
	}
	*fd = C.int(channel.Block(bool(first)))
	return 0
}

// coreNextCQEvent gives an empty event only at a call's first try, since only before
// that can the program have seen the descriptor readable.
//
//export coreNextCQEvent
func coreNextCQEvent(public *C.struct_ibv_comp_channel, first C.bool, out **C.struct_ibv_cq) C.int {
	channel := ifAlive[completionChannel](public)
	if channel == nil {
		return C.EBADF
	}
	cq, empty, _ := channel.Take(bool(first)) // nil is not among the sources
	if *out = (*C.struct_ibv_cq)(channel.cqs.deliver(cq)); *out == nil {
		return C.EAGAIN
	}
	if empty {
		atomic.AddUint32(as[uint32](&handleOf(*out).empty_events), 1)
	}
	return 0
}

//export coreCreateCQ
func coreCreateCQ(context *C.struct_ibv_context, depth C.int, channel *C.struct_ibv_comp_channel, vector C.int, out **C.struct_ibv_cq) C.int {
	if vector < 0 || vector >= context.num_comp_vectors {
		return code(invalid(fmt.Sprintf("there is no completion vector %d", vector)))
	}
	c := contextOf(context)
	cq, err := c.NewCQ(int(depth))
	if err != nil {
		return code(err)
	}
	public := as[C.struct_ibv_cq](expose[C.struct_ibv_cq_ex](context, cq))
	public.context, public.channel, public.cqe = context, channel, depth
	public.handle = numberOf(public)
	c.sources.add(verbs.Event{CQ: cq}, unsafe.Pointer(public))
	if channel != nil {
		behind[completionChannel](channel).cqs.add(cq, unsafe.Pointer(public))
	}
	*out = public
	return 0
}

//export coreResizeCQ
func coreResizeCQ(public *C.struct_ibv_cq, depth C.int) C.int {
	err := behind[verbs.CQ](public).Resize(int(depth))
	if err == nil {
		public.cqe = depth
	}
	return code(err)
}

//export coreDestroyCQ
func coreDestroyCQ(public *C.struct_ibv_cq) C.int {
	cq := behind[verbs.CQ](public)
	if err := cq.Close(); err != nil {
		return code(err)
	}
	contextOf(public.context).sources.remove(verbs.Event{CQ: cq})
	if public.channel != nil {
		behind[completionChannel](public.channel).cqs.remove(cq)
	}
	return destroyed(public, nil)
}

//export coreNotifyCQ
func coreNotifyCQ(public *C.struct_ibv_cq, solicitedOnly C.int) C.int {
	if public.channel == nil {
		return 0 // programs arm CQs that have nobody to tell, and devices let them
	}
	channel := (*verbs.Channel)(behind[completionChannel](public.channel).Channel)
	return code(behind[verbs.CQ](public).Notify(channel, solicitedOnly != 0))
}

var completionOpcodes = [...]uint32{
	verbs.Send: C.IBV_WC_SEND, verbs.SendImm: C.IBV_WC_SEND, verbs.SendInvalidate: C.IBV_WC_SEND,
	verbs.Write: C.IBV_WC_RDMA_WRITE, verbs.WriteImm: C.IBV_WC_RDMA_WRITE, verbs.Read: C.IBV_WC_RDMA_READ,
	verbs.CompareSwap: C.IBV_WC_COMP_SWAP, verbs.FetchAdd: C.IBV_WC_FETCH_ADD,
	verbs.AtomicWrite: C.IBV_WC_ATOMIC_WRITE, verbs.Flush: C.WC_FLUSH,
	verbs.Bind: C.IBV_WC_BIND_MW, verbs.Invalidate: C.IBV_WC_LOCAL_INV,
	verbs.Recv: C.IBV_WC_RECV, verbs.RecvWriteImm: C.IBV_WC_RECV_RDMA_WITH_IMM,
}

// Ethernet has no service level, so ConnectX devices put the kind of packet in that
// field of a datagram's completion. UCX expects it of every device.
const overUDPv6, overUDPv4 = 0x9, 0xa

func translateCompletion(wc *C.struct_ibv_wc, c *verbs.Completion) {
	*wc = C.struct_ibv_wc{
		wr_id: C.uint64_t(c.ID), status: uint32(c.Status), opcode: completionOpcodes[c.Op],
		byte_len: C.uint32_t(c.Len), qp_num: C.uint32_t(c.QPN), src_qp: C.uint32_t(c.SourceQPN),
	}
	if c.Flags&verbs.HasGRH != 0 {
		wc.wc_flags |= C.IBV_WC_GRH
		if wc.sl = overUDPv6; c.Flags&verbs.OverIPv4 != 0 {
			wc.sl = overUDPv4
		}
	}
	if c.Flags&verbs.HasImm != 0 {
		wc.wc_flags |= C.IBV_WC_WITH_IMM
		*as[uint32](&wc.anon0) = swap32(c.Imm)
	}
	if c.Flags&verbs.HasInvalidated != 0 {
		wc.wc_flags |= C.IBV_WC_WITH_INV
		*as[verbs.Key](&wc.anon0) = c.Invalidated
	}
}

// corePollCQ gives the count of completions, and the time of the last.
//
//export corePollCQ
func corePollCQ(public *C.struct_ibv_cq, room C.int, wcs *C.struct_ibv_wc, count *C.int, time *C.int64_t) C.int {
	cq, out := behind[verbs.CQ](public), unsafe.Slice(wcs, max(room, 0))
	var batch [4]verbs.Completion // most polls find nothing, and clearing more would slow them
	for {
		n, err := cq.Poll(batch[:min(len(out), len(batch))])
		if n == 0 && *count == 0 {
			return code(err)
		}
		for i := range n {
			translateCompletion(&out[i], &batch[i])
			*time = C.int64_t(batch[i].Time)
		}
		*count += C.int(n)
		if out = out[n:]; n < len(batch) || len(out) == 0 {
			return 0
		}
	}
}
