package wire

import (
	"time"

	"github.com/xroce/xroce/bpf/abi"
)

// Syndrome is the first byte of an AETH (IBA 9.7.5.2): what a response says of its request.
type Syndrome uint8

// The syndromes. Ack carries no credit information; RNR takes a timer code.
const (
	Ack               Syndrome = abi.SYNDROME_ACK
	RNR               Syndrome = abi.SYNDROME_RNR
	NakSequence       Syndrome = abi.SYNDROME_SEQUENCE
	NakInvalidRequest Syndrome = abi.SYNDROME_INVALID_REQUEST
	NakAccess         Syndrome = abi.SYNDROME_ACCESS
	NakOperation      Syndrome = abi.SYNDROME_OPERATION
	NakInvalidXRC     Syndrome = abi.SYNDROME_INVALID_XRC
)

// IsAck reports whether s is a positive acknowledgement.
func (s Syndrome) IsAck() bool { return s <= Ack }

// IsRNR reports whether s says that the receiver is not ready.
func (s Syndrome) IsRNR() bool { return s&^0x1f == RNR }

// Credits returns how many receives an ACK says are posted, if it says (IBA 9.7.7.2).
func (s Syndrome) Credits() (count uint32, known bool) {
	if s >= Ack {
		return 0, false
	}
	return halfOctaves(uint8(s)), true
}

// RNRDelay returns how long an RNR NAK asks the requester to wait (IBA 9.7.5.2.8).
func (s Syndrome) RNRDelay() time.Duration {
	code := uint8(s & 0x1f)
	if code == 0 {
		code = 32
	}
	return time.Duration(halfOctaves(code)) * 10 * time.Microsecond
}

// halfOctaves decodes the scale of credits and RNR timers: 0, 1, 2, 3, 4, 6, 8, 12...
func halfOctaves(code uint8) uint32 {
	if code < 2 {
		return uint32(code)
	}
	return uint32(2+code&1) << (code/2 - 1)
}
