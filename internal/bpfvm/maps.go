package bpfvm

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// A Map is an array, a per-CPU array, an array of maps, a hash or a ring buffer.
// It is safe for concurrent use.
type Map struct {
	kind ebpf.MapType
	// Element i, on CPU c, is at base + c*perCPU + i*stride.
	base, stride, perCPU uint64
	entries              uint32
	keySize, valueSize   uint32
	memory               []byte
	file                 *os.File
	output               func(entry []byte) bool

	machine *Machine
	writing sync.Mutex
	hash    hash
	inner   []atomic.Pointer[Map]
}

// stride pads an element as the kernel does.
func stride(spec *ebpf.MapSpec) uint64 { return (uint64(spec.ValueSize) + 7) &^ 7 }

func newMap(machine *Machine, spec *ebpf.MapSpec, cpus int) (*Map, error) {
	m := &Map{kind: spec.Type, entries: spec.MaxEntries, keySize: spec.KeySize, valueSize: spec.ValueSize, stride: stride(spec), machine: machine}
	switch spec.Type {
	case ebpf.Array:
		return m, m.allocateArray(spec)
	case ebpf.PerCPUArray:
		const cacheLine = 128
		m.perCPU = (uint64(m.size()) + cacheLine - 1) &^ (cacheLine - 1)
		return m, m.use(allocate(cpus * int(m.perCPU)))
	case ebpf.ArrayOfMaps:
		m.inner = make([]atomic.Pointer[Map], m.entries)
		return m, nil
	case ebpf.Hash, ebpf.LRUHash:
		m.kind = ebpf.Hash // It evicts nothing, and so can be full.
		// One more element holds a new value while runs still use the old.
		m.hash.elements = map[string]uint32{}
		return m, m.use(allocate(m.size() + int(m.stride)))
	case ebpf.RingBuf:
		return NewRing(func([]byte) bool { return true }), nil
	}
	return nil, fmt.Errorf("maps of type %s exist only in the kernel", spec.Type)
}

func (m *Map) size() int { return int(m.stride) * int(m.entries) }

func (m *Map) use(memory []byte, err error) error {
	m.memory, m.base = memory, addressOf(memory)
	return err
}

func (m *Map) allocateArray(spec *ebpf.MapSpec) (err error) {
	if spec.Flags&unix.BPF_F_MMAPABLE == 0 {
		err = m.use(allocate(m.size()))
	} else if m.file, err = NewFile(spec.Name, m.size()); err == nil {
		err = m.use(unix.Mmap(int(m.file.Fd()), 0, m.size(), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	}
	if err != nil {
		return errors.Join(err, m.close())
	}
	// A data section starts with its constants, not all of which are variables.
	if len(spec.Contents) == 1 {
		initial, _ := spec.Contents[0].Value.([]byte)
		copy(m.memory, initial)
	}
	return nil
}

// NewArray returns a mappable array for SetInner, and its only file.
func NewArray(spec *ebpf.MapSpec) (*Map, *os.File, error) {
	m, err := newMap(nil, spec, 1)
	if err != nil {
		return nil, nil, err
	}
	file := m.file
	m.file = nil
	return m, file, nil
}

// NewView returns an array for SetInner whose elements are in the caller's memory.
func NewView(spec *ebpf.MapSpec, memory []byte) *Map {
	m := &Map{kind: ebpf.Array, stride: stride(spec)}
	m.View(memory)
	return m
}

// View makes programs find an array's elements, on every CPU, in the caller's memory,
// which must outlast the map. None may be running.
func (m *Map) View(memory []byte) {
	m.base = addressOf(memory)
	m.entries = uint32(uint64(len(memory)) / m.stride)
	m.perCPU = 0
}

// File returns a new descriptor of a mappable array that New made.
func (m *Map) File() (*os.File, error) {
	fd, err := unix.FcntlInt(m.file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("duplicate a map's descriptor: %w", err)
	}
	return os.NewFile(uintptr(fd), m.file.Name()), nil
}

// NewRing returns a ring buffer that hands each entry to output, which reports
// whether it had room. That runs within the program, and may not keep the entry.
// The rings that New makes discard their entries.
func NewRing(output func(entry []byte) bool) *Map { return &Map{kind: ebpf.RingBuf, output: output} }

// Handle is the map as a register holds it.
func (m *Map) Handle() uint64 { return uint64(uintptr(unsafe.Pointer(m))) }

// mapOf undoes Handle. A Machine keeps its maps alive, and Go's heap does not move.
//
//go:nocheckptr
func mapOf(handle uint64) *Map { return (*Map)(unsafe.Add(nil, handle)) }

// Base is the address of an array's first element.
func (m *Map) Base() uint64 { return m.base }

// Element returns an element in place. Unless the map is per-CPU, every
// CPU has the same.
func (m *Map) Element(cpu, index int) []byte {
	return m.memory[uint64(cpu)*m.perCPU+uint64(index)*m.stride:][:m.valueSize]
}

func (m *Map) close() error {
	if m == nil {
		return nil
	}
	var errs []error
	if m.memory != nil {
		errs = append(errs, unix.Munmap(m.memory))
	}
	if m.file != nil {
		errs = append(errs, m.file.Close())
	}
	for i := range m.inner {
		if inner := m.inner[i].Load(); inner != nil {
			errs = append(errs, inner.close())
		}
	}
	return errors.Join(errs...)
}
