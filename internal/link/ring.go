package link

import (
	"fmt"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ringSize holds every descriptor of every slot, so neither ring can overflow
// and the link never has to ask how much of one is free.
const ringSize = 1024

// A ring is one of an AF_XDP socket's queues, shared with the kernel. Indices
// run freely and wrap at 2^32.
type ring[Entry unix.XDPDesc | uint64] struct {
	producer, consumer *atomic.Uint32
	entries            *[ringSize]Entry
	mapping            []byte
}

func mapRing[Entry unix.XDPDesc | uint64](fd int, page int64, layout unix.XDPRingOffset) (ring[Entry], error) {
	var r ring[Entry]
	size := int(layout.Desc) + int(unsafe.Sizeof(*r.entries))
	mapping, err := unix.Mmap(fd, page, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED|unix.MAP_POPULATE)
	if err != nil {
		return r, fmt.Errorf("map an AF_XDP ring: %w", err)
	}
	r.producer = (*atomic.Uint32)(unsafe.Pointer(&mapping[layout.Producer]))
	r.consumer = (*atomic.Uint32)(unsafe.Pointer(&mapping[layout.Consumer]))
	r.entries = (*[ringSize]Entry)(unsafe.Pointer(&mapping[layout.Desc]))
	r.mapping = mapping
	return r, nil
}

func (r *ring[Entry]) at(index uint32) *Entry { return &r.entries[index%ringSize] }

func (r *ring[Entry]) unmap() error { return unix.Munmap(r.mapping) }

func ringLayouts(fd int) (unix.XDPMmapOffsets, error) {
	var layouts unix.XDPMmapOffsets
	size := uint32(unsafe.Sizeof(layouts))
	_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_XDP, unix.XDP_MMAP_OFFSETS,
		uintptr(unsafe.Pointer(&layouts)), uintptr(unsafe.Pointer(&size)), 0)
	if errno != 0 {
		return layouts, fmt.Errorf("read the AF_XDP ring layout: %w", errno)
	}
	return layouts, nil
}
