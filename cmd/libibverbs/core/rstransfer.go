package main

// #include "abi.h"
// #include "sockets.h"
import "C"

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/rsocket"
)

const (
	// maxVectors is IOV_MAX. Up to usualVectors need no allocation.
	maxVectors, usualVectors = 1024, 8
	// Urgent data and the error queue do not exist. Other flags are hints, or the front's.
	refusedFlags = unix.MSG_OOB | unix.MSG_ERRQUEUE | unix.MSG_TRUNC
)

// remainder appends the bytes of the vectors that a call has yet to move, and counts them.
func remainder(to [][]byte, call *C.struct_socket_call, vectors *C.struct_iovec, count C.size_t, flags C.int) (_ [][]byte, left int, _ error) {
	switch {
	case flags&refusedFlags != 0:
		return nil, 0, unix.EOPNOTSUPP
	case count > maxVectors:
		return nil, 0, unix.EINVAL
	case vectors == nil && count > 0:
		return nil, 0, unix.EFAULT
	}
	skip := int(call.done)
	for _, vector := range unsafe.Slice(vectors, count) {
		p, err := bytesAt(vector.iov_base, vector.iov_len)
		if err != nil {
			return nil, 0, err
		}
		if skip < len(p) {
			to = append(to, p[skip:])
			left += len(p) - skip
		}
		skip = max(skip-len(p), 0)
	}
	return to, left, nil
}

//export coreSendOnSocket
func coreSendOnSocket(call *C.struct_socket_call, fd C.int, vectors *C.struct_iovec, count C.size_t, flags C.int) C.int {
	return blocking(call, fd, rsocket.Writable, func(s *rsocket.Socket) error {
		buffers, _, err := remainder(make([][]byte, 0, usualVectors), call, vectors, count, flags)
		if err != nil {
			return err
		}
		n, err := s.Send(buffers...)
		call.done += C.size_t(n)
		return err
	})
}

//export coreReceiveOnSocket
func coreReceiveOnSocket(call *C.struct_socket_call, fd C.int, vectors *C.struct_iovec, count C.size_t, flags C.int) C.int {
	return blocking(call, fd, rsocket.Readable, func(s *rsocket.Socket) error {
		buffers, left, err := remainder(make([][]byte, 0, usualVectors), call, vectors, count, flags)
		if err != nil {
			return err
		}
		var n int
		if flags&unix.MSG_PEEK != 0 {
			n, err = s.Peek(buffers...)
		} else {
			n, err = s.Recv(buffers...)
		}
		call.done += C.size_t(n)
		if n > 0 && n < left && flags&(unix.MSG_WAITALL|unix.MSG_PEEK) == unix.MSG_WAITALL {
			return unix.EAGAIN
		}
		return err
	})
}

//export coreWriteToMapping
func coreWriteToMapping(call *C.struct_socket_call, fd C.int, memory unsafe.Pointer, length C.size_t, offset C.uint64_t) C.int {
	return blocking(call, fd, rsocket.WritableAt, func(s *rsocket.Socket) error {
		p, err := bytesAt(memory, length)
		if err != nil {
			return err
		}
		n, err := s.WriteAt(p[call.done:], uint64(offset)+uint64(call.done))
		call.done += C.size_t(n)
		return err
	})
}

//export coreMapForSocket
func coreMapForSocket(fd C.int, memory unsafe.Pointer, length C.size_t, offset C.uint64_t, writable C.bool) C.int {
	return onSocket(fd, func(s *rsocket.Socket) error {
		p, err := bytesAt(memory, length)
		if err != nil {
			return err
		}
		return s.Map(p, uint64(offset), bool(writable))
	})
}

//export coreUnmapForSocket
func coreUnmapForSocket(fd C.int, memory unsafe.Pointer, length C.size_t) C.int {
	return onSocket(fd, func(s *rsocket.Socket) error {
		p, err := bytesAt(memory, length)
		if err != nil {
			return err
		}
		return s.Unmap(p)
	})
}
