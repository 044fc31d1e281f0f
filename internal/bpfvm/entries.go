package bpfvm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"runtime"
	"sync/atomic"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

func encode(value any, size uint32) ([]byte, error) {
	// Of this capacity, the allocation is aligned as a map's value must be.
	b, err := binary.Append(make([]byte, 0, (size+7)&^7), binary.NativeEndian, value)
	if err == nil && len(b) != int(size) {
		err = fmt.Errorf("a %T has %d bytes, and the map takes %d", value, len(b), size)
	}
	return b, err
}

// Lookup reads an entry of an array or a hash, as ebpf.Map's Lookup does.
func (m *Map) Lookup(key, value any) error {
	k, err := encode(key, m.keySize)
	if err != nil {
		return err
	}
	m.mu.RLock()
	defer m.mu.RUnlock()
	found := m.hashed[string(k)]
	if m.kind == ebpf.Array && binary.NativeEndian.Uint32(k) < m.entries {
		found = m.Element(0, int(binary.NativeEndian.Uint32(k)))
	}
	if found == nil {
		return ebpf.ErrKeyNotExist
	}
	_, err = binary.Decode(found, binary.NativeEndian, value)
	return err
}

// Put writes an entry of an array or a hash, as ebpf.Map's Put does.
func (m *Map) Put(key, value any) error {
	k, keyErr := encode(key, m.keySize)
	v, valueErr := encode(value, m.valueSize)
	if err := errors.Join(keyErr, valueErr); err != nil {
		return err
	}
	if m.kind != ebpf.Array {
		return m.rehash(string(k), v)
	}
	index := binary.NativeEndian.Uint32(k)
	if index >= m.entries {
		return unix.E2BIG
	}
	copy(m.Element(0, int(index)), v)
	return nil
}

// Delete removes an entry of a hash, as ebpf.Map's Delete does.
func (m *Map) Delete(key any) error {
	k, err := encode(key, m.keySize)
	if err != nil {
		return err
	}
	return m.rehash(string(k), nil)
}

// rehash gives a key a new value, or none.
func (m *Map) rehash(key string, value []byte) (err error) {
	m.mu.Lock()
	old, exists := m.hashed[key]
	switch {
	case m.kind != ebpf.Hash:
		err = unix.EINVAL
	case value == nil && !exists:
		err = ebpf.ErrKeyNotExist
	case value == nil:
		delete(m.hashed, key)
	case !exists && len(m.hashed) == int(m.entries):
		err = unix.E2BIG
	default:
		m.hashed[key] = value
	}
	m.mu.Unlock()
	if exists {
		// A run may hold the old value's address, which the collector cannot see.
		m.machine.synchronize()
		runtime.KeepAlive(old)
	}
	return err
}

// SetInner puts a map, which it owns from then on, into an array of maps, or with
// nil empties the place. It frees the map that was there once no run can be using it.
func (m *Map) SetInner(index uint32, inner *Map) error {
	if m.kind != ebpf.ArrayOfMaps || index >= m.entries {
		return errors.Join(fmt.Errorf("the map has no place %d for another", index), inner.close())
	}
	m.mu.Lock()
	old := m.inner[index]
	m.inner[index] = inner
	atomic.StoreUint64(pointer[uint64](m.base+uint64(index)*m.stride), inner.Handle())
	m.mu.Unlock()
	if old != nil {
		m.machine.synchronize()
	}
	return old.close()
}
