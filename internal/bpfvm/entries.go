package bpfvm

import (
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

func encode(value any, size uint32) ([]byte, error) {
	b, err := binary.Append(nil, binary.NativeEndian, value)
	if err == nil && len(b) != int(size) {
		err = fmt.Errorf("a %T has %d bytes, and the map takes %d", value, len(b), size)
	}
	return b, err
}

// index returns which element of an array or a hash a key names.
func (m *Map) index(key []byte) (index uint32, exists bool) {
	if m.kind == ebpf.Hash {
		return m.hash.find(key)
	}
	index = binary.NativeEndian.Uint32(key)
	return index, m.kind == ebpf.Array && index < m.entries
}

// Lookup reads an entry of an array or a hash, as ebpf.Map's Lookup does.
func (m *Map) Lookup(key, value any) error {
	k, err := encode(key, m.keySize)
	if err != nil {
		return err
	}
	m.writing.Lock()
	defer m.writing.Unlock()
	index, exists := m.index(k)
	if !exists {
		return ebpf.ErrKeyNotExist
	}
	_, err = binary.Decode(m.Element(0, int(index)), binary.NativeEndian, value)
	return err
}

// Put writes an entry of an array or a hash, as ebpf.Map's Put does.
func (m *Map) Put(key, value any) error {
	k, keyErr := encode(key, m.keySize)
	v, valueErr := encode(value, m.valueSize)
	if err := errors.Join(keyErr, valueErr); err != nil {
		return err
	}
	m.writing.Lock()
	defer m.writing.Unlock()
	index, exists := m.index(k)
	switch {
	case m.kind == ebpf.Array && exists:
		copy(m.Element(0, int(index)), v)
		return nil
	case m.kind != ebpf.Hash || !exists && m.hash.count() == m.entries:
		return unix.E2BIG
	}
	m.store(k, v)
	if exists {
		m.retire(index)
	}
	return nil
}

// store writes to a spare element, so that a run sees a hash's old value or its new one,
// and never a mixture.
func (m *Map) store(key, value []byte) {
	spare := m.hash.take()
	copy(m.Element(0, int(spare)), value)
	m.hash.set(key, spare)
}

// Delete removes an entry of a hash, as ebpf.Map's Delete does.
func (m *Map) Delete(key any) error {
	k, err := encode(key, m.keySize)
	if err != nil {
		return err
	}
	if m.kind != ebpf.Hash {
		return unix.EINVAL
	}
	m.writing.Lock()
	defer m.writing.Unlock()
	index, exists := m.index(k)
	if !exists {
		return ebpf.ErrKeyNotExist
	}
	m.hash.remove(k)
	m.retire(index)
	return nil
}

// retire frees an element of a hash, once no run can have its address.
func (m *Map) retire(index uint32) {
	m.machine.synchronize()
	m.hash.free(index)
}

// SetInner puts a map, which it owns from then on, into an array of maps, or with
// nil empties the place. It frees the map that was there once no run can be using it.
func (m *Map) SetInner(index uint32, inner *Map) error {
	if m.kind != ebpf.ArrayOfMaps || index >= m.entries {
		return errors.Join(fmt.Errorf("the map has no place %d for another", index), inner.close())
	}
	old := m.inner[index].Swap(inner)
	if old != nil {
		// Until then a run may hold its handle, which the collector cannot see.
		m.machine.synchronize()
	}
	return old.close()
}
