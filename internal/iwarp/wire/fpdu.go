package wire

import (
	"encoding/binary"
	"hash/crc32"
	"slices"
)

// An FPDU is a length, a DDP segment, padding to a whole word, and a CRC (RFC 5044 section 4).
const (
	lengthLen = 2
	crcLen    = 4
	wordLen   = 4
	// MaxOverhead is the most that an FPDU with no markers adds to its payload.
	MaxOverhead = lengthLen + untaggedLen + wordLen - 1 + crcLen
	// MaxFPDU is the length of the longest FPDU with no markers.
	MaxFPDU = (lengthLen+0xffff+wordLen-1)/wordLen*wordLen + crcLen

	markerLen    = 4
	markerPeriod = 512
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Framing is one direction of a connection, from its first FPDU on.
type Framing struct {
	CRC, Markers bool
	// toMarker counts the bytes that come before the next marker.
	toMarker int
}

// Padded reports whether an FPDU with so much payload needs padding.
func Padded(payload int) bool { return payload%wordLen != 0 }

// Unpadded returns the most of so much payload that needs no padding.
func Unpadded(payload int) int { return payload / wordLen * wordLen }

// MarkerRoom returns the most that markers add to so many bytes.
func MarkerRoom(n int) int { return (n/(markerPeriod-markerLen) + 1) * markerLen }

// Begin appends the start of an FPDU. So many bytes of payload must follow, and then Seal.
func Begin(b []byte, h *Header, payload int) []byte {
	b = binary.BigEndian.AppendUint16(b, uint16(h.Opcode.headerLen()+payload))
	return h.append(b)
}

// Segment returns a DDP segment by itself.
func Segment(h *Header, payload []byte) []byte { return append(h.append(nil), payload...) }

// Seal finishes the FPDU that begins at b[start:].
func (f *Framing) Seal(b []byte, start int) []byte {
	b = appendPad(b, len(b)-start)
	if f.Markers {
		b = f.insertMarkers(b, start)
	}
	return binary.LittleEndian.AppendUint32(b, f.Sum(0, b[start:]))
}

// Append appends a whole FPDU.
func (f *Framing) Append(b []byte, h *Header, payload []byte) []byte {
	return f.Seal(append(Begin(b, h, len(payload)), payload...), len(b))
}

// Sum adds bytes to the CRC of an FPDU, which starts at 0.
func (f *Framing) Sum(sum uint32, b []byte) uint32 {
	if !f.CRC {
		return 0
	}
	sum, b = fold(sum, b)
	return crc32.Update(sum, castagnoli, b)
}

// AppendTrailer is Seal for an FPDU whose payload lies elsewhere, and so has no markers.
// sum covers all that comes before the padding.
func (f *Framing) AppendTrailer(b []byte, payload int, sum uint32) []byte {
	start := len(b)
	b = appendPad(b, payload)
	return binary.LittleEndian.AppendUint32(b, f.Sum(sum, b[start:]))
}

func appendPad(b []byte, n int) []byte {
	var zeros [wordLen]byte
	return append(b, zeros[:-n&(wordLen-1)]...)
}

// markers yields, for an FPDU of n bytes before its CRC, where each marker lies once
// all are in, and what it holds: its distance from the length field (RFC 5044 section 4.3).
func (f *Framing) markers(n int, yield func(at, pointer int)) (total int) {
	lengthAt := 0
	for at := f.toMarker; at <= n; at += markerPeriod {
		yield(at, at-lengthAt)
		if at == 0 {
			lengthAt = markerLen
		}
		n += markerLen
	}
	return n
}

// pass follows an FPDU of n bytes in all.
func (f *Framing) pass(n int) { f.toMarker = (f.toMarker - n) & (markerPeriod - 1) }

func (f *Framing) insertMarkers(b []byte, start int) []byte {
	total := f.markers(len(b)-start, func(at, pointer int) {
		b = slices.Insert(b, start+at, 0, 0, byte(pointer>>8), byte(pointer))
	})
	f.pass(total + crcLen)
	return b
}

// Next returns the DDP segment of the FPDU that b starts with, and the FPDU's length,
// which is 0 if b does not have all of it. It takes markers out in place. The segment
// is returned even with an error, which is BadCRC or BadMarker.
func (f *Framing) Next(b []byte) (segment []byte, n int, err error) {
	lengthAt := 0
	if f.Markers && f.toMarker == 0 {
		lengthAt = markerLen
	}
	if len(b) < lengthAt+lengthLen {
		return nil, 0, nil
	}
	end := lengthLen + int(binary.BigEndian.Uint16(b[lengthAt:]))
	padded := Unpadded(end + wordLen - 1)
	crcAt := padded
	if f.Markers {
		crcAt = f.markers(padded, func(int, int) {})
	}
	if len(b) < crcAt+crcLen {
		return nil, 0, nil
	}
	if f.CRC && f.Sum(0, b[:crcAt]) != binary.LittleEndian.Uint32(b[crcAt:]) {
		err = BadCRC
	}
	if f.Markers {
		if !f.removeMarkers(b[:crcAt], padded) && err == nil {
			err = BadMarker
		}
		f.pass(crcAt + crcLen)
	}
	return b[lengthLen:end], crcAt + crcLen, err
}

// removeMarkers reports whether they were all right.
func (f *Framing) removeMarkers(b []byte, padded int) (ok bool) {
	ok = true
	kept, from := 0, 0
	f.markers(padded, func(at, pointer int) {
		ok = ok && binary.BigEndian.Uint16(b[at+2:])&^(wordLen-1) == uint16(pointer)
		kept += copy(b[kept:], b[from:at])
		from = at + markerLen
	})
	copy(b[kept:], b[from:])
	return ok
}
