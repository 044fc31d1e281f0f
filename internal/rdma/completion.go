package rdma

import (
	"fmt"

	"github.com/xroce/xroce/internal/mono"
)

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
	ErrRetryExceeded:        "retries exceeded: the peer did not acknowledge the request",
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
	HasGRH CompletionFlags = 1 << iota
	HasImm
	HasInvalidated
	OverIPv4
)

// Completion reports a finished work request.
type Completion struct {
	ID             uint64
	Len            int
	Time           mono.Time
	QPN, SourceQPN QPN
	Imm            uint32
	Invalidated    Key
	Op             Op
	Status         Status
	Flags          CompletionFlags
}
