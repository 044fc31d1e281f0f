package wire

import (
	"encoding/binary"
	"fmt"

	"github.com/xroce/xroce/internal/rdma"
)

// Opcode is an RDMAP operation (RFC 5040 section 4.2, RFC 7306 section 4.1).
type Opcode uint8

// The opcodes.
const (
	Write Opcode = iota
	ReadRequest
	ReadResponse
	Send
	SendInvalidate
	SendSolicited
	SendSolicitedInvalidate
	Terminate
	Immediate
	ImmediateSolicited
	AtomicRequest
	AtomicResponse
)

// Queue is one of DDP's untagged queues. Each numbers its messages from 1.
type Queue uint8

// The queues.
const (
	SendQueue Queue = iota
	RequestQueue
	TerminateQueue
	AtomicResponseQueue
	// Queues counts them.
	Queues
	tagged = Queues
)

var opcodes = [...]struct {
	name  string
	queue Queue
	// bodyLen is 0 unless every message has that length.
	bodyLen int
}{
	Write:                   {"WRITE", tagged, 0},
	ReadRequest:             {"READ Request", RequestQueue, ReadLen},
	ReadResponse:            {"READ Response", tagged, 0},
	Send:                    {"SEND", SendQueue, 0},
	SendInvalidate:          {"SEND with Invalidate", SendQueue, 0},
	SendSolicited:           {"SEND with SE", SendQueue, 0},
	SendSolicitedInvalidate: {"SEND with SE and Invalidate", SendQueue, 0},
	Terminate:               {"Terminate", TerminateQueue, 0},
	Immediate:               {"Immediate Data", SendQueue, ImmediateLen},
	ImmediateSolicited:      {"Immediate Data with SE", SendQueue, ImmediateLen},
	AtomicRequest:           {"Atomic Request", RequestQueue, AtomicLen},
	AtomicResponse:          {"Atomic Response", AtomicResponseQueue, AtomicResultLen},
}

func (o Opcode) String() string {
	if int(o) >= len(opcodes) {
		return fmt.Sprintf("opcode %#x", uint8(o))
	}
	return opcodes[o].name
}

// Tagged reports whether a known opcode's segments name a place in memory, and not a Queue.
func (o Opcode) Tagged() bool { return o.Queue() == tagged }

// Queue returns that of a known, untagged opcode.
func (o Opcode) Queue() Queue { return opcodes[o].queue }

// Solicited reports whether the opcode asks for a solicited event.
func (o Opcode) Solicited() bool {
	return o == SendSolicited || o == SendSolicitedInvalidate || o == ImmediateSolicited
}

// Invalidates reports whether the header's STag is one to invalidate.
func (o Opcode) Invalidates() bool { return o == SendInvalidate || o == SendSolicitedInvalidate }

func (o Opcode) headerLen() int {
	if o.Tagged() {
		return taggedLen
	}
	return untaggedLen
}

const (
	taggedLen   = 14
	untaggedLen = 18

	flagTagged     = 0x80
	flagLast       = 0x40
	ddpVersion     = 0x01
	ddpVersionMask = 0x03

	rdmapVersion     = 0x40
	rdmapVersionMask = 0xc0
	opcodeMask       = 0x0f
)

// Header is that of a DDP segment, with RDMAP's fields (RFC 5041 section 4).
type Header struct {
	Opcode Opcode
	// Last marks the end of a message.
	Last bool
	// STag and TO are where a tagged segment goes. A SEND may name an STag to invalidate.
	STag rdma.Key
	TO   uint64
	// MSN and MO are an untagged segment's message, and its offset in that.
	MSN, MO uint32
}

func (h *Header) append(b []byte) []byte {
	isTagged := h.Opcode.Tagged()
	b = append(b, bit[uint8](isTagged, flagTagged)|bit[uint8](h.Last, flagLast)|ddpVersion, rdmapVersion|byte(h.Opcode))
	b = binary.BigEndian.AppendUint32(b, uint32(h.STag))
	if isTagged {
		return binary.BigEndian.AppendUint64(b, h.TO)
	}
	b = binary.BigEndian.AppendUint32(b, uint32(h.Opcode.Queue()))
	b = binary.BigEndian.AppendUint32(b, h.MSN)
	return binary.BigEndian.AppendUint32(b, h.MO)
}

// headerOf returns the header of a segment, or nil if it is too short for one.
func headerOf(segment []byte) []byte {
	length := untaggedLen
	if len(segment) > 0 && segment[0]&flagTagged != 0 {
		length = taggedLen
	}
	if len(segment) < length {
		return nil
	}
	return segment[:length]
}

// Parse makes every check that needs no state, and returns the payload. Its errors
// are Causes. A message of a fixed length must be one segment.
func (h *Header) Parse(segment []byte) (payload []byte, err error) {
	b := headerOf(segment)
	if b == nil {
		return nil, StreamFailed
	}
	*h = Header{Opcode: Opcode(b[1] & opcodeMask), Last: b[0]&flagLast != 0, STag: rdma.Key(binary.BigEndian.Uint32(b[2:]))}
	isTagged, payload := len(b) == taggedLen, segment[len(b):]
	switch {
	case b[0]&ddpVersionMask != ddpVersion && isTagged:
		return nil, TaggedVersion
	case b[0]&ddpVersionMask != ddpVersion:
		return nil, UntaggedVersion
	case b[1]&rdmapVersionMask != rdmapVersion:
		return nil, BadVersion
	case int(h.Opcode) >= len(opcodes) || h.Opcode.Tagged() != isTagged:
		return nil, BadOpcode
	case isTagged:
		h.TO = binary.BigEndian.Uint64(b[6:])
		return payload, nil
	}
	h.MSN, h.MO = binary.BigEndian.Uint32(b[10:]), binary.BigEndian.Uint32(b[14:])
	switch fixed := opcodes[h.Opcode].bodyLen; {
	case binary.BigEndian.Uint32(b[6:]) != uint32(h.Opcode.Queue()):
		return nil, BadQueue
	case fixed == 0:
	case h.MO != 0:
		return nil, BadMO
	case len(payload) > fixed:
		return nil, TooLong
	case len(payload) < fixed || !h.Last:
		return nil, StreamFailed
	}
	return payload, nil
}
