package wire

import "hash/crc32"

// icrcSeed is the CRC of the eight 0xFF bytes that stand in for InfiniBand's
// local route header.
const icrcSeed = 0x2144df1c

// variantBits returns the bits that routers may change (RoCEv2 A17.3.3) in the first 8 and the
// next 4 bytes of an IP header, and that header's length. The UDP checksum is such too.
func variantBits(ip []byte) (head uint64, next uint32, ipLen int) {
	if ip[0]>>4 == 6 {
		return 0x0fffffff_000000ff, 0, ipv6Len
	}
	return 0x00ff0000_00000000, 0xff00ffff, ipv4Len
}

// setVariant sets those bits of the IP and UDP headers.
func setVariant(network []byte) {
	head, next, ipLen := variantBits(network)
	be.PutUint64(network, be.Uint64(network)|head)
	be.PutUint32(network[8:], be.Uint32(network[8:])|next)
	be.PutUint16(network[ipLen+6:], 0xffff)
}

// ICRC returns the invariant CRC of a packet, given from its IP header through
// its pad. The variant fields count as ones: they are set in place for one pass
// over the bytes, and then put back.
func ICRC(packet []byte) uint32 {
	head, next, ipLen := variantBits(packet)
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
