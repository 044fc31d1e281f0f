// Package memory reads and writes registered memory on a peer's behalf.
//
// A NIC pins a region's pages, so a program may unmap them, map something else
// there, and deregister later. A process cannot pin its own pages. Here a region
// instead loses those that leave its mapping, and an access to them fails.
package memory

import (
	"encoding/binary"
	"runtime/debug"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Span is part of a Region. Offsets into it have been checked by the caller, and
// those of atomics are of aligned words. An access reports false if the memory is
// no longer there, or no longer allows it.
type Span struct {
	Bytes  []byte
	region *Region
}

// Address returns the virtual address of a slice's first byte.
func Address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// Slice returns part of the span.
func (s Span) Slice(offset, length uint64) Span {
	return Span{s.Bytes[offset : offset+length], s.region}
}

// Read fills dst from offset.
func (s Span) Read(dst []byte, offset uint64) bool {
	src := s.Bytes[offset:][:len(dst)]
	if !s.region.enter(src) {
		return false
	}
	defer s.region.leave(debug.SetPanicOnFault(true))
	// A peer on this host sees dst at once.
	if !s.region.confirm(src) {
		return false
	}
	copy(dst, src)
	return s.region.confirm(src)
}

// Write copies src to offset. Programs spin on the end of a message, so if src is
// that end, its last byte becomes visible last, with its word if that is aligned.
func (s Span) Write(offset uint64, src []byte, endsMessage bool) bool {
	dst := s.Bytes[offset:][:len(src)]
	if !s.region.enter(dst) {
		return false
	}
	defer s.region.leave(debug.SetPanicOnFault(true))
	switch n := len(src); {
	case !s.region.prepare(dst):
		return false
	case !endsMessage || n == 0:
		copy(dst, src)
	case n >= 8 && (Address(dst)+uintptr(n))%8 == 0:
		copy(dst, src[:n-8])
		atomic.StoreUint64(wordAt(dst[n-8:]), binary.NativeEndian.Uint64(src[n-8:]))
	default:
		copy(dst, src[:n-1])
		var fence atomic.Uint32
		fence.Add(1)
		dst[n-1] = src[n-1]
	}
	return true
}

func wordAt(b []byte) *uint64 { return (*uint64)(unsafe.Pointer(&b[0])) }

// FetchAdd adds to the word at offset, and returns what it held.
func (s Span) FetchAdd(offset, addend uint64) (original uint64, ok bool) {
	word := s.Bytes[offset:][:8]
	if !s.region.enter(word) {
		return 0, false
	}
	defer s.region.leave(debug.SetPanicOnFault(true))
	if !s.region.prepare(word) {
		return 0, false
	}
	return atomic.AddUint64(wordAt(word), addend) - addend, true
}

// CompareSwap replaces the word at offset if it equals compare, and returns what it held.
func (s Span) CompareSwap(offset, compare, swap uint64) (original uint64, ok bool) {
	word := s.Bytes[offset:][:8]
	if !s.region.enter(word) {
		return 0, false
	}
	defer s.region.leave(debug.SetPanicOnFault(true))
	if !s.region.prepare(word) {
		return 0, false
	}
	for {
		original = atomic.LoadUint64(wordAt(word))
		if original != compare || atomic.CompareAndSwapUint64(wordAt(word), compare, swap) {
			return original, true
		}
	}
}

// Intact reports whether the region still has all of the span.
func (s Span) Intact() bool {
	if !s.region.enter(s.Bytes) {
		return false
	}
	defer s.region.unlock()
	return s.region.confirm(s.Bytes)
}

// Sync writes the span back to the file that it maps. It may run beside other accesses.
func (s Span) Sync() error {
	return extentOf(s.Bytes).roundOut(pageSize).call(unix.SYS_MSYNC, unix.MS_SYNC)
}
