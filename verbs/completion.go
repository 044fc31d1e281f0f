package verbs

import "fmt"

// Status is how a work request ended. Every Status but Success is an error. The
// values are those of libibverbs.
type Status uint8 //nolint:errname // like syscall.Errno

// The statuses.
const (
	Success                 Status = 0 //nolint:errname // it is no error
	ErrLocalLength          Status = 1
	ErrLocalOperation       Status = 2
	ErrLocalProtection      Status = 4
	ErrFlushed              Status = 5
	ErrBind                 Status = 6
	ErrBadResponse          Status = 7
	ErrLocalAccess          Status = 8
	ErrRemoteInvalidRequest Status = 9
	ErrRemoteAccess         Status = 10
	ErrRemoteOperation      Status = 11
	ErrRetryExceeded        Status = 12
	ErrRNRRetryExceeded     Status = 13
	ErrRemoteInvalidSRQ     Status = 15
)

var statusText = map[Status]string{
	Success:                 "success",
	ErrLocalLength:          "local length error: the message does not fit its buffer or the MTU",
	ErrLocalOperation:       "local operation error: the key cannot be invalidated through this QP",
	ErrLocalProtection:      "local protection error: a buffer is not in registered memory with the rights it needs",
	ErrFlushed:              "flushed: the QP is in an error state",
	ErrBind:                 "the window cannot be bound as asked",
	ErrBadResponse:          "bad response: the peer answered with the wrong opcode",
	ErrLocalAccess:          "local access error: the peer's key was refused",
	ErrRemoteInvalidRequest: "invalid request: the operation, its length or its alignment is not allowed",
	ErrRemoteAccess:         "remote access error: the peer refused the key, the range or the rights",
	ErrRemoteOperation:      "remote operation error: the peer could not carry out the request",
	ErrRetryExceeded:        "retries exceeded: the peer does not answer",
	ErrRNRRetryExceeded:     "RNR retries exceeded: the peer has no receive posted",
	ErrRemoteInvalidSRQ:     "the peer has no such SRQ in its XRC domain",
}

func (s Status) Error() string {
	if text, ok := statusText[s]; ok {
		return text
	}
	return fmt.Sprintf("status %d", uint8(s))
}

// CompletionFlags say what came with a received message.
type CompletionFlags uint8

// The flags.
const (
	// HasGRH is set for UD: the buffer starts with GRHLen bytes that hold the IP header.
	HasGRH CompletionFlags = 1 << iota
	HasImm
	HasInvalidated
	// OverIPv4 goes with HasGRH if that header is an IPv4 one, in the second half.
	OverIPv4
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
