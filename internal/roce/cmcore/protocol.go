// Package cmcore is the connection manager of one device: its port spaces and
// the standard's state machines (IBA 12.9.7). Commands, messages and the time go in;
// messages, events and the next deadline come out. It has no sockets, goroutines or
// clock.
package cmcore

import (
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/mad"
)

// A Handle names one of a client's IDs. The client picks odd ones for those that
// it binds, and the Manager picks even ones for requests that arrive.
type Handle uint64

// Op is what a Command does.
type Op uint8

// The operations.
const (
	// Bind makes an ID and gives it a port.
	Bind Op = iota + 1
	Listen
	// Connect sends a REQ or, if the Offer's transport is UD, a SIDR_REQ.
	Connect
	Accept
	Reject
	// Establish sends the RTU at the active end, and stands in for it at the passive.
	Establish
	Disconnect
	// Close forgets an ID, and ends whatever it was doing.
	Close
	// Restore makes an ID of a connection that an earlier Manager established.
	Restore
)

// Binding is a claim to a port.
type Binding struct {
	Space mad.PortSpace
	// Addr's port is 0 for any free one. A loopback address stands for every
	// address of its family, for peers on this host alone.
	Addr netip.AddrPort
	// V6Only keeps IPv4 from [::].
	V6Only bool `json:",omitzero"`
	// Reuse shares the port with the same user's IDs that also set it, until one listens.
	Reuse bool `json:",omitzero"`
	// Datagram makes a listener take SIDR requests in place of connections.
	Datagram bool `json:",omitzero"`
}

// Command is a client's request. Nothing in it is trusted.
type Command struct {
	Op      Op
	ID      Handle
	Binding Binding `json:",omitzero"`
	Backlog int     `json:",omitzero"`
	// Local and Peer are for Connect.
	Local   netip.Addr     `json:",omitzero"`
	Peer    netip.AddrPort `json:",omitzero"`
	Offer   mad.Offer      `json:",omitzero"`
	Reason  mad.Reason     `json:",omitzero"`
	Private []byte         `json:",omitzero"`
	Memo    Memo           `json:",omitzero"`
}

// EventType is the kind of an Event.
type EventType uint8

// The events.
const (
	// Requested brings a new ID, with a REQ or SIDR_REQ to accept or reject.
	Requested EventType = iota + 1
	// Replied brings the REP or the SIDR_REP.
	Replied
	Established
	// Unconfirmed says that the RTU is late. If data has arrived, Establish.
	Unconfirmed
	Rejected
	// Unreachable says that the peer did not answer.
	Unreachable
	// Failed brings the Error of a command that nobody waited for.
	Failed
	Disconnected
	TimeWaitOver
)

// Event is news for a client.
type Event struct {
	Type        EventType
	ID          Handle
	Listener    Handle         `json:",omitzero"`
	Local, Peer netip.AddrPort `json:",omitzero"`
	// Offer is the peer's, with the Terms of the connection.
	Offer   mad.Offer  `json:",omitzero"`
	Reason  mad.Reason `json:",omitzero"`
	Status  mad.Status `json:",omitzero"`
	Private []byte     `json:",omitzero"`
	Err     *Error     `json:",omitzero"`
	// Memo comes with Requested and Replied.
	Memo Memo `json:",omitzero"`
}

// An Error is an error that keeps its errno on the way to another process.
type Error struct {
	Errno unix.Errno
	Text  string
}

// Errorf returns an Error.
func Errorf(errno unix.Errno, format string, args ...any) *Error {
	return &Error{errno, fmt.Sprintf(format, args...)}
}

func (f *Error) Error() string { return f.Text }

func (f *Error) Unwrap() error { return f.Errno }

// CheckPrivate refuses private data that a message has no room for.
func CheckPrivate(kind mad.Kind, private []byte) *Error {
	room := kind.PrivateLen()
	if kind == mad.REQ || kind == mad.SIDRREQ {
		room -= mad.IPHeaderLen
	}
	if len(private) > room {
		return Errorf(unix.EINVAL, "%d bytes of private data do not fit a %s, which holds %d; send the rest once connected", len(private), kind, room)
	}
	return nil
}
