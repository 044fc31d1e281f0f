package verbs

import "github.com/xroce/xroce/internal/rdma"

// Status is how a work request ended. Every Status but Success is an error. The
// values are those of libibverbs.
type Status uint8 //nolint:errname // like syscall.Errno

// The statuses.
const (
	Success                 = Status(rdma.Success) //nolint:errname // it is no error
	ErrLocalLength          = Status(rdma.ErrLocalLength)
	ErrLocalOperation       = Status(rdma.ErrLocalOperation)
	ErrLocalProtection      = Status(rdma.ErrLocalProtection)
	ErrFlushed              = Status(rdma.ErrFlushed)
	ErrBind                 = Status(rdma.ErrBind)
	ErrBadResponse          = Status(rdma.ErrBadResponse)
	ErrLocalAccess          = Status(rdma.ErrLocalAccess)
	ErrRemoteInvalidRequest = Status(rdma.ErrRemoteInvalidRequest)
	ErrRemoteAccess         = Status(rdma.ErrRemoteAccess)
	ErrRemoteOperation      = Status(rdma.ErrRemoteOperation)
	ErrRetryExceeded        = Status(rdma.ErrRetryExceeded)
	ErrRNRRetryExceeded     = Status(rdma.ErrRNRRetryExceeded)
	ErrRemoteInvalidSRQ     = Status(rdma.ErrRemoteInvalidSRQ)
)

func (s Status) Error() string { return rdma.Status(s).Error() }

// CompletionFlags say what came with a received message.
type CompletionFlags uint8

// The flags.
const (
	// HasGRH is set for UD: the buffer starts with GRHLen bytes that hold the IP header.
	HasGRH         = CompletionFlags(rdma.HasGRH)
	HasImm         = CompletionFlags(rdma.HasImm)
	HasInvalidated = CompletionFlags(rdma.HasInvalidated)
	// OverIPv4 goes with HasGRH if that header is an IPv4 one, in the second half.
	OverIPv4 = CompletionFlags(rdma.OverIPv4)
)

// Completion reports a finished work request. If it failed, only ID, Status and
// QPN are sure to mean anything.
type Completion struct {
	ID uint64
	// Len is the length of the message, and for UD of the GRH too.
	Len int
	// Time is when the packet that completed the work arrived or, if later, when
	// the library learned of it: nanoseconds of CLOCK_MONOTONIC.
	Time int64
	// QPN is the local QP, and SourceQPN the sender of a UD message.
	QPN, SourceQPN QPN
	Imm            uint32
	Invalidated    Key
	// Op is that of the SendWR, or else Recv or RecvWriteImm.
	Op     Op
	Status Status
	Flags  CompletionFlags
}

// Err returns nil, or the Status as an error.
func (c *Completion) Err() error {
	if c.Status == Success {
		return nil
	}
	return c.Status
}

func (c *Completion) set(from *rdma.Completion) {
	c.ID, c.Len, c.Time = from.ID, from.Len, int64(from.Time)
	c.QPN, c.SourceQPN = from.QPN, from.SourceQPN
	c.Imm, c.Invalidated = from.Imm, from.Invalidated
	c.Op, c.Status, c.Flags = Op(from.Op), Status(from.Status), CompletionFlags(from.Flags)
}
