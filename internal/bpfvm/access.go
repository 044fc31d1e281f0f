package bpfvm

import (
	"runtime"
	"unsafe"
)

// The bytecode does not say which accesses were READ_ONCE or WRITE_ONCE, so all
// are: as under a JIT, each load or store is one machine instruction, in program
// order. Go has no volatile, and its atomics need an alignment that BPF does not.
// But KeepAlive, which takes no instruction, counts to the compiler as reading and
// writing all memory, so no access is dropped, merged or moved across one.
//
// These must stay small enough to be inlined even into the largest function.

// Load reads a T. A signed one is extended.
func Load[T uint8 | uint16 | uint32 | uint64 | int8 | int16 | int32](address uint64) uint64 {
	runtime.KeepAlive(nil)
	return uint64(*(*T)(unsafe.Add(nil, address)))
}

// Store writes a T.
func Store[T uint8 | uint16 | uint32 | uint64](address, value uint64) {
	runtime.KeepAlive(nil)
	*(*T)(unsafe.Add(nil, address)) = T(value)
}

func pointer[T any](address uint64) *T { return (*T)(unsafe.Add(nil, address)) }

func bytesAt(address uint64, length uint32) []byte {
	return unsafe.Slice(pointer[byte](address), length)
}

func addressOf(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }
