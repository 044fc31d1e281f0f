package main

// #include "abi.h"
import "C"

import "github.com/xroce/xroce/verbs"

var (
	errOperation   = invalid("this type of QP does not have the operation")
	errLength      = invalid("a message has at most 2 GiB, an atomic 8 bytes, and a bind, an invalidation or a FLUSH none")
	errDestination = invalid("a UD message needs an AH of the QP's PD, and a 24-bit QPN")
	errWindow      = invalid("a bind needs a window")
	errNoReads     = invalid("max_rd_atomic is 0, so the QP cannot wait for a response with data")
)

// checkList finds what would stop a list of ibv_wr_complete partway. The builder has
// already held each request to the QP's capabilities.
func (qp *queuePair) checkList(public *C.struct_ibv_qp, wr *C.struct_ibv_send_wr) error {
	count, awaitsData := 0, false
	for ; wr != nil; wr = wr.next {
		if err := checkRequest(public, wr, qp.operations); err != nil {
			return err
		}
		count++
		awaitsData = awaitsData || operationFlag(wr.opcode)&answeredOperations != 0
	}
	if qp.SendRoom() < count {
		return verbs.ErrQueueFull
	}
	if !awaitsData {
		return nil
	}
	info, err := qp.Query()
	if err == nil && info.MaxReads == 0 && info.State != verbs.Error {
		return errNoReads
	}
	return err
}

// answeredOperations count against max_rd_atomic.
const answeredOperations = reliableOperations &^ (connectedOperations | C.IBV_QP_EX_WITH_SEND_WITH_INV)

// operationFlag returns the bit of send_ops_flags for an opcode.
func operationFlag(opcode uint32) C.uint64_t {
	switch opcode {
	case C.WR_FLUSH:
		return C.QP_EX_WITH_FLUSH
	case C.IBV_WR_ATOMIC_WRITE:
		return C.IBV_QP_EX_WITH_ATOMIC_WRITE
	default:
		return 1 << opcode
	}
}

func checkRequest(qp *C.struct_ibv_qp, wr *C.struct_ibv_send_wr, operations C.uint64_t) error {
	list, err := listOf(wr.sg_list, wr.num_sge)
	length := 0
	for i := range list {
		length += int(list[i].length)
	}
	switch {
	case err != nil:
		return err
	case operationFlag(wr.opcode)&operations == 0:
		return errOperation
	case wr.send_flags&C.IBV_SEND_IP_CSUM != 0:
		return errChecksum
	case !lengthSuits(wr.opcode, length):
		return errLength
	case wr.opcode == C.IBV_WR_BIND_MW && as[C.wr_bind](&wr.anon1).mw == nil:
		return errWindow
	case wr.opcode == C.WR_FLUSH:
		return translateFlush(new(verbs.SendWR), as[C.wr_flush](&wr.wr))
	case qp.qp_type == C.IBV_QPT_UD:
		if to := as[C.wr_ud](&wr.wr); to.ah == nil || behind[verbs.PD](to.ah.pd) != behind[verbs.PD](qp.pd) || to.remote_qpn >= 1<<24 {
			return errDestination
		}
	}
	return nil
}

func lengthSuits(opcode uint32, length int) bool {
	switch opcode {
	case C.IBV_WR_ATOMIC_CMP_AND_SWP, C.IBV_WR_ATOMIC_FETCH_AND_ADD, C.IBV_WR_ATOMIC_WRITE:
		return length == 8
	case C.IBV_WR_BIND_MW, C.IBV_WR_LOCAL_INV, C.WR_FLUSH:
		return length == 0
	default:
		return length <= verbs.MaxMessage
	}
}
