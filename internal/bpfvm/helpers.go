package bpfvm

import (
	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
)

// Each helper is a method of CPU with the name that package asm gives it, less the
// Fn. That is how package translate finds it, and how many registers it takes.

// MaxLoops bounds bpf_loop, and the may_goto instructions of one call.
const MaxLoops = 8 << 20

func failure(errno unix.Errno) uint64 { return -uint64(errno) }

// MapLookupElem is bpf_map_lookup_elem.
func (c *CPU) MapLookupElem(handle, key uint64) uint64 {
	m := mapOf(handle)
	if m.kind == ebpf.Hash {
		return m.find(key)
	}
	index := *pointer[uint32](key)
	if index >= m.entries {
		return 0
	}
	if m.kind == ebpf.ArrayOfMaps {
		return m.inner[index].Load().Handle()
	}
	return m.base + c.id*m.perCPU + uint64(index)*m.stride
}

func (m *Map) find(key uint64) uint64 {
	index, exists := m.hash.find(bytesAt(key, m.keySize))
	if !exists {
		return 0
	}
	return m.base + uint64(index)*m.stride
}

// MapUpdateElem is bpf_map_update_elem, for adding a key to a hash.
func (*CPU) MapUpdateElem(handle, key, value, flags uint64) uint64 {
	m := mapOf(handle)
	if m.kind != ebpf.Hash || flags != unix.BPF_NOEXIST {
		return failure(unix.EINVAL)
	}
	m.writing.Lock()
	defer m.writing.Unlock()
	if m.find(key) != 0 {
		return failure(unix.EEXIST)
	}
	if m.hash.count() == m.entries {
		return failure(unix.E2BIG)
	}
	m.store(bytesAt(key, m.keySize), bytesAt(value, m.valueSize))
	return 0
}

// RingbufOutput is bpf_ringbuf_output. Whom to wake is up to the ring's maker.
func (*CPU) RingbufOutput(handle, data, size uint64) uint64 {
	if !mapOf(handle).output(bytesAt(data, uint32(size))) {
		return failure(unix.EAGAIN)
	}
	return 0
}

// ProbeReadKernel is bpf_probe_read_kernel, for memory that is known to be there.
func (*CPU) ProbeReadKernel(to, length, from uint64) uint64 {
	copy(bytesAt(to, uint32(length)), bytesAt(from, uint32(length)))
	return 0
}

// KtimeGetNs is bpf_ktime_get_ns.
func (*CPU) KtimeGetNs() uint64 { return uint64(mono.Now()) }

// GetSmpProcessorId is bpf_get_smp_processor_id.
func (c *CPU) GetSmpProcessorId() uint64 { return c.id } //nolint:revive // The name is package asm's.

// Loop is bpf_loop. The callback's stack starts at fp.
func (c *CPU) Loop(callback Func, fp, count, argument, flags uint64) uint64 {
	count = uint64(uint32(count))
	if flags != 0 {
		return failure(unix.EINVAL)
	}
	if count > MaxLoops {
		return failure(unix.E2BIG)
	}
	for i := range count {
		if callback(c, fp, i, argument, 0, 0, 0) != 0 {
			return i + 1
		}
	}
	return count
}

// A dynptr lies in the 16 bytes of a struct bpf_dynptr.
type dynptr struct{ address, size uint64 }

// span returns length bytes at offset, or nil if there are not that many.
func (d *dynptr) span(offset, length uint64) []byte {
	if length > d.size || offset > d.size-length {
		return nil
	}
	return bytesAt(d.address+offset, uint32(length))
}

// DynptrFromMem is bpf_dynptr_from_mem.
func (*CPU) DynptrFromMem(data, size, flags, view uint64) uint64 {
	if flags != 0 {
		*pointer[dynptr](view) = dynptr{}
		return failure(unix.EINVAL)
	}
	*pointer[dynptr](view) = dynptr{data, size}
	return 0
}

// DynptrRead is bpf_dynptr_read.
func (*CPU) DynptrRead(to, length, view, offset, flags uint64) uint64 {
	return copyDynptr(pointer[dynptr](view), offset, length, flags, func(span []byte) { copy(bytesAt(to, uint32(length)), span) })
}

// DynptrWrite is bpf_dynptr_write.
func (*CPU) DynptrWrite(view, offset, from, length, flags uint64) uint64 {
	return copyDynptr(pointer[dynptr](view), offset, length, flags, func(span []byte) { copy(span, bytesAt(from, uint32(length))) })
}

func copyDynptr(d *dynptr, offset, length, flags uint64, move func(span []byte)) uint64 {
	if d.address == 0 || flags != 0 {
		return failure(unix.EINVAL)
	}
	span := d.span(uint64(uint32(offset)), uint64(uint32(length)))
	if span == nil {
		return failure(unix.E2BIG)
	}
	move(span)
	return 0
}
