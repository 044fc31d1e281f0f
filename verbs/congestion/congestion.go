// Package congestion decides how fast a QP may send. It holds the controllers
// that xroce ships, and the interface through which a program supplies its own.
package congestion

import "time"

// Rate is in bits per second, headers included. 0 means no limit.
type Rate uint64

// Limits is what a controller allows.
type Limits struct {
	// Window is how many packets may be in flight, READ responses included. 0 means
	// as many as the peer's link holds. More than that is granted only on a long path or
	// with a Rate, and never more than Flow.MaxWindow.
	Window int
	// Rate paces packets. It also applies to READ responses that the QP sends, and
	// is the only limit on UC and UD, which get no ACKs.
	Rate Rate
	// RequestsOnly exempts READ responses from Rate. Set it if Rate comes from round
	// trips: pacing responses lengthens the peer's, and two ends would starve each other.
	RequestsOnly bool
}

// Flow describes the QP that a controller is made for.
type Flow struct {
	// PacketBytes is the size on the wire of a full packet.
	PacketBytes int
	MaxWindow   int
}

// Ack reports packets that have newly been acknowledged or answered.
type Ack struct {
	// Packets is 0 only for a QP with several paths, when a READ has arrived ahead of its turn.
	Packets int
	// RoundTrip is that of the newest of them, or 0 if it had been resent.
	RoundTrip time.Duration
	// InFlight is how many packets were in flight before this ACK.
	InFlight int
}

// A Controller governs one QP. Its methods run on the data path, one at a time,
// and must not block or allocate. now is the time since an arbitrary origin.
type Controller interface {
	// Limits is asked before each burst of packets.
	Limits(now time.Duration) Limits
	// Sent follows each burst.
	Sent(now time.Duration, bytes int)
	Acked(now time.Duration, ack Ack)
	// Notified reports a CNP or, for READs, a response that was marked.
	Notified(now time.Duration)
	// Lost reports a lost packet, or all that are resent by going back N, and whether
	// finding that out took a timeout.
	Lost(now time.Duration, timedOut bool)
}

// An Algorithm makes a controller for each QP. If it returns nil, the QP has no
// congestion control and its packets do not claim to be ECN-capable.
type Algorithm func(Flow) Controller

// None is the Algorithm that controls nothing.
func None(Flow) Controller { return nil }
