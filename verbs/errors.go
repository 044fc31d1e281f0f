package verbs

import (
	"github.com/xroce/xroce/internal/rdma"
)

// The kinds of error, for errors.Is. The errors themselves name the cause.
var (
	ErrInvalid = rdma.ErrInvalid
	// ErrLimit also matches syscall.ENOMEM if memory or a table has run out.
	ErrLimit  = rdma.ErrLimit
	ErrBusy   = rdma.ErrBusy
	ErrClosed = rdma.ErrClosed
	// ErrQueueFull says to poll for completions, and then post the rest again.
	ErrQueueFull = rdma.ErrQueueFull
	// ErrOverflow comes from a CQ that has lost a completion for want of room.
	ErrOverflow = rdma.ErrOverflow
)
