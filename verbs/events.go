package verbs

import (
	"context"
	"errors"
	"os"
	"slices"

	"github.com/xroce/xroce/internal/notify"
	"github.com/xroce/xroce/internal/roce/driver"
)

// EventType is the kind of an asynchronous event. The values are those of libibverbs.
type EventType uint8

// The events.
const (
	EventCQOverflow       EventType = 0
	EventQPFatal          EventType = 1
	EventInvalidRequest   EventType = 2
	EventAccessError      EventType = 3
	EventEstablished      EventType = 4
	EventSendQueueDrained EventType = 5
	EventPathMigrated     EventType = 6
	EventDeviceRemoved    EventType = 8
	EventPortUp           EventType = 9
	EventPortDown         EventType = 10
	EventPKeysChanged     EventType = 12
	EventSRQLimit         EventType = 15
	EventLastReceive      EventType = 16
	EventAddressesChanged EventType = 18
)

var eventNames = map[EventType]string{
	EventCQOverflow:       "CQ overflowed",
	EventQPFatal:          "QP failed",
	EventInvalidRequest:   "QP got an invalid request",
	EventAccessError:      "QP got a request that breaks its access rules",
	EventEstablished:      "QP got its first request",
	EventSendQueueDrained: "send queue drained",
	EventPathMigrated:     "QP moved to its alternate path",
	EventDeviceRemoved:    "device removed",
	EventPortUp:           "port up",
	EventPortDown:         "port down",
	EventPKeysChanged:     "P_Key table changed",
	EventSRQLimit:         "SRQ fell below its limit",
	EventLastReceive:      "QP will take no more receives from its SRQ",
	EventAddressesChanged: "GID table changed",
}

func (t EventType) String() string { return eventNames[t] }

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

func (qp *QP) raise(t EventType) { qp.dev.events.queue.Add(Event{Type: t, QP: qp}) }

// watcher keeps the driver's callbacks out of Device's public methods.
type watcher struct{ *Device }

func (w watcher) PortChanged(port driver.Port) {
	if w.enter() != nil {
		return
	}
	defer w.leave()
	raiseIf := func(changed bool, t EventType) {
		if changed {
			w.events.queue.Add(Event{Type: t})
		}
	}
	raiseIf(port.Up && !w.port.Up, EventPortUp)
	raiseIf(!port.Up && w.port.Up, EventPortDown)
	raiseIf(!slices.Equal(port.Addresses, w.port.Addresses), EventAddressesChanged)
	raiseIf(!slices.Equal(port.PKeys, w.port.PKeys), EventPKeysChanged)
	w.setPort(port)
}

func (w watcher) RouteChanged(route driver.Route) {
	if w.enter() != nil {
		return
	}
	defer w.leave()
	w.routes.update(route)
}

var errRemoved = errorf(ErrClosed, "the device has been detached from its interface")

func (w watcher) Removed() {
	if w.enter() != nil {
		return
	}
	defer w.leave()
	w.removed = true
	w.events.queue.Add(Event{Type: EventDeviceRemoved})
	for qp := range w.qps.all {
		qp.fail(errRemoved)
	}
}
