package wire

import (
	"encoding/binary"
	"fmt"
	"math/bits"
)

// Cause is why a connection is terminated: a layer (4 bits), an error type (4 bits)
// and a code (RFC 5040 section 4.8).
type Cause uint16 //nolint:errname // like syscall.Errno

// The causes that xroce sends.
//
//nolint:errname // the standard's names
const (
	LocalFailure Cause = 0x00ff

	BadSTag          Cause = 0x0100
	BadBounds        Cause = 0x0101
	BadRights        Cause = 0x0102
	ForeignSTag      Cause = 0x0103
	TOWraps          Cause = 0x0104
	CannotInvalidate Cause = 0x0109

	BadVersion   Cause = 0x0205
	BadOpcode    Cause = 0x0206
	StreamFailed Cause = 0x0207

	TaggedBadSTag     Cause = 0x1100
	TaggedBadBounds   Cause = 0x1101
	TaggedForeignSTag Cause = 0x1102
	TaggedTOWraps     Cause = 0x1103
	TaggedVersion     Cause = 0x1104

	BadQueue        Cause = 0x1201
	NoBuffer        Cause = 0x1202
	BadMSN          Cause = 0x1203
	BadMO           Cause = 0x1204
	TooLong         Cause = 0x1205
	UntaggedVersion Cause = 0x1206

	BadCRC    Cause = 0x2002
	BadMarker Cause = 0x2003
	SmallIRD  Cause = 0x2006
	NoRTR     Cause = 0x2007
)

var causes = map[Cause]string{
	0x0000:            "local failure",
	LocalFailure:      "local failure",
	BadSTag:           "invalid STag",
	BadBounds:         "out of bounds",
	BadRights:         "access rights violated",
	ForeignSTag:       "STag of another stream",
	TOWraps:           "the address wraps",
	CannotInvalidate:  "the STag cannot be invalidated",
	0x01ff:            "protection error",
	BadVersion:        "invalid RDMAP version",
	BadOpcode:         "unexpected opcode",
	StreamFailed:      "malformed message",
	0x0208:            "all streams have failed",
	0x0209:            "the STag cannot be invalidated",
	0x02ff:            "operation error",
	0x1000:            "local failure",
	TaggedBadSTag:     "invalid STag",
	TaggedBadBounds:   "out of bounds",
	TaggedForeignSTag: "STag of another stream",
	TaggedTOWraps:     "the address wraps",
	TaggedVersion:     "invalid DDP version",
	BadQueue:          "invalid queue number",
	NoBuffer:          "no buffer for the message",
	BadMSN:            "MSN out of order",
	BadMO:             "invalid offset in the message",
	TooLong:           "the message is too long for its buffer",
	UntaggedVersion:   "invalid DDP version",
	0x2001:            "the TCP connection was lost",
	BadCRC:            "wrong CRC",
	BadMarker:         "a marker disagrees with the length",
	0x2004:            "invalid MPA request or reply",
	0x2005:            "local failure",
	SmallIRD:          "too small an IRD",
	NoRTR:             "no matching RTR",
}

func (c Cause) Error() string {
	text, ok := causes[c]
	if !ok {
		text = "unknown cause"
	}
	return fmt.Sprintf("%s (layer %d, type %d, code %#02x)", text, uint16(c>>12), uint16(c>>8&0xf), uint8(c))
}

// Protection reports whether the cause is a key, a range or a right that was refused.
func (c Cause) Protection() bool {
	return c>>8 == BadSTag>>8 || c >= TaggedBadSTag && c <= TaggedTOWraps
}

// Local reports whether the cause lies with the sender of the Terminate.
func (c Cause) Local() bool { return c>>8&0xf == 0 && c>>12 < 2 }

const (
	controlLen = 4

	flagLength   = 0x80
	flagHeader   = 0x40
	flagRead     = 0x20
	reversedBits = 0x07
)

// terminateBody quotes what it can of the segment at fault, which may be nil.
func terminateBody(cause Cause, segment []byte) []byte {
	b := binary.BigEndian.AppendUint16(nil, uint16(cause))
	quoted, flags := headerOf(segment), byte(flagLength|flagHeader)
	if quoted == nil {
		return append(b, 0, 0)
	}
	if len(quoted) == untaggedLen && Opcode(quoted[1]&opcodeMask) == ReadRequest && len(segment) >= untaggedLen+ReadLen {
		quoted = segment[:untaggedLen+ReadLen]
		flags |= flagRead
	}
	return append(binary.BigEndian.AppendUint16(append(b, flags, 0), uint16(len(segment))), quoted...)
}

// AppendTerminate appends the whole FPDU of a Terminate.
func (f *Framing) AppendTerminate(b []byte, cause Cause, segment []byte) []byte {
	return f.Append(b, &Header{Opcode: Terminate, Last: true, MSN: 1}, terminateBody(cause, segment))
}

// Termination is what a Terminate says.
type Termination struct {
	Cause Cause
	// Opcode is that of the segment at fault, if Quotes is set. MSN is 0 if it is not known.
	Quotes bool
	Opcode Opcode
	MSN    uint32
	// Reversed marks the layout of Linux's siw, whose bit fields are the wrong way round.
	Reversed bool
}

// ParseTerminate decodes a body, and reports whether it was long enough.
func ParseTerminate(b []byte) (t Termination, ok bool) {
	if len(b) < controlLen {
		return t, false
	}
	t.Cause = Cause(binary.BigEndian.Uint16(b))
	flags, swapped := b[2], Cause(bits.RotateLeft8(b[0], 4))<<8|Cause(b[1])
	if flags&reversedBits != 0 || causes[t.Cause] == "" && causes[swapped] != "" {
		t.Cause, t.Reversed = swapped, true
		flags = bits.Reverse8(flags)
	}
	quoted := headerOf(b[min(controlLen+lengthLen, len(b)):])
	if flags&flagHeader == 0 || quoted == nil {
		return t, true
	}
	t.Quotes, t.Opcode = true, Opcode(quoted[1]&opcodeMask)
	if len(quoted) == untaggedLen && !t.Reversed { // siw puts a READ's length there
		t.MSN = binary.BigEndian.Uint32(quoted[10:])
	}
	return t, true
}
