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

// feed is the reading end of a queue of events.
type feed[T comparable] struct{ queue *notify.Queue[T] }

// FD returns an eventfd that is readable while events wait. A caller may make it
// non-blocking, and may wait by reading from it if Next follows each read.
func (f *feed[T]) FD() int { return f.queue.FD() }

// Next removes the oldest event, if there is one.
func (f *feed[T]) Next() (T, bool) { return f.queue.Next() }

// Wait is Next that blocks.
func (f *feed[T]) Wait(ctx context.Context) (T, error) {
	event, err := f.queue.Wait(ctx)
	if errors.Is(err, os.ErrClosed) {
		err = ErrClosed
	}
	return event, err
}

// Events holds a device's asynchronous events. One that is still waiting is not
// added twice, and closing an object withdraws its events.
type Events struct{ feed[Event] }
