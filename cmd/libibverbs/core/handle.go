package main

// #include "abi.h"
import "C"

import (
	"encoding/binary"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A pin keeps an object that C points to alive.
type pin struct {
	runtime.Pinner
	// owner is the context whose closing ends the object, if any.
	owner *C.struct_ibv_context
	// needs are the objects that must outlast this one, and users counts the reverse.
	needs []*pin
	users int
}

// exposed has the pin of each handle. Finding an object never touches it.
var exposed = struct {
	sync.Mutex
	pins  map[*C.struct_handle]*pin
	count C.uint32_t
}{pins: map[*C.struct_handle]*pin{}}

// expose returns a zeroed Public in C's memory, behind a handle that leads to
// object. The front frees it, after withdraw.
func expose[Public, Object any](owner *C.struct_ibv_context, object *Object) *Public {
	var public *Public
	h := (*C.struct_handle)(allocate(C.sizeof_struct_handle + unsafe.Sizeof(*public)))
	attach(h, owner, object)
	return (*Public)(unsafe.Add(unsafe.Pointer(h), C.sizeof_struct_handle))
}

// attach has a handle lead to object. The front reads the epoch without a lock, so it comes last.
func attach[Object any](h *C.struct_handle, owner *C.struct_ibv_context, object *Object) {
	p := &pin{owner: owner}
	p.Pin(object)
	h.object = unsafe.Pointer(object)
	exposed.Lock()
	defer exposed.Unlock()
	exposed.pins[h] = p
	exposed.count++
	h.number = exposed.count
	atomic.StoreUint32(as[uint32](&h.epoch), uint32(epoch))
}

func withdraw[Public any](public *Public) {
	exposed.Lock()
	defer exposed.Unlock()
	unpin(handleOf(public))
}

// withdrawOwned withdraws the objects that a context still has, and returns their handles.
func withdrawOwned(owner *C.struct_ibv_context) (handles []*C.struct_handle) {
	exposed.Lock()
	defer exposed.Unlock()
	for h, p := range exposed.pins {
		if p.owner == owner {
			unpin(h)
			handles = append(handles, h)
		}
	}
	return handles
}

func unpin(h *C.struct_handle) {
	h.object = nil
	for _, needed := range exposed.pins[h].needs {
		needed.users--
	}
	exposed.pins[h].Unpin()
	delete(exposed.pins, h)
}

// dependOn keeps an object, unless it is nil, in use for as long as public exists.
func dependOn[Public, Needed any](public *Public, needed *Needed) {
	if needed == nil {
		return
	}
	exposed.Lock()
	defer exposed.Unlock()
	p, n := exposed.pins[handleOf(public)], exposed.pins[handleOf(needed)]
	p.needs = append(p.needs, n)
	n.users++
}

// redepend replaces one of the objects that public depends on.
func redepend[Public, Needed any](public *Public, before, after *Needed) {
	exposed.Lock()
	defer exposed.Unlock()
	p, b, a := exposed.pins[handleOf(public)], exposed.pins[handleOf(before)], exposed.pins[handleOf(after)]
	p.needs[slices.Index(p.needs, b)] = a
	b.users--
	a.users++
}

func isDependent[Public any](public *Public) bool {
	exposed.Lock()
	defer exposed.Unlock()
	return len(exposed.pins[handleOf(public)].needs) > 0
}

// inUse returns an error while any of some kind of objects depend on public.
func inUse[Public any](public *Public, kind string) error {
	exposed.Lock()
	defer exposed.Unlock()
	if n := exposed.pins[handleOf(public)].users; n > 0 {
		return fmt.Errorf("%d %s still use it: %w", n, kind, unix.EBUSY)
	}
	return nil
}

// destroyed withdraws an object if err, the result of closing it, is nil.
func destroyed[Public any](public *Public, err error) C.int {
	if err == nil {
		withdraw(public)
	}
	return code(err)
}

func handleOf[Public any](public *Public) *C.struct_handle {
	return (*C.struct_handle)(unsafe.Add(unsafe.Pointer(public), -C.sizeof_struct_handle))
}

// numberOf returns the value for an object's handle field.
func numberOf[Public any](public *Public) C.uint32_t { return handleOf(public).number }

// behind returns the Object that was exposed as public, or nil for nil.
func behind[Object, Public any](public *Public) *Object {
	if public == nil {
		return nil
	}
	return (*Object)(handleOf(public).object)
}

// ifAlive is behind for a thread that has slept on an object's descriptor, while
// another may have destroyed the object. It then returns nil.
func ifAlive[Object, Public any](public *Public) *Object {
	exposed.Lock()
	defer exposed.Unlock()
	if exposed.pins[handleOf(public)] == nil {
		return nil
	}
	return behind[Object](public)
}

// allocate returns zeroed C memory. Like Go's own allocator, it does not fail.
func allocate(size uintptr) unsafe.Pointer {
	memory := C.malloc(C.size_t(size))
	clear(unsafe.Slice((*byte)(memory), size))
	return memory
}

// listFor returns a copy of items in C's memory, with a NULL after the last.
func listFor[T any](items []*T) **T {
	list := (**T)(allocate(uintptr(len(items)+1) * unsafe.Sizeof((*T)(nil))))
	copy(unsafe.Slice(list, len(items)), items)
	return list
}

// as views a union, or a struct that begins with a T, as a T.
func as[T, From any](from *From) *T { return (*T)(unsafe.Pointer(from)) }

// setText copies text into a zeroed C array, cut to fit with its NUL.
func setText(array []C.char, text string) {
	copy(unsafe.Slice(as[byte](&array[0]), len(array)-1), text)
}

// swap16 and swap32 convert between this machine's byte order and the network's.
func swap16(n uint16) uint16 { return binary.BigEndian.Uint16(as[[2]byte](&n)[:]) }
func swap32(n uint32) uint32 { return binary.BigEndian.Uint32(as[[4]byte](&n)[:]) }

func flag(set bool) C.uint8_t {
	if set {
		return 1
	}
	return 0
}
