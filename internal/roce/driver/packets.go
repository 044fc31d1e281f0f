package driver

import (
	"net/netip"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// A Sender sends packets in batches, and adds what goes before the BTH and after the
// pad. It never blocks or allocates, and is not safe for concurrent use.
type Sender interface {
	// Room returns how many more packets may be queued now.
	Room() int
	// Burst returns how many packets of one QP should leave together. It is asked once.
	Burst() int
	// Window returns how many packets with that much payload a peer's link can hold.
	Window(mtu int) int
	// Next returns the buffer for a packet to a QP, from its BTH on, with stale contents.
	// It has room for the rest of a frame of link.MaxFrame bytes. Room must be positive.
	// Unless Queue follows, the packet is dropped.
	Next(t *wire.Template, dest wire.QPN) []byte
	// Uncouple keeps the next packet out of the last one's train, on a wire.
	Uncouple()
	// Queue adds the first n bytes of that buffer to the batch.
	Queue(n int)
	// Flush, Drained and Close are as in link.Link.
	Flush() bool
	Drained() bool
	Close() error
}

// A PacketLink is a Sender whose peers' packets come to this process, and not to a hook.
type PacketLink interface {
	Sender
	// Receive hands over a batch of what has arrived, and reports whether there was any.
	Receive(to Receiver) bool
	// Pending reports whether anything has arrived. It may always say no, if Arm rings
	// for what is there already.
	Pending() bool
	// Arm says whether arrivals should ring the doorbell, as engine.Source's does.
	Arm(on bool) (changed bool)
	engine.Doorbell
	// SetMulticast says whether any of the context's QPs is in a group. It may run beside
	// the other methods.
	SetMulticast(on bool) error
}

// An Inlet has the packets that a hook has left to this process. The hook rings the
// context's doorbell for them.
type Inlet interface {
	// Receive hands over a batch of what has arrived, and reports whether there was any.
	Receive(to Receiver, now mono.Time) bool
	// Pending reports whether anything has arrived, or is about to.
	Pending() bool
	Close() error
}

// A SharedLink reaches the device's own contexts, each of which takes packets at its own pace.
type SharedLink interface {
	PacketLink
	// PausedUntil returns when to ask again, or 0 if a burst to the QP may start. That is
	// lost if the QP's context has stopped or is gone.
	PausedUntil(dest wire.QPN, now mono.Time) mono.Time
	// Reaches reports whether the QP's context is taking packets. Only a reliable
	// service may leave a context that is suspect, since its packets are then reordered.
	Reaches(dest wire.QPN, reliable bool) bool
	// Suspect says that packets to the QP go unanswered.
	Suspect(dest wire.QPN)
}

// A Receiver is the responder of a context.
type Receiver interface {
	// Deliver checks a train's packets and carries them out. It keeps nothing of the train,
	// and trusts none of its bytes, which may even change meanwhile.
	Deliver(train *Train)
	// Corrupt counts a packet with the wrong ICRC.
	Corrupt()
}

// A Train is packets of one sender, laid end to end from their BTHs on.
type Train struct {
	// Source and Dest are of one family. IPv4 addresses are unmapped, and zones stripped.
	Source, Dest           netip.Addr
	TrafficClass, HopLimit uint8
	FlowLabel              uint32
	SourcePort             uint16

	Bytes []byte
	// Stride is the length of each packet but the last, which may be shorter.
	Stride int
	// Trailer is how much of that follows the pad: an ICRC that has been checked, or nothing.
	Trailer int

	// Local is set if the sender is the context Caller of this device, and used no network.
	Local  bool
	Caller maps.Slot
}

// Envelope returns as much of the packets' envelope as the train has.
func (t *Train) Envelope() wire.Envelope {
	return wire.Envelope{
		Source: t.Source, Dest: t.Dest, TrafficClass: t.TrafficClass, HopLimit: t.HopLimit, FlowLabel: t.FlowLabel,
		SourcePort: t.SourcePort,
	}
}
