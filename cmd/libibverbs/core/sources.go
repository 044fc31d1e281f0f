package main

// #include "abi.h"
import "C"

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"
)

// sources finds the program's object for the one that an event names.
type sources[Key comparable] struct {
	mu      sync.Mutex
	objects map[Key]unsafe.Pointer
}

func (s *sources[Key]) add(key Key, public unsafe.Pointer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.objects == nil {
		s.objects = map[Key]unsafe.Pointer{}
	}
	s.objects[key] = public
}

// remove ends the delivery of events, so the handle's count of them is then final.
func (s *sources[Key]) remove(key Key) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.objects, key)
}

// removeAll is remove for every key, and returns them.
func (s *sources[Key]) removeAll() []Key {
	s.mu.Lock()
	defer s.mu.Unlock()
	keys := slices.Collect(maps.Keys(s.objects))
	s.objects = nil
	return keys
}

// visit calls f with an object, if it still exists, and keeps it so meanwhile.
func (s *sources[Key]) visit(key Key, f func(public unsafe.Pointer)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if public := s.objects[key]; public != nil {
		f(public)
	}
}

// deliver returns an object, or nil, and counts an event that keeps it from being freed.
func (s *sources[Key]) deliver(key Key) (found unsafe.Pointer) {
	s.visit(key, func(public unsafe.Pointer) {
		atomic.AddUint32(as[uint32](&handleOf((*byte)(public)).events), 1)
		found = public
	})
	return found
}
