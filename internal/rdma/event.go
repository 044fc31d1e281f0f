package rdma

import "maps"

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

// EventTypes yields every type.
var EventTypes = maps.Keys(eventNames)
