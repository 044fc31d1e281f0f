// Package pattern makes message contents that a receiver can check byte by byte.
// Every seed and offset gives other bytes, and none is zero, so stale, misplaced
// and missing data all show in memory that was cleared beforehand.
package pattern

import (
	"encoding/binary"
	"fmt"
)

// Seed names the contents of one message.
type Seed uint64

const step = 0x9e3779b97f4a7c15

// word returns the eight bytes at an offset that is a multiple of eight.
func (s Seed) word(offset int) uint64 {
	w := (uint64(s)+1)*step + uint64(offset)
	w = (w ^ w>>32) * step
	w = (w ^ w>>29) * step
	w ^= w >> 32
	const low7 = 0x7f7f7f7f7f7f7f7f
	return w | ^((w&low7+low7)|w|low7)>>7 // turns each zero byte into 1
}

func (s Seed) at(offset int) byte { return byte(s.word(offset&^7) >> (offset % 8 * 8)) }

// Fill writes the seed's message over b.
func (s Seed) Fill(b []byte) {
	i := 0
	for ; i+8 <= len(b); i += 8 {
		binary.LittleEndian.PutUint64(b[i:], s.word(i))
	}
	for ; i < len(b); i++ {
		b[i] = s.at(i)
	}
}

// Check returns an error that names the first byte in which b is not the seed's message.
func (s Seed) Check(b []byte) error { return s.check(b, false) }

// CheckPart is Check for a message that may have arrived in part: it lets zeros pass.
func (s Seed) CheckPart(b []byte) error { return s.check(b, true) }

func (s Seed) check(b []byte, partial bool) error {
	i := 0
	for i+8 <= len(b) && binary.LittleEndian.Uint64(b[i:]) == s.word(i) {
		i += 8
	}
	for ; i < len(b); i++ {
		if partial && b[i] == 0 {
			continue
		}
		if want := s.at(i); b[i] != want {
			return fmt.Errorf("byte %d of %d is %#02x and should be %#02x", i, len(b), b[i], want)
		}
	}
	return nil
}
