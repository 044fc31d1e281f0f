// Package mad is the format of the connection manager's messages: management
// datagrams of class 7, which travel from QP1 to QP1 (IBA 12.6, RoCEv2 A17.6.1).
package mad

import (
	"fmt"
	"net/netip"

	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// Size is the length of every message.
	Size = 256
	// QKey is that of QP1 (IBA 9.6.1.5.1).
	QKey wire.QKey = 0x80010000
)

// Kind is a message's attribute ID (IBA 16.7.3).
type Kind uint16

// The messages, by the standard's names.
const (
	REQ Kind = 0x10 + iota
	MRA
	REJ
	REP
	RTU
	DREQ
	DREP
	SIDRREQ
	SIDRREP
	LAP
	APR
)

func (k Kind) known() bool { return k >= REQ && k <= APR }

func (k Kind) String() string {
	if !k.known() {
		return fmt.Sprintf("attribute %#x", uint16(k))
	}
	return [...]string{"REQ", "MRA", "REJ", "REP", "RTU", "DREQ", "DREP", "SIDR_REQ", "SIDR_REP", "LAP", "APR"}[k-REQ]
}

// PrivateLen returns how many bytes of private data a known kind carries.
func (k Kind) PrivateLen() int {
	return [...]int{92, 222, 148, 196, 224, 220, 224, 216, 136, 168, 148}[k-REQ]
}

type (
	// CommID is one end's name for a connection, or the ID of a SIDR request.
	CommID uint32
	// GUID names a device.
	GUID uint64
)

// Subject says which message an MRA or a REJ answers.
type Subject uint8

// The subjects.
const (
	AboutREQ Subject = iota
	AboutREP
	AboutOther
)

// Transport is the service that a REQ asks for.
type Transport uint8

// The transports. RD is never served. UD is not on the wire, and stands for SIDR.
const (
	RC Transport = iota
	UC
	RD
	XRC
	UD
)

// ECE is the offer of enhanced connection establishment: options whose meaning
// a vendor defines. The zero value offers nothing.
type ECE struct {
	// Vendor has 24 bits.
	Vendor, Options uint32
}

// Offer is what an end says of its QP in a REQ, REP or SIDR_REP.
type Offer struct {
	QPN  wire.QPN  `json:",omitzero"`
	QKey wire.QKey `json:",omitzero"`
	// PSN is the first that the sender expects to receive (IBA 12.7.31).
	PSN wire.PSN `json:",omitzero"`
	// The READs and atomics that the sender serves and issues at once.
	ResponderResources, InitiatorDepth uint8 `json:",omitzero"`
	// RNRRetries is for the recipient's QP.
	RNRRetries       uint8 `json:",omitzero"`
	FlowControl, SRQ bool  `json:",omitzero"`
	ECE              ECE   `json:",omitzero"`
	Terms            `json:",omitzero"`
}

// Terms is the part of an Offer that only a REQ has, and that binds both ends.
type Terms struct {
	Transport                            Transport `json:",omitzero"`
	MTU                                  wire.MTU  `json:",omitzero"`
	PKey                                 wire.PKey `json:",omitzero"`
	FlowLabel                            uint32    `json:",omitzero"`
	TrafficClass, HopLimit, ServiceLevel uint8     `json:",omitzero"`
	Retries, ACKTimeout                  uint8     `json:",omitzero"`
}

// Message is a message of any Kind, which uses some of the fields. "Local" is the
// sender. A timeout is 4.096 µs times 2 to that power.
type Message struct {
	Kind              Kind
	Transaction       uint64
	LocalID, RemoteID CommID
	Service           Service
	GUID              GUID
	// Offer.QPN is the recipient's in a DREQ.
	Offer
	// EECN takes the place of QPN in the REP of an XRC target.
	EECN wire.QPN

	LocalGID, RemoteGID netip.Addr
	// How long each end takes to answer, and how often either may resend.
	LocalTimeout, RemoteTimeout, MaxResends uint8
	// ACKDelay is in a REP, and ServiceTimeout in an MRA.
	ACKDelay, ServiceTimeout uint8

	Subject Subject
	Reason  Reason
	// Status is in a SIDR_REP or an APR.
	Status Status
	// Info explains a Reason or a Status in up to 72 bytes.
	Info []byte
	// Private is padded with zeros to Kind.PrivateLen.
	Private []byte
}
