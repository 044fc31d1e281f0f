package maps

import (
	"fmt"
	"strings"

	"github.com/xroce/xroce/internal/roce/wire"
)

var faultText = map[uint8]string{
	FaultOpcode:        "the peer sent an unknown opcode, or one out of order",
	FaultDisabled:      "the peer used an operation that the QP's access flags do not allow",
	FaultLength:        "the peer sent a payload of the wrong length; the two ends' path MTUs may differ",
	FaultMisaligned:    "the peer's atomic was not aligned to 8 bytes",
	FaultTooManyReads:  "the peer has more READs and atomics outstanding than the QP's MaxPeerReads",
	FaultSendTooLong:   "the peer's SEND was longer than the receive",
	FaultUnknownKey:    "the peer's R_Key{key} names no memory that this QP can reach",
	FaultRights:        "the peer's R_Key{key} does not allow the operation",
	FaultRange:         "the peer's request lay outside the range of its R_Key{key}",
	FaultBadReceive:    "a receive named memory that is not registered for local writes",
	FaultBadInvalidate: "the peer tried to invalidate a key that is not a type 2 window of this QP",
	FaultBadSRQ:        "the peer named an SRQ that is not in the QP's XRC domain",
}

// DescribeFault says in words why a responder stopped. A key of 0 is left out.
func DescribeFault(fault uint8, key wire.Key) string {
	name := ""
	if key != 0 {
		name = fmt.Sprintf(" %#x", uint32(key))
	}
	return strings.Replace(faultText[fault], "{key}", name, 1)
}
