package wire

import (
	"encoding/binary"
	"hash/crc32"
	"math/bits"
	"net/netip"
	"sync"

	"github.com/xroce/xroce/bpf/abi"
)

// A Flow makes and checks the ICRCs of packets whose IP and UDP headers the kernel makes.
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

// Follow names the ends by a template of their frames.
func (f *Flow) Follow(t *Template) {
	*f = Flow{template: *t}
	setVariant(f.template.Network())
}

// residue is the CRC of any bytes that end in their own.
const residue = 0x2144df1c

// sum returns the CRC of a packet with its ICRC. That is faster than without: common
// packets are then whole blocks of 16 bytes, which is what carry-less multiplication takes.
func (f *Flow) sum(packet []byte, id uint16) uint32 {
	if len(packet) != f.size {
		f.size = len(packet)
		network := f.template.Network()
		putLengths(network, f.size-ICRCLen, f.template.ipv6)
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

// Seal fills in the ICRC of a packet, given from its BTH through that. IPv6 has no ID.
func (f *Flow) Seal(packet []byte, id uint16) {
	icrc := packet[len(packet)-ICRCLen:]
	off := f.sum(packet, id) ^ residue
	// Changing the last word by this brings the sum to the residue.
	change := lastWord[0][off&0xff] ^ lastWord[1][off>>8&0xff] ^ lastWord[2][off>>16&0xff] ^ lastWord[3][off>>24]
	binary.LittleEndian.PutUint32(icrc, binary.LittleEndian.Uint32(icrc)^change)
}

// Check reports whether such a packet is intact, and which ID it had. The packet must be
// writable, though it is unchanged on return.
//
// A socket does not show the ID. If it is not the likely one, the difference between the
// two CRCs gives it, as a CRC is linear. That uses up 16 of the 32 bits of the check.
func (f *Flow) Check(packet []byte, likely uint16) (id uint16, ok bool) {
	if size := len(packet); size < BTHLen+ICRCLen || size%4 != 0 || size > abi.MAX_DATAGRAM {
		return likely, false
	}
	off := f.sum(packet, likely) ^ residue
	if off == 0 || f.template.ipv6 {
		return likely, off == 0
	}
	// This is how the word with the ID and the fragment's fields differs.
	word := multiply(off, rewinds()[(afterID+len(packet))/4])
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

// power returns x^n.
func power(n int) uint32 {
	factor := uint32(one)
	for ; n > 0; n-- {
		factor = timesX(factor)
	}
	for ; n < 0; n++ {
		factor = overX(factor)
	}
	return factor
}

// products returns what each value of a register's low byte becomes, so many bytes later.
func products(later int) (table [256]uint32) {
	factor := power(8 * later)
	for value := range table {
		table[value] = multiply(uint32(value), factor)
	}
	return table
}

var (
	// idTerms has what each byte of the ID adds to the CRC of the headers.
	idTerms = [...][256]uint32{products(afterID), products(afterID - 1)}
	// lastWord takes each byte of a register back to before the last word.
	lastWord = [...][256]uint32{products(-4), products(-5), products(-6), products(-7)}
)

type rewindTable [(afterID+abi.MAX_DATAGRAM)/4 + 1]uint32

// rewinds has the factors that take a CRC register back by so many words of zeros.
var rewinds = sync.OnceValue(func() *rewindTable {
	table, factor, back := new(rewindTable), uint32(one), power(-32)
	for words := range table {
		table[words] = factor
		factor = multiply(factor, back)
	}
	return table
})
