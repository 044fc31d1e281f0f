// Package wire holds the formats of RoCEv2: its numbers, its opcodes, its
// headers and the invariant CRC.
package wire

import (
	"fmt"
	"math/bits"
	"net"
	"net/netip"

	"github.com/xroce/xroce/bpf/abi"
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
	// VLAN is a 12-bit VLAN ID, or 0 for none.
	VLAN uint16
	// MAC is an Ethernet address.
	MAC [6]byte
)

const (
	// UDPPort is the destination port of every RoCEv2 packet.
	UDPPort = abi.ROCE_PORT
	// DefaultPKey is full membership of the default partition.
	DefaultPKey PKey = 0xffff
	// ManagementQPN is the QP of the connection manager.
	ManagementQPN QPN = 1
	// MulticastQPN is the destination QP of every multicast packet.
	MulticastQPN QPN = abi.MULTICAST_QPN
	// MaxMessage is the length of the longest message.
	MaxMessage = abi.MAX_MESSAGE
)

func (m MAC) String() string { return net.HardwareAddr(m[:]).String() }

// MulticastMAC returns the Ethernet address of an IP multicast group.
func MulticastMAC(group netip.Addr) MAC {
	b := group.As16()
	if group.Is4() {
		return MAC{0x01, 0x00, 0x5e, b[13] & 0x7f, b[14], b[15]}
	}
	return MAC{0x33, 0x33, b[12], b[13], b[14], b[15]}
}

// MTU is a path MTU: the payload bytes of one packet, headers excluded.
type MTU int

// The path MTUs are the powers of two between these.
const (
	MinMTU MTU = 256
	MaxMTU MTU = abi.MAX_PAYLOAD
)

// MaxOverhead is the most that a packet adds to its payload, from the IP header
// to the ICRC: IPv6, UDP, BTH, XRCETH, RETH, immediate and ICRC.
const MaxOverhead = ipv6Len + udpLen + BTHLen + xrcethLen + rethLen + immLen + ICRCLen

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

// MTUFromCode is the inverse of Code.
func MTUFromCode(code uint8) (MTU, error) {
	if code < MinMTU.Code() || code > MaxMTU.Code() {
		return 0, fmt.Errorf("path MTU code %d is not between 1 and 5", code)
	}
	return MinMTU << (code - 1), nil
}

// MTUForLink returns the largest path MTU that fits a link MTU, or 0 if none does.
func MTUForLink(linkMTU int) MTU {
	for m := MaxMTU; m >= MinMTU; m /= 2 {
		if int(m)+MaxOverhead <= linkMTU {
			return m
		}
	}
	return 0
}
