// Package link hands Ethernet frames to the kernel. It implements
// Link three ways: through AF_XDP, through a packet socket, and straight
// into the XDP program for the device's own addresses.
//
// Sockets are made in two halves. The agent, which is privileged, calls a Bind
// function and passes the socket on; the application wraps it with a New one.
package link

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// sendBuffer is large enough that the links' own limits are met before it is.
const sendBuffer = 8 << 20

// HasXSK reports whether the kernel's AF_XDP can serve as a link. Before Linux 6.6 it
// sends no frame longer than a page, and before 6.4 a bound socket's rings cannot be mapped.
var HasXSK = sync.OnceValue(func() bool {
	fd, err := unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return !errors.Is(err, unix.EAFNOSUPPORT)
	}
	defer unix.Close(fd)
	// An unknown flag is refused before the interface is looked for.
	return !errors.Is(unix.Bind(fd, &unix.SockaddrXDP{Flags: unix.XDP_USE_SG}), unix.EINVAL)
})

// BindXSK makes a transmit-only AF_XDP socket on one queue of an interface in
// the calling thread's namespace. The kernel pins umem, which must be
// page-aligned, so the caller may unmap it afterwards.
//
// The error matches unix.EBUSY if the queue is taken. The kernel frees a queue
// some milliseconds after its last socket closes.
func BindXSK(ifindex, queue int, umem []byte) (*os.File, error) {
	return bindXSK(ifindex, queue, umem, unix.XDP_COPY|unix.XDP_USE_SG)
}

// BindZeroCopyXSK is BindXSK for a driver that sends straight from umem. Such a
// driver also takes the queue's receive buffers from the socket, which supplies
// none: whatever arrives on the queue is lost while the socket lives.
//
// Unless every frame, at most longestFrame bytes, fits one descriptor, the
// driver must support multi-buffer zero-copy.
func BindZeroCopyXSK(ifindex, queue int, umem []byte, longestFrame int) (*os.File, error) {
	// Without XDP_USE_NEED_WAKEUP, the driver would poll the empty fill ring for ever.
	flags := uint16(unix.XDP_ZEROCOPY | unix.XDP_USE_NEED_WAKEUP)
	if longestFrame > chunkSize-(colours-1)*colourStep {
		flags |= unix.XDP_USE_SG
	}
	return bindXSK(ifindex, queue, umem, flags)
}

func bindXSK(ifindex, queue int, umem []byte, flags uint16) (*os.File, error) {
	if len(umem) < FrameArea {
		return nil, fmt.Errorf("a UMEM of %d bytes is too small: frames need %d", len(umem), FrameArea)
	}
	return newSocket(unix.AF_XDP, "AF_XDP", func(fd int) error {
		if err := configureXSK(fd, umem, flags&unix.XDP_COPY != 0); err != nil {
			return err
		}
		address := unix.SockaddrXDP{
			Flags:   flags,
			Ifindex: uint32(ifindex),
			QueueID: uint32(queue),
		}
		if err := unix.Bind(fd, &address); err != nil {
			return fmt.Errorf("bind to queue %d of interface %d: %w", queue, ifindex, err)
		}
		return nil
	})
}

func configureXSK(fd int, umem []byte, copies bool) error {
	region := unix.XDPUmemReg{
		Addr: uint64(uintptr(unsafe.Pointer(&umem[0]))),
		Len:  uint64(len(umem)),
		Size: chunkSize,
	}
	if copies {
		region.Flags = unix.XDP_UMEM_UNALIGNED_CHUNK_FLAG
	}
	value := unsafe.String((*byte)(unsafe.Pointer(&region)), unsafe.Sizeof(region))
	if err := unix.SetsockoptString(fd, unix.SOL_XDP, unix.XDP_UMEM_REG, value); err != nil {
		return fmt.Errorf("register the UMEM: %w", err)
	}
	for _, ring := range []struct{ option, size int }{
		{unix.XDP_UMEM_FILL_RING, 1}, // Unused, but bind insists on one.
		{unix.XDP_UMEM_COMPLETION_RING, ringSize},
		{unix.XDP_TX_RING, ringSize},
	} {
		if err := unix.SetsockoptInt(fd, unix.SOL_XDP, ring.option, ring.size); err != nil {
			return fmt.Errorf("create a ring: %w", err)
		}
	}
	// Where the option is unknown, a long batch takes several system calls.
	err := unix.SetsockoptInt(fd, unix.SOL_XDP, unix.XDP_MAX_TX_SKB_BUDGET, ringSize)
	if err != nil && !errors.Is(err, unix.ENOPROTOOPT) {
		return fmt.Errorf("raise the transmit budget: %w", err)
	}
	return nil
}

// BindPacket makes a packet socket that sends on an interface in the calling
// thread's namespace, past its queueing discipline, and can never receive.
func BindPacket(ifindex int) (*os.File, error) {
	return newSocket(unix.AF_PACKET, "packet", func(fd int) error {
		// Protocol 0 receives nothing, but whoever holds the socket may bind it
		// again. The locked filter is what stops them from listening.
		dropAll := unix.SockFprog{Len: 1, Filter: &unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K}}
		if err := unix.SetsockoptSockFprog(fd, unix.SOL_SOCKET, unix.SO_ATTACH_FILTER, &dropAll); err != nil {
			return fmt.Errorf("attach the filter: %w", err)
		}
		if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_LOCK_FILTER, 1); err != nil {
			return fmt.Errorf("lock the filter: %w", err)
		}
		if err := unix.SetsockoptInt(fd, unix.SOL_PACKET, unix.PACKET_QDISC_BYPASS, 1); err != nil {
			return fmt.Errorf("bypass the queueing discipline: %w", err)
		}
		if err := unix.Bind(fd, &unix.SockaddrLinklayer{Ifindex: ifindex}); err != nil {
			return fmt.Errorf("bind to interface %d: %w", ifindex, err)
		}
		return nil
	})
}

// newSocket leaves the socket in blocking mode, which keeps it out of Go's
// poller. Every send asks not to wait instead.
func newSocket(family int, name string, configure func(fd int) error) (*os.File, error) {
	fd, err := unix.Socket(family, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("%s socket: %w", name, err)
	}
	socket := os.NewFile(uintptr(fd), name)
	if err = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUFFORCE, sendBuffer); err != nil {
		err = fmt.Errorf("enlarge the send buffer: %w", err)
	} else {
		err = configure(fd)
	}
	if err != nil {
		_ = socket.Close()
		return nil, fmt.Errorf("%s socket: %w", name, err)
	}
	return socket, nil
}
