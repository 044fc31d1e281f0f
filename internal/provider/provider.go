// Package provider is what package verbs asks of a transport.
//
// Package verbs checks arguments, keeps objects alive while others use them, and
// copies work into the queues of package rdma. A provider carries that work out.
// Unless a method says otherwise, its caller holds the engine's lock and has
// checked its arguments.
package provider

import (
	"io"
	"net/netip"
	"time"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/verbs/congestion"
)

// Front makes a *verbs.Device of a Device that verbs.Open cannot find, such as a
// simulated one. Package verbs sets it. It owns the Device even if it fails.
var Front func(Device) (io.Closer, error)

// Limits are what one Device can do.
type Limits struct {
	MaxQPs, MaxSRQs, MaxKeys   int
	MaxQueueDepth, MaxCQDepth  int
	MaxBuffers, MaxInline      int
	MaxMessage, MaxAlloc       int
	MaxReads                   int
	MaxGroups, MaxGroupMembers int
}

// Device is one program's context on an interface.
type Device interface {
	// These five never change, and need no lock.
	Name() string
	Limits() Limits
	// Extensions are those that a reliable connection offers.
	Extensions() rdma.Extensions
	Engine() *engine.Engine
	Keys() *rdma.Keys

	// Start, without the lock, sets the device going. It reports its own events to raise.
	Start(raise func(rdma.EventType)) error
	// Stop ends the acceptance of requests, and carries out those accepted.
	Stop()
	// Close, without the lock, frees everything, after Stop or a failed Start.
	Close() error

	// Port returns slices that the caller must not change.
	Port() rdma.Port
	// Removed reports whether the device has left its interface for good.
	Removed() bool
	// CheckMTU says why a valid path MTU does not fit the port, if it does not.
	CheckMTU(rdma.MTU) error
	// SetCongestion takes nil for the interface's default.
	SetCongestion(congestion.Algorithm)
	SetRateLimit(congestion.Rate)
	// ExpectEvents says that the program waits for completion events, and so counts
	// on a message's completion at its sender to come before that of the reply.
	ExpectEvents()

	// Alloc, without the lock, returns zeroed device memory.
	Alloc(size int) (Block, error)
	// Share, without the lock, returns bytes of another Block as one of their own, or
	// nil if they are ordinary memory.
	Share(mem []byte) (Block, error)

	// Resolve finds the way for a QP's path, and NewAH for a UD message. They drop
	// the lock meanwhile, for seconds if the neighbour does not answer.
	Resolve(rdma.Path) (rdma.Address, error)
	NewAH(rdma.Path) (rdma.Address, error)

	// NewRing, without the lock, reserves what a receive queue of some depth needs.
	// NewQP, NewSRQ and Resize take the Block over, unless they fail.
	NewRing(depth int) (Block, error)
	// NewQP sets the QP's number. ring is nil unless it has a receive queue of its own.
	// shared is nil unless it has an SRQ.
	NewQP(qp *rdma.QP, ring Block, shared SRQ) (QP, error)
	NewSRQ(q *rdma.RecvQueue, ring Block) (SRQ, error)

	// Join and Leave, without the lock, change a QP's multicast groups.
	Join(group netip.Addr, qpn rdma.QPN) error
	Leave(group netip.Addr, qpn rdma.QPN) error
}

// A Block is device memory. It needs no lock.
type Block interface {
	Bytes() []byte
	Address() rdma.DeviceAddress
	// Release frees the memory, once every Block that shares it has been released.
	Release()
}

// QP carries out the work of an rdma.QP.
type QP interface {
	RecvQueue
	// PostedSends takes the requests that have been pushed on the send queue.
	PostedSends()
	// Modify makes a change that the standard allows, to a state other than Reset and Error.
	Modify(*Change)
	// Reset drops all work without completions, except for what had already arrived.
	Reset()
	// Close follows Reset.
	Close()
	Query() Info
	SetRateLimit(congestion.Rate)
}

// RecvQueue gives messages the receives of an rdma.RecvQueue, in order.
type RecvQueue interface {
	// PostedReceives takes receives that have been filled in.
	PostedReceives([]rdma.RecvSlot)
}

// SRQ is a RecvQueue that several QPs share.
type SRQ interface {
	RecvQueue
	Number() rdma.SRQN
	// Unclaimed returns how many receives no message has begun to fill.
	Unclaimed() int
	// Resize moves the queue to another ring, while messages go on arriving.
	Resize(ring Block)
	// Close fails any XRC target that is in the middle of a message to the queue.
	Close()
}

// Change is a QP's next state and attributes.
type Change struct {
	State rdma.State
	Attr  rdma.Attr
	// Path and AltPath are nil unless they change. The QP takes them over.
	Path, AltPath rdma.Address
	Migration     rdma.MigrationState
	// Mask says what was set, since some attributes have an effect when set again.
	Mask rdma.AttrMask
	// NotifyDrained asks for rdma.EventSendQueueDrained.
	NotifyDrained bool
}

// Info is what changes in a QP as it runs.
type Info struct {
	// Path and AltPath are zero if the QP has none.
	Path, AltPath rdma.Path
	Migration     rdma.MigrationState
	Extensions    rdma.Extensions
	// SendPSN and RecvPSN are the next ones to be used.
	SendPSN, RecvPSN rdma.PSN
	// Drained says that every message that has started has completed.
	Drained                              bool
	Requests, Resends, CongestionReports uint64
	RoundTrip                            time.Duration
	RateLimit                            congestion.Rate
}
