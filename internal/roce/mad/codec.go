package mad

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	headerLen = 24
	infoLen   = 72
	// Base version 1, class 7, class version 2, method Send.
	preamble = "\x01\x07\x02\x03"
	// permissiveLID is what a routed path has in place of InfiniBand's addresses.
	permissiveLID = 0xffff
)

// ErrNotCM is the result of parsing anything but a message of the connection manager.
var ErrNotCM = errors.New("not a connection manager's message")

// Parse reads a message. The result shares no memory with b.
func Parse(b []byte) (*Message, error) {
	if len(b) != Size || string(b[:len(preamble)]) != preamble {
		return nil, ErrNotCM
	}
	m := &Message{Kind: Kind(binary.BigEndian.Uint16(b[16:]))}
	if !m.Kind.known() {
		return nil, ErrNotCM
	}
	m.transfer(codec{bytes: b})
	return m, nil
}

// Encode returns a message of a known Kind as it is sent. Values that are too
// large for their fields are cut short.
func (m Message) Encode() (b [Size]byte) {
	copy(b[:], preamble)
	binary.BigEndian.PutUint16(b[16:], uint16(m.Kind))
	m.transfer(codec{bytes: b[:], writing: true})
	return b
}

// transfer is the layout of every message, for reading and writing alike.
func (m *Message) transfer(c codec) {
	number(c, 8, 8, &m.Transaction)
	if m.Kind == REQ || m.Kind == REP || m.Kind == SIDRREQ || m.Kind == SIDRREP {
		number(c, 20, 4, &m.ECE.Options)
	}
	c.bytes = c.bytes[headerLen:]
	number(c, 0, 4, &m.LocalID)
	if m.Kind != REQ && m.Kind != SIDRREQ && m.Kind != SIDRREP {
		number(c, 4, 4, &m.RemoteID)
	}
	switch m.Kind {
	case REQ:
		m.transferREQ(c)
	case REP:
		m.transferREP(c)
	case MRA:
		bits(c, 8, 7, 6, &m.Subject)
		bits(c, 9, 7, 3, &m.ServiceTimeout)
	case REJ:
		bits(c, 8, 7, 6, &m.Subject)
		number(c, 10, 2, &m.Reason)
		c.info(9, 1, 12, &m.Info)
	case DREQ:
		number(c, 8, 3, &m.QPN)
	case SIDRREQ:
		number(c, 4, 2, &m.PKey)
		number(c, 8, 8, &m.Service)
	case SIDRREP:
		number(c, 4, 1, &m.Status)
		c.info(5, 0, 24, &m.Info)
		c.vendor([3]int{6, 7, 11}, &m.ECE.Vendor)
		number(c, 8, 3, &m.QPN)
		number(c, 12, 8, &m.Service)
		number(c, 20, 4, &m.QKey)
	case APR:
		c.info(8, 0, 12, &m.Info)
		number(c, 9, 1, &m.Status)
	default:
	}
	c.blob(len(c.bytes)-m.Kind.PrivateLen(), m.Kind.PrivateLen(), &m.Private)
}

// transferREQ is the layout of a REQ (IBA 12.6.5).
func (m *Message) transferREQ(c codec) {
	c.vendor([3]int{5, 6, 7}, &m.ECE.Vendor)
	number(c, 8, 8, &m.Service)
	number(c, 16, 8, &m.GUID)
	number(c, 28, 4, &m.QKey)
	number(c, 32, 3, &m.QPN)
	number(c, 35, 1, &m.ResponderResources)
	number(c, 39, 1, &m.InitiatorDepth)
	bits(c, 43, 7, 3, &m.RemoteTimeout)
	bits(c, 43, 2, 1, &m.Transport)
	c.flag(43, 0, &m.FlowControl)
	number(c, 44, 3, &m.PSN)
	bits(c, 47, 7, 3, &m.LocalTimeout)
	bits(c, 47, 2, 0, &m.Retries)
	number(c, 48, 2, &m.PKey)
	bits(c, 50, 2, 0, &m.RNRRetries)
	bits(c, 51, 7, 4, &m.MaxResends)
	c.flag(51, 3, &m.SRQ)
	c.gid(56, &m.LocalGID)
	c.gid(72, &m.RemoteGID)
	field(c, 88*8, 20, &m.FlowLabel)
	number(c, 92, 1, &m.TrafficClass)
	number(c, 93, 1, &m.HopLimit)
	bits(c, 94, 7, 4, &m.ServiceLevel)
	bits(c, 95, 7, 3, &m.ACKTimeout)

	// XRC is the first of the extended transports, and the only one there is.
	var mtu, extended uint8
	if c.writing {
		mtu = m.MTU.Code()
		if m.Transport == XRC {
			extended = 1
		}
		binary.BigEndian.PutUint16(c.bytes[52:], permissiveLID)
		binary.BigEndian.PutUint16(c.bytes[54:], permissiveLID)
	}
	bits(c, 50, 7, 4, &mtu)
	bits(c, 51, 2, 0, &extended)
	m.MTU, _ = wire.MTUFromCode(mtu) // an unknown code gives 0, for the receiver to reject
	if m.Transport == XRC && extended != 1 {
		m.Transport = RD
	}
}

// transferREP is the layout of a REP (IBA 12.6.8).
func (m *Message) transferREP(c codec) {
	number(c, 8, 4, &m.QKey)
	number(c, 12, 3, &m.QPN)
	number(c, 16, 3, &m.EECN)
	number(c, 20, 3, &m.PSN)
	c.vendor([3]int{15, 19, 23}, &m.ECE.Vendor)
	number(c, 24, 1, &m.ResponderResources)
	number(c, 25, 1, &m.InitiatorDepth)
	bits(c, 26, 7, 3, &m.ACKDelay)
	c.flag(26, 0, &m.FlowControl)
	bits(c, 27, 7, 5, &m.RNRRetries)
	c.flag(27, 4, &m.SRQ)
	number(c, 28, 8, &m.GUID)
}

// A codec moves fields out of bytes or, if they start as zeros, into them.
type codec struct {
	bytes   []byte
	writing bool
}

type unsigned interface {
	~uint8 | ~uint16 | ~uint32 | ~uint64
}

// field moves width bits that start so many bits in, most significant first.
func field[T unsigned](c codec, start, width int, value *T) {
	span := c.bytes[start/8 : (start+width+7)/8]
	shift, mask := -(start+width)&7, ^uint64(0)>>(64-width)
	var word [8]byte
	if !c.writing {
		copy(word[8-len(span):], span)
		*value = T(binary.BigEndian.Uint64(word[:]) >> shift & mask)
		return
	}
	binary.BigEndian.PutUint64(word[:], uint64(*value)&mask<<shift)
	for i, b := range word[8-len(span):] {
		span[i] |= b
	}
}

func number[T unsigned](c codec, offset, size int, value *T) { field(c, offset*8, size*8, value) }

// bits moves part of one byte, whose most significant bit is 7.
func bits[T unsigned](c codec, offset, high, low int, value *T) {
	field(c, offset*8+7-high, high-low+1, value)
}

func (c codec) flag(offset, bit int, value *bool) {
	if !c.writing {
		*value = c.bytes[offset]>>bit&1 != 0
	} else if *value {
		c.bytes[offset] |= 1 << bit
	}
}

// vendor moves the three bytes that ECE has found room for, high to low.
func (c codec) vendor(offsets [3]int, value *uint32) {
	for i, offset := range offsets {
		if shift := 16 - 8*i; c.writing {
			c.bytes[offset] = byte(*value >> shift)
		} else {
			*value |= uint32(c.bytes[offset]) << shift
		}
	}
}

func (c codec) gid(offset int, value *netip.Addr) {
	gid := (*[16]byte)(c.bytes[offset:])
	if c.writing {
		*gid = value.As16()
	} else {
		*value = netip.AddrFrom16(*gid).Unmap()
	}
}

func (c codec) blob(offset, size int, value *[]byte) {
	if c.writing {
		copy(c.bytes[offset:offset+size], *value)
	} else if size > 0 {
		*value = bytes.Clone(c.bytes[offset : offset+size])
	}
}

// info moves Info and its length, which takes the bits of a byte down to low.
func (c codec) info(lengthOffset, low, offset int, value *[]byte) {
	length := uint8(min(len(*value), infoLen))
	bits(c, lengthOffset, 7, low, &length)
	c.blob(offset, min(int(length), infoLen), value)
}
