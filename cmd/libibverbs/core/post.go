package main

// #include "abi.h"
import "C"

import (
	"cmp"
	"math"
	"sync"
	"unsafe"

	"github.com/xroce/xroce/verbs"
)

// batchSize is how many requests of a list are translated and posted together.
const batchSize = 64

// posting is where a context's work requests are translated. Its QPs share a lock
// in the verbs package anyway, so they lose nothing by sharing this. A lone request
// with one buffer writes nothing here, and so takes no turn at it.
type posting struct {
	mu       sync.Mutex
	sends    [batchSize]verbs.SendWR
	receives [batchSize]verbs.RecvWR
	more     [batchSize][verbs.MaxBuffers - 1]verbs.Buffer
	bindings [batchSize]verbs.Binding
	inline   [batchSize][verbs.MaxInline]byte
	// windows has the program's struct for each bind, and binds is set if there is one.
	windows [batchSize]*C.struct_ibv_mw
	binds   bool
}

var (
	errOpcode      = unsupported("this opcode")
	errChecksum    = unsupported("checksum offload")
	errBufferCount = invalid("the work request has too many buffers")
	errInline      = invalid("the inline data is too long")
	errFlush       = invalid("a FLUSH covers at most 4 GiB, with a known placement")
)

func bufferOf(sge *C.struct_ibv_sge) verbs.Buffer {
	return verbs.Buffer{Addr: uint64(sge.addr), Len: int(sge.length), Key: verbs.Key(sge.lkey)}
}

func bytesOf(sge *C.struct_ibv_sge) []byte {
	if sge.length == 0 {
		return nil
	}
	return unsafe.Slice(*as[*byte](&sge.addr), sge.length)
}

func listOf(first *C.struct_ibv_sge, count C.int) ([]C.struct_ibv_sge, error) {
	if count < 0 || count > verbs.MaxBuffers || count > 0 && first == nil {
		return nil, errBufferCount
	}
	return unsafe.Slice(first, count), nil
}

func (p *posting) buffers(slot int, list []C.struct_ibv_sge) (first verbs.Buffer, more []verbs.Buffer) {
	if len(list) == 0 {
		return first, nil
	}
	more = p.more[slot][:len(list)-1]
	for i := range more {
		more[i] = bufferOf(&list[i+1])
	}
	return bufferOf(&list[0]), more
}

func (p *posting) gather(slot int, list []C.struct_ibv_sge) ([]byte, error) {
	if len(list) == 1 {
		return bytesOf(&list[0]), nil
	}
	data := p.inline[slot][:0]
	for i := range list {
		if int(list[i].length) > cap(data)-len(data) {
			return nil, errInline
		}
		data = append(data, bytesOf(&list[i])...)
	}
	return data, nil
}

var operations = [...]struct {
	op             verbs.Op
	known, hasData bool
}{
	C.IBV_WR_SEND:                 {verbs.Send, true, true},
	C.IBV_WR_SEND_WITH_IMM:        {verbs.SendImm, true, true},
	C.IBV_WR_SEND_WITH_INV:        {verbs.SendInvalidate, true, true},
	C.IBV_WR_RDMA_WRITE:           {verbs.Write, true, true},
	C.IBV_WR_RDMA_WRITE_WITH_IMM:  {verbs.WriteImm, true, true},
	C.IBV_WR_ATOMIC_WRITE:         {verbs.AtomicWrite, true, true},
	C.IBV_WR_RDMA_READ:            {verbs.Read, true, false},
	C.IBV_WR_ATOMIC_CMP_AND_SWP:   {verbs.CompareSwap, true, false},
	C.IBV_WR_ATOMIC_FETCH_AND_ADD: {verbs.FetchAdd, true, false},
	C.IBV_WR_LOCAL_INV:            {verbs.Invalidate, true, false},
	C.IBV_WR_BIND_MW:              {verbs.Bind, true, false},
	C.WR_FLUSH:                    {verbs.Flush, true, false},
}

func (qp *queuePair) flagsOf(in C.uint) (flags verbs.SendFlags) {
	if in&C.IBV_SEND_SIGNALED == 0 && !qp.signalAll {
		flags |= verbs.Unsignaled
	}
	if in&C.IBV_SEND_SOLICITED != 0 {
		flags |= verbs.Solicited
	}
	if in&C.IBV_SEND_FENCE != 0 {
		flags |= verbs.Fence
	}
	return flags
}

func (p *posting) translateSend(qp *queuePair, slot int, wr *verbs.SendWR, in *C.struct_ibv_send_wr) error {
	if int(in.opcode) >= len(operations) || !operations[in.opcode].known {
		return errOpcode
	}
	if in.send_flags&C.IBV_SEND_IP_CSUM != 0 {
		return errChecksum
	}
	kind := operations[in.opcode]
	// This is the immediate, or the key to invalidate.
	word := *as[uint32](&in.anon0)
	*wr = verbs.SendWR{
		ID: uint64(in.wr_id), Op: kind.op, Flags: qp.flagsOf(in.send_flags), Imm: swap32(word), SRQ: *as[verbs.SRQN](&in.qp_type),
	}
	switch kind.op {
	case verbs.Write, verbs.WriteImm, verbs.Read, verbs.AtomicWrite:
		rdma := as[C.wr_rdma](&in.wr)
		wr.Remote = verbs.Remote{Addr: uint64(rdma.remote_addr), Key: verbs.Key(rdma.rkey)}
	case verbs.CompareSwap, verbs.FetchAdd:
		atomic := as[C.wr_atomic](&in.wr)
		wr.Remote = verbs.Remote{Addr: uint64(atomic.remote_addr), Key: verbs.Key(atomic.rkey)}
		if wr.Operand = uint64(atomic.compare_add); kind.op == verbs.CompareSwap {
			wr.Compare, wr.Operand = wr.Operand, uint64(atomic.swap)
		}
	case verbs.SendInvalidate:
		wr.Remote.Key = verbs.Key(word)
	case verbs.Invalidate:
		wr.Remote.Key = verbs.Key(word)
		return nil
	case verbs.Bind:
		p.bindings[slot], wr.Bind = bindingOf(as[C.wr_bind](&in.anon1)), &p.bindings[slot]
		p.windows[slot], p.binds = as[C.wr_bind](&in.anon1).mw, true
		return nil
	case verbs.Flush:
		return translateFlush(wr, as[C.wr_flush](&in.wr))
	default:
		if ud := as[C.wr_ud](&in.wr); qp.datagram {
			wr.To = verbs.Destination{AH: behind[verbs.AH](ud.ah), QPN: verbs.QPN(ud.remote_qpn), QKey: verbs.QKey(ud.remote_qkey)}
		}
	}
	list, err := listOf(in.sg_list, in.num_sge)
	switch {
	case err != nil:
	case kind.hasData && in.send_flags&C.IBV_SEND_INLINE != 0:
		wr.Inline, err = p.gather(slot, list)
	default:
		wr.Local, wr.More = p.buffers(slot, list)
	}
	return err
}

// noteKeys gives each window that the first n requests bind its new key. Only the tag changes.
func (p *posting) noteKeys(n int) {
	const tag = 0xff
	for slot := range n {
		if window := p.windows[slot]; p.sends[slot].Op == verbs.Bind {
			window.rkey = window.rkey&^tag | C.uint32_t(p.bindings[slot].Key&tag)
		}
	}
	p.binds = false
}

func bindingOf(in *C.wr_bind) verbs.Binding {
	info := &in.bind_info
	binding := verbs.Binding{
		Window: behind[verbs.Window](in.mw), Key: verbs.Key(in.rkey),
		Addr: uint64(info.addr), Len: uint64(info.length), Access: accessOf(info.mw_access_flags),
	}
	if info.mr != nil {
		binding.MR = behind[region](info.mr).MR
	}
	return binding
}

func translateFlush(wr *verbs.SendWR, in *C.wr_flush) error {
	if in.length > math.MaxUint32 || in.placement == 0 || in.placement&^(C.PLACEMENT_GLOBAL|C.PLACEMENT_PERSISTENT) != 0 {
		return errFlush
	}
	wr.Remote, wr.FlushLen = verbs.Remote{Addr: uint64(in.remote_addr), Key: verbs.Key(in.rkey)}, uint32(in.length)
	if in.placement&C.PLACEMENT_GLOBAL != 0 {
		wr.FlushScope |= verbs.FlushGlobal
	}
	if in.placement&C.PLACEMENT_PERSISTENT != 0 {
		wr.FlushScope |= verbs.FlushPersistent
	}
	if in.selectivity == C.SELECT_WHOLE_MR {
		wr.FlushScope |= verbs.FlushWholeRegion
	}
	return nil
}

// translateBatch fills p.sends from the front of a list, up to a request that it refuses.
func (p *posting) translateBatch(qp *queuePair, wr *C.struct_ibv_send_wr) (batch []verbs.SendWR, rest *C.struct_ibv_send_wr, refusal error) {
	n := 0
	for ; wr != nil && n < batchSize; n, wr = n+1, wr.next {
		if refusal = p.translateSend(qp, n, &p.sends[n], wr); refusal != nil {
			break
		}
	}
	return p.sends[:n], wr, refusal
}

// checkList finds what would stop a list partway.
func (p *posting) checkList(qp *queuePair, wr *C.struct_ibv_send_wr) (err error) {
	for room := qp.SendRoom(); wr != nil && err == nil; {
		var batch []verbs.SendWR
		batch, wr, err = p.translateBatch(qp, wr)
		err = cmp.Or(qp.CheckSend(batch...), err)
		if room -= len(batch); room < 0 && err == nil {
			err = verbs.ErrQueueFull
		}
	}
	return err
}

// corePostSend counts the requests that it took before a refusal. If whole is set, that is all or none.
//
//export corePostSend
func corePostSend(public *C.struct_ibv_qp, wr *C.struct_ibv_send_wr, taken *C.int, whole C.bool) C.int {
	qp := behind[queuePair](public)
	p := &qp.context.posting
	if wr == nil || wr.next != nil || wr.num_sge > 1 || wr.opcode == C.IBV_WR_BIND_MW {
		return p.sendList(qp, wr, taken, bool(whole))
	}
	var lone [1]verbs.SendWR
	err := p.translateSend(qp, 0, &lone[0], wr)
	if err == nil {
		_, err = qp.PostSend(lone[:]...)
	}
	return code(err)
}

func (p *posting) sendList(qp *queuePair, wr *C.struct_ibv_send_wr, taken *C.int, whole bool) C.int {
	p.mu.Lock()
	defer p.mu.Unlock()
	var refusal error
	if whole && wr.next != nil {
		refusal = p.checkList(qp, wr)
	}
	for wr != nil && refusal == nil {
		var batch []verbs.SendWR
		batch, wr, refusal = p.translateBatch(qp, wr)
		n, err := qp.PostSend(batch...)
		if p.binds {
			p.noteKeys(n)
		}
		if *taken += C.int(n); err != nil {
			refusal = err
		}
	}
	return code(refusal)
}

func (p *posting) translateReceive(slot int, wr *verbs.RecvWR, in *C.struct_ibv_recv_wr) error {
	list, err := listOf(in.sg_list, in.num_sge)
	wr.ID = uint64(in.wr_id)
	wr.Local, wr.More = p.buffers(slot, list)
	return err
}

func (p *posting) receive(post func(...verbs.RecvWR) (int, error), wr *C.struct_ibv_recv_wr, taken *C.int) C.int {
	p.mu.Lock()
	defer p.mu.Unlock()
	var refusal error
	for wr != nil && refusal == nil {
		n := 0
		for ; wr != nil && n < batchSize; n, wr = n+1, wr.next {
			if refusal = p.translateReceive(n, &p.receives[n], wr); refusal != nil {
				break
			}
		}
		n, err := post(p.receives[:n]...)
		if *taken += C.int(n); err != nil {
			refusal = err
		}
	}
	return code(refusal)
}

//export corePostRecv
func corePostRecv(public *C.struct_ibv_qp, wr *C.struct_ibv_recv_wr, taken *C.int) C.int {
	qp := behind[queuePair](public)
	p := &qp.context.posting
	if wr == nil || wr.next != nil || wr.num_sge > 1 {
		return p.receive(qp.PostRecv, wr, taken)
	}
	var lone [1]verbs.RecvWR
	err := p.translateReceive(0, &lone[0], wr)
	if err == nil {
		_, err = qp.PostRecv(lone[:]...)
	}
	return code(err)
}

//export corePostSRQRecv
func corePostSRQRecv(srq *C.struct_ibv_srq, wr *C.struct_ibv_recv_wr, taken *C.int) C.int {
	return contextOf(srq.context).posting.receive(behind[verbs.SRQ](srq).PostRecv, wr, taken)
}
