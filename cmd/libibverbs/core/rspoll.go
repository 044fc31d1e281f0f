package main

// #include "abi.h"
// #include "sockets.h"
import "C"

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/rsocket"
)

//export corePollSockets
func corePollSockets(fds *C.struct_pollfd, count C.nfds_t, ready *C.int) C.int {
	n, err := sockets.Poll(unsafe.Slice(as[unix.PollFd](fds), count))
	*ready = C.int(n)
	return code(err)
}

// coreWatchSockets gives EAGAIN if the thread should sleep, and then call coreEndSleep.
//
//export coreWatchSockets
func coreWatchSockets(fds *C.struct_pollfd, count C.nfds_t, waiter C.int, channel *C.int) C.int {
	ready, fd := sockets.Watch(unsafe.Slice(as[unix.PollFd](fds), count), rsocket.Waiter(waiter))
	if ready {
		return 0
	}
	*channel = C.int(fd)
	return C.EAGAIN
}

//export coreEndSleep
func coreEndSleep(waiter C.int) C.int {
	sockets.Awake(rsocket.Waiter(waiter))
	return 0
}

//export coreCreateEpoll
func coreCreateEpoll(flags C.int, fd *C.int) C.int {
	e, err := sockets.NewEpoll(int(flags))
	if err == nil {
		*fd = C.int(e.FD())
	}
	return code(err)
}

// The events are untyped because cgo cannot show a packed struct.
//
//export coreControlEpoll
func coreControlEpoll(epoll, op, fd C.int, event unsafe.Pointer) C.int {
	e := sockets.Epoll(int(epoll))
	switch {
	case e == nil:
		return C.EBADF
	case op == unix.EPOLL_CTL_DEL:
		return code(e.Control(int(op), int(fd), unix.EpollEvent{}))
	case event == nil:
		return C.EFAULT
	default:
		return code(e.Control(int(op), int(fd), *(*unix.EpollEvent)(event)))
	}
}

//export coreCollectEpoll
func coreCollectEpoll(epoll C.int, events unsafe.Pointer, room C.int, count *C.int) C.int {
	e := sockets.Epoll(int(epoll))
	switch {
	case e == nil:
		return C.EBADF
	case room <= 0:
		return C.EINVAL
	case events == nil:
		return C.EFAULT
	}
	n, err := e.Collect(unsafe.Slice((*unix.EpollEvent)(events), room))
	*count = C.int(n)
	return code(err)
}
