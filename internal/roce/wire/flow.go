package wire

import (
	"encoding/binary"
	"hash/crc32"
	"math/bits"
	"net/netip"
	"sync"

	"github.com/xroce/xroce/bpf/abi"
)

// A Flow makes and checks the ICRCs of packets whose IP and UDP headers are the kernel's.
// It knows all that the ICRC covers of those but the IPv4 ID. It is not safe for
// concurrent use.
type Flow struct {
	source, dest netip.Addr
	sourcePort   uint16
	template     Template
	// headers is the CRC as far as the BTH of a packet of size bytes, with ID 0.
	headers uint32
	size    int
}

// Set names the ends, which are of one family.
func (f *Flow) Set(source, dest netip.Addr, sourcePort uint16) {
	if source == f.source && dest == f.dest && sourcePort == f.sourcePort {
		return
	}
	envelope := Envelope{Source: source, Dest: dest, SourcePort: sourcePort}
	*f = Flow{source: source, dest: dest, sourcePort: sourcePort, template: envelope.Template()}
	setVariant(f.template.Network())
}

// ICRC returns that of a packet, given from its BTH through its pad. The packet must be
// writable, though it is unchanged on return. IPv6 has no ID.
func (f *Flow) ICRC(packet []byte, id uint16) uint32 {
	if len(packet) != f.size {
		f.size = len(packet)
		network := f.template.Network()
		putLengths(network, f.size, f.template.ipv6)
		f.headers = crc32.Update(icrcSeed, crc32.IEEETable, network)
	}
	crc := f.headers
	if !f.template.ipv6 {
		crc ^= idTerms[0][id>>8] ^ idTerms[1][id&0xff]
	}
	congestion := packet[4]
	packet[4] = 0xff
	crc = crc32.Update(crc, crc32.IEEETable, packet)
	packet[4] = congestion
	return crc
}

// Check reports whether a packet, given through its ICRC, is intact, and which ID it had.
//
// A socket does not show the ID. If it is not the likely one, the difference between the
// two CRCs gives it, as a CRC is linear. That uses up 16 of the 32 bits of the check.
func (f *Flow) Check(packet []byte, likely uint16) (id uint16, ok bool) {
	size := len(packet) - ICRCLen
	if size < BTHLen || size%4 != 0 || size > abi.MAX_DATAGRAM {
		return likely, false
	}
	difference := f.ICRC(packet[:size], likely) ^ binary.LittleEndian.Uint32(packet[size:])
	if difference == 0 || f.template.ipv6 {
		return likely, difference == 0
	}
	// This is how the word with the ID and the fragment's fields differs.
	word := multiply(difference, rewinds()[(afterID+size)/4])
	return likely ^ bits.ReverseBytes16(uint16(word)), word>>16 == 0
}

// afterID is the length of the headers from the ID to the BTH.
const afterID = ipv4Len - 4 + udpLen

// Polynomials are as in a CRC register: x^0 is the top bit.
const one = 1 << 31

func timesX(a uint32) uint32 { return a>>1 ^ crc32.IEEE&-(a&1) }

func overX(a uint32) uint32 { return (a^crc32.IEEE&-(a>>31))<<1 | a>>31 }

func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a <<= 1 {
		product ^= b & -(a >> 31)
		b = timesX(b)
	}
	return product
}

// idTerms has what each byte of the ID adds to the CRC of the headers.
var idTerms = func() (terms [2][256]uint32) {
	for at := range terms {
		shift := uint32(one)
		for range 8 * (afterID - at) {
			shift = timesX(shift)
		}
		for value := range terms[at] {
			terms[at][value] = multiply(uint32(value), shift)
		}
	}
	return terms
}()

type rewindTable [(afterID+abi.MAX_DATAGRAM)/4 + 1]uint32

// rewinds has the factors that take a CRC register back by so many words of zeros.
var rewinds = sync.OnceValue(func() *rewindTable {
	table, factor := new(rewindTable), uint32(one)
	for words := range table {
		table[words] = factor
		for range 32 {
			factor = overX(factor)
		}
	}
	return table
})
