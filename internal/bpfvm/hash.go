package bpfvm

import "sync"

// A hash says which element of a map each key has. Anyone may find a key while one
// writer at a time calls the rest.
type hash struct {
	mu       sync.RWMutex
	elements map[string]uint32
	freed    []uint32
}

func (h *hash) find(key []byte) (index uint32, exists bool) {
	h.mu.RLock()
	defer h.mu.RUnlock()
	index, exists = h.elements[string(key)]
	return index, exists
}

func (h *hash) count() uint32 { return uint32(len(h.elements)) }

func (h *hash) set(key []byte, index uint32) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.elements[string(key)] = index
}

func (h *hash) remove(key []byte) {
	h.mu.Lock()
	defer h.mu.Unlock()
	delete(h.elements, string(key))
}

// take returns an element that no key has. With none freed, the keys have the first ones.
func (h *hash) take() uint32 {
	if len(h.freed) == 0 {
		return h.count()
	}
	index := h.freed[len(h.freed)-1]
	h.freed = h.freed[:len(h.freed)-1]
	return index
}

func (h *hash) free(index uint32) { h.freed = append(h.freed, index) }
