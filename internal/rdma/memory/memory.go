// Package memory reads and writes registered memory on a peer's behalf.
package memory

import (
	"encoding/binary"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Span is a range of the process's memory. Offsets into it have been checked by
// the caller, and those of atomics are of aligned words.
type Span struct {
	Bytes []byte
	// OnDemand says that parts may be unmapped. An access that meets one reports
	// false, at the price of a system call for each.
	OnDemand bool
}

// Address returns the virtual address of the first byte.
func (s Span) Address() uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(s.Bytes))) }

// Slice returns part of the span.
func (s Span) Slice(offset, length uint64) Span {
	return Span{s.Bytes[offset : offset+length], s.OnDemand}
}

// Read fills dst from offset.
func (s Span) Read(dst []byte, offset uint64) bool {
	src := s.Bytes[offset:][:len(dst)]
	if s.OnDemand {
		return copyChecked(unix.SYS_PROCESS_VM_READV, dst, src)
	}
	move(dst, src)
	return true
}

// Write copies src to offset. Programs spin on the end of a message, so if src is
// that end, its last byte becomes visible last, with its word if that is aligned.
func (s Span) Write(offset uint64, src []byte, endsMessage bool) bool {
	dst := s.Bytes[offset:][:len(src)]
	if !endsMessage || len(src) == 0 {
		return s.copyTo(dst, src)
	}
	body := len(src) - 1
	if end := s.Address() + uintptr(offset) + uintptr(len(src)); len(src) >= 8 && end%8 == 0 {
		body = len(src) - 8
	}
	if !s.copyTo(dst[:body], src[:body]) {
		return false
	}
	if len(src)-body == 8 {
		return s.atomically(offset+uint64(body), func(word *uint64) {
			atomic.StoreUint64(word, binary.NativeEndian.Uint64(src[body:]))
		})
	}
	var fence atomic.Uint32
	fence.Add(1)
	return s.copyTo(dst[body:], src[body:])
}

func (s Span) copyTo(dst, src []byte) bool {
	if s.OnDemand {
		return copyChecked(unix.SYS_PROCESS_VM_WRITEV, src, dst)
	}
	move(dst, src)
	return true
}

// move is copy in pieces that are too short for the runtime to use a string
// instruction, which is slow on a CPU that is old or emulated.
func move(dst, src []byte) {
	const piece = 2048
	for len(src) > piece {
		copy(dst, src[:piece])
		dst, src = dst[piece:], src[piece:]
	}
	copy(dst, src)
}

// FetchAdd adds to the word at offset, and returns what it held.
func (s Span) FetchAdd(offset, addend uint64) (original uint64, ok bool) {
	ok = s.atomically(offset, func(word *uint64) { original = atomic.AddUint64(word, addend) - addend })
	return original, ok
}

// CompareSwap replaces the word at offset if it equals compare, and returns what it held.
func (s Span) CompareSwap(offset, compare, swap uint64) (original uint64, ok bool) {
	ok = s.atomically(offset, func(word *uint64) {
		for {
			original = atomic.LoadUint64(word)
			if original != compare || atomic.CompareAndSwapUint64(word, compare, swap) {
				return
			}
		}
	})
	return original, ok
}

func (s Span) atomically(offset uint64, operate func(*uint64)) bool {
	word := s.Bytes[offset:][:8]
	if s.OnDemand {
		return operateChecked(word, operate)
	}
	operate((*uint64)(unsafe.Pointer(&word[0])))
	return true
}

// Sync writes the span back to the file that it maps.
func (s Span) Sync() error {
	if errno := onPages(unix.SYS_MSYNC, s.Bytes, unix.MS_SYNC); errno != 0 {
		return errno
	}
	return nil
}

// onPages makes a system call that takes whole pages.
func onPages(call uintptr, b []byte, flags uintptr) unix.Errno {
	start := Span{Bytes: b}.Address()
	slack := start % uintptr(os.Getpagesize())
	_, _, errno := unix.Syscall(call, start-slack, slack+uintptr(len(b)), flags)
	return errno
}
