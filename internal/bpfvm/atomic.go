package bpfvm

import (
	"sync/atomic"
	"unsafe"
)

// A Word is what atomics work on. Each returns the old value, and is a full barrier.
type Word interface{ uint32 | uint64 }

func wide[T Word]() bool { return unsafe.Sizeof(T(0)) == 8 }

// Swap is BPF_XCHG.
func Swap[T Word](address, value uint64) (old uint64) {
	if wide[T]() {
		old = atomic.SwapUint64(pointer[uint64](address), value)
	} else {
		old = uint64(atomic.SwapUint32(pointer[uint32](address), uint32(value)))
	}
	fullBarrier()
	return old
}

// CompareSwap is BPF_CMPXCHG. As in the kernel, one that fails orders nothing.
func CompareSwap[T Word](address, expected, value uint64) uint64 {
	for {
		old := Load[T](address)
		if T(old) != T(expected) || replace[T](address, old, value) {
			return old
		}
	}
}

func replace[T Word](address, old, value uint64) (replaced bool) {
	if wide[T]() {
		replaced = atomic.CompareAndSwapUint64(pointer[uint64](address), old, value)
	} else {
		replaced = atomic.CompareAndSwapUint32(pointer[uint32](address), uint32(old), uint32(value))
	}
	fullBarrier()
	return replaced
}

func update[T Word](address uint64, next func(old uint64) uint64) uint64 {
	for {
		if old := Load[T](address); replace[T](address, old, next(old)) {
			return old
		}
	}
}

// Add is the atomic BPF_ADD.
func Add[T Word](address, value uint64) uint64 {
	return update[T](address, func(old uint64) uint64 { return old + value })
}

// And is the atomic BPF_AND.
func And[T Word](address, value uint64) uint64 {
	return update[T](address, func(old uint64) uint64 { return old & value })
}

// Or is the atomic BPF_OR.
func Or[T Word](address, value uint64) uint64 {
	return update[T](address, func(old uint64) uint64 { return old | value })
}

// Xor is the atomic BPF_XOR.
func Xor[T Word](address, value uint64) uint64 {
	return update[T](address, func(old uint64) uint64 { return old ^ value })
}
