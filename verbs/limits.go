package verbs

import (
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce"
)

// The limits of a RoCE device. Device.Limits gives those of any.
const (
	MaxMessage      = rdma.MaxMessage
	MaxInline       = roce.MaxInline
	MaxBuffers      = roce.MaxBuffers
	MaxQueueDepth   = roce.MaxQueueDepth
	MaxCQDepth      = roce.MaxCQDepth
	MaxQPs          = roce.MaxQPs
	MaxSRQs         = roce.MaxSRQs
	MaxKeys         = roce.MaxKeys
	MaxReads        = roce.MaxReads
	MaxAlloc        = roce.MaxAlloc
	MaxGroups       = roce.MaxGroups
	MaxGroupMembers = roce.MaxGroupMembers
	MaxPaths        = roce.MaxPaths
)

// Limits are what one Device can do. A request past one fails with ErrLimit.
type Limits struct {
	MaxQPs, MaxSRQs int
	// MaxKeys counts MRs and Windows together.
	MaxKeys                   int
	MaxQueueDepth, MaxCQDepth int
	// MaxBuffers and MaxInline, in bytes, are of one work request.
	MaxBuffers, MaxInline int
	// MaxAlloc is the size of the largest MR in device memory.
	MaxMessage, MaxAlloc int
	// MaxReads is how many READs and atomics a QP may have outstanding, each way.
	MaxReads int
	// MaxGroups and MaxGroupMembers limit multicast for the whole interface.
	MaxGroups, MaxGroupMembers int
}

// Limits returns the device's limits.
func (d *Device) Limits() Limits { return d.limits }

// within checks a requested amount against the limit of the given name.
func within(what string, amount int, name string, limit int) error {
	switch {
	case amount < 0:
		return rdma.Errorf(ErrInvalid, "%s of %d is negative", what, amount)
	case amount > limit:
		return rdma.Errorf(ErrLimit, "%s of %d is past the limit %s of %d", what, amount, name, limit)
	default:
		return nil
	}
}
