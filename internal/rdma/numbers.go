// Package rdma holds what every transport shares: the vocabulary of verbs, the key
// table, and the work and completion queues. Package verbs fills the queues, and a
// provider carries out their work.
//
// Nothing here locks. A device's engine has one lock for all that is made from it.
package rdma

import (
	"crypto/rand"
	"encoding/binary"
	"math/bits"
	"time"
)

type (
	// QPN is the 24-bit number of a queue pair.
	QPN uint32
	// SRQN is the 24-bit number of an XRC shared receive queue.
	SRQN uint32
	// Key names a memory region or window, as an L_Key or an R_Key.
	Key uint32
	// QKey guards a UD queue pair.
	QKey uint32
	// PKey names a partition. Its top bit marks a full member.
	PKey uint16
	// DomainID tells a device's PDs and XRC domains apart.
	DomainID uint32
)

const (
	// MaxQPN is the largest QP number.
	MaxQPN QPN = 1<<24 - 1
	// MaxMessage is the length of the longest message.
	MaxMessage = 1 << 31
	// GRHLen is the room for the IP header at the start of a UD receive buffer.
	GRHLen = 40
)

// The limits of the queues.
const (
	MaxInline     = 1024
	MaxBuffers    = 32
	MaxQueueDepth = 1 << 16
	MaxCQDepth    = 1 << 22
)

// MTU is a path MTU: the payload bytes of one packet, headers excluded.
type MTU int

// The path MTUs are the powers of two between these.
const (
	MinMTU MTU = 256
	MaxMTU MTU = 4096
)

// Valid reports whether m is one of the five path MTUs.
func (m MTU) Valid() bool { return m >= MinMTU && m <= MaxMTU && m&(m-1) == 0 }

// Code returns the standard's encoding of a valid m, from 1 to 5.
func (m MTU) Code() uint8 { return uint8(bits.Len(uint(m / MinMTU))) }

// Packets returns how many packets carry a message of the given length.
func (m MTU) Packets(length uint32) uint32 {
	if length == 0 {
		return 1
	}
	return (length-1)>>bits.TrailingZeros(uint(m)) + 1
}

// Timeout decodes the exponent in which ACK and CM timeouts are given.
func Timeout(code uint8) time.Duration { return 4096 * time.Nanosecond << code }

// Random returns bits that a peer cannot predict.
func Random() uint32 {
	var b [4]byte
	_, _ = rand.Read(b[:]) // never fails
	return binary.NativeEndian.Uint32(b[:])
}
