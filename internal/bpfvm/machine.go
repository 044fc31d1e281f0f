// Package bpfvm is what an XDP program needs around it once package translate
// has made Go of it: maps, helpers, and a stack and a frame for each run.
//
// It makes no bpf system call and needs no privilege. Nor is there a verifier: a
// program is as safe here as the kernel's verifier has found it to be.
package bpfvm

import (
	"errors"
	"fmt"
	"sync"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// A Func is a translated BPF function. fp is its R10.
type Func func(c *CPU, fp, r1, r2, r3, r4, r5 uint64) uint64

const (
	// StackFrame is how much stack each function has below its fp.
	StackFrame = 512
	// The verifier allows fewer nested calls than this.
	maxCallDepth = 32
)

// A Machine is one instance of a program's maps. It is safe for concurrent use.
type Machine struct {
	maps map[string]*Map
	cpus []*CPU
}

// A CPU runs one program at a time, and has its own copy of each per-CPU map.
// Whatever a program can point to lies outside Go's heap, so that addresses can
// be integers.
type CPU struct {
	// Maps are in the order of the names that New was given.
	Maps []*Map
	// Context is the address of the xdp_md, and Data and DataEnd are its pointers.
	Context, Data, DataEnd uint64

	id      uint64
	memory  *cpuMemory
	mapping []byte
	running sync.Mutex
}

type cpuMemory struct {
	stack [maxCallDepth * StackFrame]byte
	// The rest of the xdp_md reads as 0.
	context [64]byte
	frame   [headroom + MaxFrame]byte
}

// New makes the maps of a collection, for at most cpus runs at once. names is the
// list that came with the translation.
func New(spec *ebpf.CollectionSpec, names []string, cpus int) (*Machine, error) {
	m := &Machine{maps: map[string]*Map{}}
	if err := m.populate(spec, names, cpus); err != nil {
		return nil, errors.Join(err, m.Close())
	}
	return m, nil
}

func (m *Machine) populate(spec *ebpf.CollectionSpec, names []string, cpus int) error {
	for name, mapSpec := range spec.Maps {
		made, err := newMap(m, mapSpec, cpus)
		if err != nil {
			return fmt.Errorf("create map %s: %w", name, err)
		}
		m.maps[name] = made
	}
	for _, v := range spec.Variables {
		copy(m.maps[v.SectionName].memory[v.Offset:], v.Value)
	}
	used := make([]*Map, len(names))
	for i, name := range names {
		if used[i] = m.maps[name]; used[i] == nil {
			return fmt.Errorf("the translation uses a map %s that the program lacks; run 'make generate'", name)
		}
	}
	for id := range uint64(cpus) {
		mapping, err := allocate(int(unsafe.Sizeof(cpuMemory{})))
		if err != nil {
			return fmt.Errorf("allocate a stack: %w", err)
		}
		memory := (*cpuMemory)(unsafe.Pointer(&mapping[0]))
		m.cpus = append(m.cpus, &CPU{Maps: used, Context: addressOf(memory.context[:]), id: id, memory: memory, mapping: mapping})
	}
	return nil
}

// Map returns the map with the given name, or nil.
func (m *Machine) Map(name string) *Map { return m.maps[name] }

// Call runs a syscall program on its context, which must not be on a goroutine's stack.
func (m *Machine) Call(program Func, context unsafe.Pointer) {
	c := m.acquire()
	program(c, c.stackTop(), uint64(uintptr(context)), 0, 0, 0, 0)
	c.running.Unlock()
}

func (c *CPU) stackTop() uint64 { return addressOf(c.memory.stack[:]) + uint64(len(c.memory.stack)) }

// acquire prefers the lowest CPU, so that a lone caller always has the same one.
func (m *Machine) acquire() *CPU {
	for _, c := range m.cpus {
		if c.running.TryLock() {
			return c
		}
	}
	m.cpus[0].running.Lock()
	return m.cpus[0]
}

// synchronize waits for the runs that are under way, as an RCU grace period does.
func (m *Machine) synchronize() {
	for _, c := range m.cpus {
		c.running.Lock()
		c.running.Unlock() //nolint:staticcheck // Having had the lock is the point.
	}
}

// Close frees the maps. No other call may be running, or follow.
func (m *Machine) Close() error {
	var errs []error
	for _, c := range m.cpus {
		errs = append(errs, unix.Munmap(c.mapping))
	}
	for _, table := range m.maps {
		errs = append(errs, table.close())
	}
	m.cpus, m.maps = nil, nil
	return errors.Join(errs...)
}
