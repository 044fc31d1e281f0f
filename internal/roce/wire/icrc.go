package wire

import "hash/crc32"

// icrcSeed is the CRC of the eight 0xFF bytes that stand in for InfiniBand's
// local route header.
const icrcSeed = 0x2144df1c

// ICRC returns the invariant CRC of a packet, given from its IP header through
// its pad. The fields that routers may change count as ones (RoCEv2 A17.3.3):
// they are set in place for one pass over the bytes, and then put back.
func ICRC(packet []byte) uint32 {
	ipLen, head, next := ipv4Len, uint64(0x00ff0000_00000000), uint32(0xff00ffff)
	if packet[0]>>4 == 6 {
		ipLen, head, next = ipv6Len, 0x0fffffff_000000ff, 0
	}
	// From the UDP checksum to the BTH's congestion bits.
	const transport = 0xffff0000_0000ff00
	udpChecksum := packet[ipLen+6:]

	oldHead, oldNext, oldTransport := be.Uint64(packet), be.Uint32(packet[8:]), be.Uint64(udpChecksum)
	be.PutUint64(packet, oldHead|head)
	be.PutUint32(packet[8:], oldNext|next)
	be.PutUint64(udpChecksum, oldTransport|transport)
	crc := crc32.Update(icrcSeed, crc32.IEEETable, packet)
	be.PutUint64(packet, oldHead)
	be.PutUint32(packet[8:], oldNext)
	be.PutUint64(udpChecksum, oldTransport)
	return crc
}
