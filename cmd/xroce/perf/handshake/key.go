package handshake

import (
	"encoding/binary"
	"encoding/hex"
	"fmt"
	"net/netip"
	"strconv"
	"strings"

	"github.com/xroce/xroce/internal/roce/wire"
)

// Key tells the peer about one QP and the memory behind it.
type Key struct {
	// MaxReads is how many READs and atomics the QP serves at once.
	MaxReads int
	QPN      wire.QPN
	PSN      wire.PSN
	RKey     wire.Key
	Addr     uint64
	// GID is an IPv4 address, never a mapped one, or an IPv6 address.
	GID netip.Addr
	SRQ wire.SRQN
}

// A Format is a way to write a Key down.
type Format int

const (
	// Text is what perftest sends over TCP.
	Text Format = iota
	// Binary is what it sends over an RC QP: its C struct on a 64-bit machine,
	// with big-endian fields.
	Binary
)

const (
	textKeySize   = 108
	binaryKeySize = 56
)

func (f Format) size() int {
	if f == Binary {
		return binaryKeySize
	}
	return textKeySize
}

func (f Format) encode(k Key) []byte {
	gid := k.GID.As16()
	if f == Binary {
		b := make([]byte, binaryKeySize)
		binary.BigEndian.PutUint32(b[4:], uint32(k.MaxReads))
		binary.BigEndian.PutUint32(b[8:], uint32(k.QPN))
		binary.BigEndian.PutUint32(b[12:], uint32(k.PSN))
		binary.BigEndian.PutUint32(b[16:], uint32(k.RKey))
		binary.BigEndian.PutUint64(b[24:], k.Addr)
		copy(b[32:], gid[:])
		binary.BigEndian.PutUint32(b[48:], uint32(k.SRQ))
		return b
	}
	// The first field is the LID, which Ethernet does not have.
	b := fmt.Appendf(nil, "0000:%04x:%06x:%06x:%08x:%016x:", k.MaxReads, uint32(k.QPN), uint32(k.PSN), uint32(k.RKey), k.Addr)
	for _, octet := range gid {
		b = fmt.Appendf(b, "%02x:", octet)
	}
	return fmt.Appendf(b, "%08x:\x00", uint32(k.SRQ))
}

func (f Format) decode(b []byte) (Key, error) {
	switch {
	case len(b) != f.size():
		return Key{}, malformedKey(b)
	case f == Text:
		return decodeText(b)
	}
	const low24 = 1<<24 - 1
	return Key{
		MaxReads: int(binary.BigEndian.Uint16(b[6:])),
		QPN:      wire.QPN(binary.BigEndian.Uint32(b[8:]) & low24),
		PSN:      wire.PSN(binary.BigEndian.Uint32(b[12:]) & low24),
		RKey:     wire.Key(binary.BigEndian.Uint32(b[16:])),
		Addr:     binary.BigEndian.Uint64(b[24:]),
		GID:      netip.AddrFrom16([16]byte(b[32:])).Unmap(),
		SRQ:      wire.SRQN(binary.BigEndian.Uint32(b[48:])),
	}, nil
}

func decodeText(b []byte) (Key, error) {
	const firstOctet, srqField, fieldCount = 6, 22, 24
	fields := strings.Split(string(b), ":")
	if len(fields) != fieldCount {
		return Key{}, malformedKey(b)
	}
	valid := true
	number := func(field, bits int) uint64 {
		n, err := strconv.ParseUint(fields[field], 16, bits)
		valid = valid && err == nil
		return n
	}
	k := Key{
		MaxReads: int(number(1, 16)),
		QPN:      wire.QPN(number(2, 24)),
		PSN:      wire.PSN(number(3, 24)),
		RKey:     wire.Key(number(4, 32)),
		Addr:     number(5, 64),
		SRQ:      wire.SRQN(number(srqField, 32)),
	}
	gid, err := hex.DecodeString(strings.Join(fields[firstOctet:srqField], ""))
	if err != nil || len(gid) != 16 || !valid {
		return Key{}, malformedKey(b)
	}
	k.GID = netip.AddrFrom16([16]byte(gid)).Unmap()
	return k, nil
}

func malformedKey(b []byte) error {
	return fmt.Errorf("the peer sent %.24q where a QP's address belongs: give both ends the same test and flags", b)
}
