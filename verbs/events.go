package verbs

import (
	"context"
	"errors"
	"os"

	"github.com/xroce/xroce/internal/notify"
	"github.com/xroce/xroce/internal/rdma"
)

// EventType is the kind of an asynchronous event. The values are those of libibverbs.
type EventType uint8

// The events.
const (
	EventCQOverflow       = EventType(rdma.EventCQOverflow)
	EventQPFatal          = EventType(rdma.EventQPFatal)
	EventInvalidRequest   = EventType(rdma.EventInvalidRequest)
	EventAccessError      = EventType(rdma.EventAccessError)
	EventEstablished      = EventType(rdma.EventEstablished)
	EventSendQueueDrained = EventType(rdma.EventSendQueueDrained)
	EventPathMigrated     = EventType(rdma.EventPathMigrated)
	EventDeviceRemoved    = EventType(rdma.EventDeviceRemoved)
	EventPortUp           = EventType(rdma.EventPortUp)
	EventPortDown         = EventType(rdma.EventPortDown)
	EventPKeysChanged     = EventType(rdma.EventPKeysChanged)
	EventSRQLimit         = EventType(rdma.EventSRQLimit)
	EventLastReceive      = EventType(rdma.EventLastReceive)
	EventAddressesChanged = EventType(rdma.EventAddressesChanged)
)

func (t EventType) String() string { return rdma.EventType(t).String() }

// Event is something that no completion reports. At most one object is set.
type Event struct {
	Type EventType
	QP   *QP
	CQ   *CQ
	SRQ  *SRQ
}

// Events holds a device's asynchronous events. One that is still waiting is not
// added twice, and closing an object withdraws its events.
type Events struct{ queue *notify.Queue[Event] }

// FD returns an eventfd that is readable while events wait. A caller may make it
// non-blocking, and may wait by reading from it if Next follows each read.
func (e *Events) FD() int { return e.queue.FD() }

// Next removes the oldest event, if there is one.
func (e *Events) Next() (Event, bool) { return e.queue.Next() }

// Wait is Next that blocks.
func (e *Events) Wait(ctx context.Context) (Event, error) {
	event, err := e.queue.Wait(ctx)
	return event, ownClosed(err)
}

// ownClosed puts ErrClosed in the place of a closed queue's error.
func ownClosed(err error) error {
	if errors.Is(err, os.ErrClosed) {
		return ErrClosed
	}
	return err
}
