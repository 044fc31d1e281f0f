// Package wire holds the formats of RoCEv2: its numbers, its opcodes, its
// headers and the invariant CRC.
//
// Here and elsewhere, IBA is volume 1 of the InfiniBand Architecture Specification,
// release 1.4, and RoCEv2 its Annex A17.
package wire

import (
	"fmt"
	"net"
	"net/netip"

	"github.com/xroce/xroce/bpf/abi"
	"github.com/xroce/xroce/internal/rdma"
)

type (
	// PSN is rdma's, as are the next six.
	PSN = rdma.PSN
	// QPN numbers a QP.
	QPN = rdma.QPN
	// SRQN numbers an XRC SRQ.
	SRQN = rdma.SRQN
	// Key is an L_Key or an R_Key.
	Key = rdma.Key
	// QKey guards a UD QP.
	QKey = rdma.QKey
	// PKey names a partition.
	PKey = rdma.PKey
	// MTU is a path MTU.
	MTU = rdma.MTU
)

// Their bounds.
const (
	MaxPSN     = rdma.MaxPSN
	MinMTU     = rdma.MinMTU
	MaxMTU     = rdma.MaxMTU
	MaxMessage = rdma.MaxMessage
)

// The responder has the same. An index other than 0 does not compile.
var _ = [1]struct{}{}[uint64(MaxPSN^abi.PSN_MASK)|uint64(MaxMTU^abi.MAX_PAYLOAD)|(MaxMessage^abi.MAX_MESSAGE)|(GRHLen^abi.GRH_LEN)|
	uint64(FlushGlobal^abi.FLUSH_GLOBAL)|uint64(FlushPersistent^abi.FLUSH_PERSISTENT)|uint64(FlushWholeRegion^abi.FLUSH_WHOLE_REGION)]

type (
	// VLAN is a 12-bit VLAN ID, or 0 for none.
	VLAN uint16
	// MAC is an Ethernet address.
	MAC [6]byte
)

const (
	// UDPPort is the destination port of every RoCEv2 packet.
	UDPPort = abi.ROCE_PORT
	// DefaultPKey is full membership of the default partition (IBA 10.9.1.2).
	DefaultPKey PKey = 0xffff
	// ManagementQPN is the QP of the connection manager.
	ManagementQPN QPN = 1
	// MulticastQPN is the destination QP of every multicast packet.
	MulticastQPN QPN = abi.MULTICAST_QPN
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

// MaxOverhead is the most that a packet adds to its payload, from the IP header
// to the ICRC: IPv6, UDP, BTH, XRCETH, RETH, immediate and ICRC.
const MaxOverhead = ipv6Len + udpLen + BTHLen + xrcethLen + rethLen + immLen + ICRCLen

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
