package rsocket

import (
	"encoding/binary"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
)

// A message is three bits of type, and an argument. It is the immediate of the WRITE
// that has its payload. iWARP has no immediates, so there it follows in a SEND, in its
// sender's byte order.
type message uint32

const messageSize = 4

// The types, and their arguments.
const (
	// dataMessage has the length of the bytes, which go to the peer's current buffer.
	dataMessage message = 0 << 29
	// creditMessage has the count, modulo 2^16, of all the data messages that may be
	// sent. Its payload, if any, is a new buffer for the next entry of the target SGL.
	creditMessage message = 4 << 29
	// iomapMessage has the index of the mapping that is its payload.
	iomapMessage   message = 6 << 29
	controlMessage message = 7 << 29

	// disconnectMessage ends both directions, and shutdownMessage only its sender's.
	disconnectMessage = controlMessage
	shutdownMessage   = controlMessage | 2

	argumentMask message = 1<<29 - 1
)

func (m message) kind() message { return m &^ argumentMask }
func (m message) argument() int { return int(m & argumentMask) }

// The tables that the peer WRITEs to are the target SGL and, right after it, the
// mappings. Their entries are in the byte order of the end that reads them.
const (
	sglEntries  = 2
	sgeSize     = 16
	mappingSize = 8 + sgeSize
)

func putSGE(b []byte, order binary.ByteOrder, r verbs.Region) {
	order.PutUint64(b, r.Addr)
	order.PutUint32(b[8:], uint32(r.Key))
	order.PutUint32(b[12:], uint32(r.Len))
}

func parseSGE(b []byte, order binary.ByteOrder) verbs.Region {
	return verbs.Region{Addr: order.Uint64(b), Key: verbs.Key(order.Uint32(b[8:])), Len: uint64(order.Uint32(b[12:]))}
}

// A mapping is memory that the peer reaches by an offset.
type mapping struct {
	offset uint64
	verbs.Region
}

func putMapping(b []byte, order binary.ByteOrder, m mapping) {
	order.PutUint64(b, m.offset)
	putSGE(b[8:], order, m.Region)
}

func parseMapping(b []byte, order binary.ByteOrder) mapping {
	return mapping{order.Uint64(b), parseSGE(b[8:], order)}
}

// ownOrder is the one in which this end asks for its tables, on any machine.
var ownOrder binary.ByteOrder = binary.LittleEndian

// A greeting is the private data of both the request and the reply.
type greeting struct {
	order binary.ByteOrder
	// credits is how many data messages may be sent before the first creditMessage.
	credits  uint16
	mappings int
	// The length of sgl counts entries. buffer stands for the first.
	sgl, buffer verbs.Region
}

const (
	version       = 1
	greetingSize  = 8 + 2*sgeSize
	bigEndianFlag = 1 << 0
	iomapFlag     = 1 << 1
)

func (g greeting) marshal() []byte {
	b := make([]byte, greetingSize)
	b[0] = version
	b[1] = iomapFlag
	if g.order == binary.BigEndian {
		b[1] |= bigEndianFlag
	}
	binary.BigEndian.PutUint16(b[2:], g.credits)
	b[7] = packMappings(g.mappings)
	putSGE(b[8:], binary.BigEndian, g.sgl)
	putSGE(b[8+sgeSize:], binary.BigEndian, g.buffer)
	return b
}

var errNotRsocket = fmt.Errorf("the peer does not speak version %d of rsockets: %w", version, unix.EPROTO)

func parseGreeting(b []byte) (greeting, error) {
	if len(b) < greetingSize || b[0] != version {
		return greeting{}, errNotRsocket
	}
	g := greeting{
		order:   binary.LittleEndian,
		credits: binary.BigEndian.Uint16(b[2:]),
		sgl:     parseSGE(b[8:], binary.BigEndian),
		buffer:  parseSGE(b[8+sgeSize:], binary.BigEndian),
	}
	if b[1]&bigEndianFlag != 0 {
		g.order = binary.BigEndian
	}
	if b[1]&iomapFlag != 0 {
		g.mappings = unpackMappings(b[7])
	}
	if g.credits == 0 || g.sgl.Len < sglEntries || g.buffer.Len == 0 {
		return greeting{}, errNotRsocket
	}
	return g, nil
}

// The number of mappings takes one byte. Past 128, its low seven bits count 256 each.
const (
	scaledFlag  = 1 << 7
	maxMappings = (scaledFlag - 1) << 8
)

func packMappings(n int) uint8 {
	if n <= scaledFlag {
		return uint8(n)
	}
	return scaledFlag | uint8(n>>8)
}

func unpackMappings(b uint8) int {
	if b <= scaledFlag {
		return int(b)
	}
	return int(b&^scaledFlag) << 8
}
