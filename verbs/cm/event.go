package cm

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/verbs"
)

// EventType is the kind of an Event. The values are those of librdmacm.
type EventType uint8

// The events.
const (
	EventAddrResolved   EventType = 0
	EventAddrError      EventType = 1
	EventRouteResolved  EventType = 2
	EventConnectRequest EventType = 4
	// EventConnectResponse comes only to an ID without a QP, which then calls Establish.
	EventConnectResponse EventType = 5
	EventConnectError    EventType = 6
	EventUnreachable     EventType = 7
	EventRejected        EventType = 8
	EventEstablished     EventType = 9
	EventDisconnected    EventType = 10
	EventDeviceRemoval   EventType = 11
	EventMulticastJoin   EventType = 12
	EventMulticastError  EventType = 13
	EventTimeWaitExit    EventType = 15
	// EventUser comes from ID.Raise.
	EventUser EventType = 18
)

var eventNames = map[EventType]string{
	EventAddrResolved:    "address resolved",
	EventAddrError:       "address error",
	EventRouteResolved:   "route resolved",
	EventConnectRequest:  "connect request",
	EventConnectResponse: "connect response",
	EventConnectError:    "connect error",
	EventUnreachable:     "unreachable",
	EventRejected:        "rejected",
	EventEstablished:     "established",
	EventDisconnected:    "disconnected",
	EventDeviceRemoval:   "device removed",
	EventMulticastJoin:   "multicast joined",
	EventMulticastError:  "multicast error",
	EventTimeWaitExit:    "time-wait over",
	EventUser:            "the program's own",
}

func (t EventType) String() string { return eventNames[t] }

// Event is news of an ID. It needs no acknowledgement.
type Event struct {
	Type EventType
	// ID is new in an EventConnectRequest: it has the Listener's channel and
	// options, and the program must close it.
	ID, Listener *ID
	// Err is set in the events that report a failure.
	Err error
	// Params is what the peer sent. Its two depths are swapped to this end's
	// view, so that a request's Params suit Accept.
	Params Params
	// Path leads, with Params.QPN and Params.QKey, to a UD peer or a multicast group.
	Path verbs.Path
	// Note is set in an EventUser.
	Note Note

	news cmcore.Event
}

// A Note is what a program tells its own event loop. The fields are its to define.
type Note struct {
	Kind, Status int
	Argument     uint64
}

// Raise puts an EventUser behind the ID's other events.
func (id *ID) Raise(note Note) { id.raise(&Event{Type: EventUser, Note: note}) }

// Status returns librdmacm's status: 0, a reject reason, a SIDR status or a negative errno.
func (e *Event) Status() int {
	var errno unix.Errno
	switch {
	case e.Err == nil || e.Type == EventDeviceRemoval:
		return 0
	case e.news.Status != 0:
		return int(e.news.Status)
	case e.Type == EventRejected && e.ID.host.iwarp == nil:
		return int(e.news.Reason)
	case errors.As(e.Err, &errno):
		return -int(errno)
	default:
		return -int(unix.EINVAL)
	}
}

func newEvent(id *ID, news cmcore.Event) *Event {
	e := &Event{ID: id, Params: paramsOf(news.Offer, news.Private), news: news}
	switch news.Type {
	case cmcore.Requested:
		e.Type = EventConnectRequest
	case cmcore.Replied:
		e.Type = EventConnectResponse
	case cmcore.Established:
		e.Type = EventEstablished
	case cmcore.Rejected:
		e.Type, e.Err = EventRejected, &RejectedError{news.Reason, news.Private}
		if news.Status != mad.SIDRSuccess {
			e.Type = EventUnreachable
		}
	case cmcore.Unreachable:
		e.Type = EventUnreachable
		e.Err = fail(unix.ETIMEDOUT, "the peer does not answer; check that it has a RoCEv2 device, and that UDP port 4791 is open both ways")
	case cmcore.Disconnected:
		e.Type = EventDisconnected
	case cmcore.TimeWaitOver:
		e.Type = EventTimeWaitExit
	default:
		e.Type = EventConnectError
	}
	if news.Err != nil {
		e.Err = news.Err
	}
	return e
}

// settle brings the ID and its QP up to date with an event that the program is
// about to see. As in librdmacm, a connection advances only as its events are read.
func (e *Event) settle() *Event {
	id := e.ID
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.state == closed {
		return e
	}
	switch e.Type {
	case EventConnectResponse:
		id.takeReply(e)
	case EventEstablished:
		id.state = connected
	case EventRejected, EventUnreachable, EventConnectError:
		id.state = failed
		id.stopQP()
	case EventMulticastJoin:
		id.attachGroup(e)
	default:
	}
	return e
}
