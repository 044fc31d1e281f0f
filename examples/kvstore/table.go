package main

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"iter"
)

const (
	// slotSize is the longest READ that XDP answers by itself.
	slotSize = 256
	slots    = 4096
	// maxProbes is how far from its home slot a key may lie.
	maxProbes = 32
)

// A slot is a CRC, the lengths of a key and a value, and their bytes. The CRC
// shows a reader that it has caught the server in the middle of a write.
type slot [slotSize]byte

const keyLenAt, valueLenAt, textAt = 4, 5, 6

func newSlot(key, value string) (s slot, err error) {
	if size := len(key) + len(value); size > slotSize-textAt {
		return s, fmt.Errorf("key and value have %d bytes, and %d fit", size, slotSize-textAt)
	}
	s[keyLenAt], s[valueLenAt] = byte(len(key)), byte(len(value))
	copy(s[textAt:], key+value)
	binary.BigEndian.PutUint32(s[:], s.checksum())
	return s, nil
}

func (s *slot) checksum() uint32 { return crc32.ChecksumIEEE(s[keyLenAt:]) }

// entry returns the key "" for an empty slot.
func (s *slot) entry() (key, value string, intact bool) {
	keyEnd := textAt + int(s[keyLenAt])
	valueEnd := keyEnd + int(s[valueLenAt])
	if valueEnd > slotSize || binary.BigEndian.Uint32(s[:]) != s.checksum() {
		return "", "", false
	}
	return string(s[textAt:keyEnd]), string(s[keyEnd:valueEnd]), true
}

// places yields the offsets in the table at which a key may be, in order.
func places(key string) iter.Seq[int] {
	home := int(crc32.ChecksumIEEE([]byte(key)) % slots)
	return func(yield func(int) bool) {
		for i := range maxProbes {
			if !yield((home + i) % slots * slotSize) {
				return
			}
		}
	}
}
