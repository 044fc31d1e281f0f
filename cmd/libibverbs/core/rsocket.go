package main

// #include "abi.h"
// #include "sockets.h"
import "C"

import (
	"errors"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/rsocket"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

var sockets = rsocket.NewStack(sharedNetwork{})

// sharedNetwork gives rsockets the host and the contexts that IDs have.
type sharedNetwork struct{}

func (sharedNetwork) NewID(channel *cm.Channel, space cm.PortSpace, kind verbs.QPType) (*cm.ID, error) {
	host, err := sharedHost()
	if err != nil {
		return nil, err
	}
	return host.NewID(channel, space, kind)
}

func (sharedNetwork) Device(name string) (*verbs.Device, error) {
	pd, errno := sharedPD(name)
	if errno != 0 {
		return nil, unix.Errno(errno)
	}
	return contextOf(pd.context).Device, nil
}

// onSocket runs a call on the socket that has a descriptor.
func onSocket(fd C.int, run func(*rsocket.Socket) error) C.int {
	s := sockets.Socket(int(fd))
	if s == nil {
		return C.EBADF
	}
	err := run(s)
	if errno, bare := err.(unix.Errno); bare { //nolint:errorlint // only one that has no more to say
		return C.int(errno)
	}
	return code(err)
}

// repeated is onSocket for a call that the front makes again.
func repeated(call *C.struct_socket_call, fd C.int, run func(*rsocket.Socket) error) C.int {
	return onSocket(fd, func(s *rsocket.Socket) error {
		if call.serial != 0 && call.serial != C.uint64_t(s.Serial()) {
			return unix.EBADF
		}
		call.serial = C.uint64_t(s.Serial())
		return run(s)
	})
}

// blocking is onSocket for a call that the front makes again after EAGAIN, once the
// socket has an event.
func blocking(call *C.struct_socket_call, fd C.int, awaited rsocket.Events, run func(*rsocket.Socket) error) C.int {
	return repeated(call, fd, func(s *rsocket.Socket) error {
		err := run(s)
		if errors.Is(err, unix.EAGAIN) {
			call.awaited = C.struct_pollfd{fd: fd, events: C.short(awaited)}
			call.patience = C.int64_t(s.Patience(awaited))
		}
		return err
	})
}

// coreOpenSocket fails if there is no device, so that librspreload.so falls back on TCP.
//
//export coreOpenSocket
func coreOpenSocket(ipv6, nonBlocking C.bool, fd *C.int) C.int {
	if _, err := sharedHost(); err != nil {
		return loudCode(err)
	}
	s, err := sockets.NewSocket(bool(ipv6))
	if err == nil {
		s.SetNonBlocking(bool(nonBlocking))
		*fd = C.int(s.FD())
	}
	return code(err)
}

// addressFor checks that an address is of the socket's family.
func addressFor(s *rsocket.Socket, address *C.struct_sockaddr, length C.socklen_t) (netip.AddrPort, error) {
	family, size := familyOf(s)
	switch {
	case address == nil:
		return netip.AddrPort{}, unix.EFAULT
	case length < size:
		return netip.AddrPort{}, unix.EINVAL
	case address.sa_family != family:
		return netip.AddrPort{}, unix.EAFNOSUPPORT
	default:
		return addressOf(address)
	}
}

func familyOf(s *rsocket.Socket) (C.sa_family_t, C.socklen_t) {
	if s.IPv6() {
		return unix.AF_INET6, unix.SizeofSockaddrInet6
	}
	return unix.AF_INET, unix.SizeofSockaddrInet4
}

//export coreBindSocket
func coreBindSocket(fd C.int, address *C.struct_sockaddr, length C.socklen_t) C.int {
	return onSocket(fd, func(s *rsocket.Socket) error {
		local, err := addressFor(s, address, length)
		if err != nil {
			return err
		}
		return s.Bind(local)
	})
}

//export coreListenOnSocket
func coreListenOnSocket(fd, backlog C.int) C.int {
	return onSocket(fd, func(s *rsocket.Socket) error { return s.Listen(int(backlog)) })
}

//export coreAcceptSocket
func coreAcceptSocket(call *C.struct_socket_call, fd C.int, accepted *C.int) C.int {
	return blocking(call, fd, rsocket.Readable, func(s *rsocket.Socket) error {
		child, err := s.Accept()
		if err == nil {
			*accepted = C.int(child.FD())
		}
		return err
	})
}

// coreConnectSocket gives EAGAIN while it is under way, and says whether this call began it.
//
//export coreConnectSocket
func coreConnectSocket(call *C.struct_socket_call, fd C.int, address *C.struct_sockaddr, length C.socklen_t, began *C.bool) C.int {
	return blocking(call, fd, rsocket.Writable, func(s *rsocket.Socket) error {
		peer, err := addressFor(s, address, length)
		if err == nil {
			err = s.Connect(peer)
		}
		switch {
		case errors.Is(err, unix.EINPROGRESS):
			*began = true
			return unix.EAGAIN
		case errors.Is(err, unix.EALREADY):
			return unix.EAGAIN
		default:
			return err
		}
	})
}

//export coreSocketAddress
func coreSocketAddress(fd C.int, ofPeer C.bool, out *C.struct_sockaddr, length *C.socklen_t) C.int {
	return onSocket(fd, func(s *rsocket.Socket) (err error) {
		address := s.LocalAddr()
		if ofPeer {
			if address, err = s.RemoteAddr(); err != nil {
				return err
			}
		}
		if s.IPv6() {
			address = netip.AddrPortFrom(netip.AddrFrom16(address.Addr().As16()), address.Port())
		}
		var storage unix.RawSockaddrInet6
		setAddress(unsafe.Pointer(&storage), address, s.Scope())
		_, size := familyOf(s)
		if err := copyOut(unsafe.Pointer(out), length, unsafe.Slice(as[byte](&storage), size)); err != nil {
			return err
		}
		*length = size // even if it was cut short
		return nil
	})
}

func bytesAt(memory unsafe.Pointer, length C.size_t) ([]byte, error) {
	switch {
	case int(length) < 0:
		return nil, unix.EINVAL
	case memory == nil && length > 0 || uintptr(memory)+uintptr(length) < uintptr(memory):
		return nil, unix.EFAULT
	default:
		return unsafe.Slice((*byte)(memory), length), nil
	}
}

// copyOut gives the program as much of a value as it has room for, and says how much.
func copyOut(out unsafe.Pointer, length *C.socklen_t, value []byte) error {
	if length == nil {
		return unix.EFAULT
	}
	room, err := bytesAt(out, C.size_t(*length))
	if err == nil {
		*length = C.socklen_t(copy(room, value))
	}
	return err
}

//export coreSetSocketOption
func coreSetSocketOption(fd, level, name C.int, value unsafe.Pointer, length C.socklen_t) C.int {
	return onSocket(fd, func(s *rsocket.Socket) error {
		bytes, err := bytesAt(value, C.size_t(length))
		if err != nil {
			return err
		}
		return s.SetOption(rsocket.Option{Level: int(level), Name: int(name)}, bytes)
	})
}

//export coreSocketOption
func coreSocketOption(fd, level, name C.int, out unsafe.Pointer, length *C.socklen_t) C.int {
	return onSocket(fd, func(s *rsocket.Socket) error {
		value, err := s.Option(rsocket.Option{Level: int(level), Name: int(name)})
		if err != nil {
			return err
		}
		return copyOut(out, length, value)
	})
}

//export coreControlSocket
func coreControlSocket(fd, command, argument C.int, result *C.int) C.int {
	return onSocket(fd, func(s *rsocket.Socket) error {
		switch command {
		case unix.F_GETFL:
			*result = unix.O_RDWR
			if s.Patience(rsocket.Readable) == 0 {
				*result |= unix.O_NONBLOCK
			}
		case unix.F_SETFL:
			s.SetNonBlocking(argument&unix.O_NONBLOCK != 0)
		case unix.F_GETFD:
			*result = unix.FD_CLOEXEC // no rsocket outlasts exec
		case unix.F_SETFD:
		default:
			return unix.EOPNOTSUPP
		}
		return nil
	})
}

//export coreShutDownSocket
func coreShutDownSocket(fd, how C.int) C.int {
	return onSocket(fd, func(s *rsocket.Socket) error {
		if how < unix.SHUT_RD || how > unix.SHUT_RDWR {
			return unix.EINVAL
		}
		return s.Shutdown(how != unix.SHUT_WR, how != unix.SHUT_RD)
	})
}

// coreFinishSocket gives EAGAIN until the peer has what was sent.
//
//export coreFinishSocket
func coreFinishSocket(call *C.struct_socket_call, fd C.int) C.int {
	return repeated(call, fd, func(s *rsocket.Socket) error {
		if err := finish(call, s); err != nil || !s.Unanswered() {
			return err
		}
		return unix.ETIMEDOUT
	})
}

// coreFinishSockets is coreFinishSocket for them all. It awaits the one that may linger longest.
//
//export coreFinishSockets
func coreFinishSockets(call *C.struct_socket_call) (errno C.int) {
	for _, s := range sockets.Sockets() {
		var own C.struct_socket_call
		if finish(&own, s) != nil && (errno == 0 || own.patience > call.patience) {
			*call = own
			errno = C.EAGAIN
		}
	}
	return errno
}

func finish(call *C.struct_socket_call, s *rsocket.Socket) error {
	linger := s.Finish()
	if linger == 0 {
		return nil
	}
	call.awaited = C.struct_pollfd{fd: C.int(s.FD()), events: C.short(rsocket.Delivered)}
	call.patience = C.int64_t(linger)
	return unix.EAGAIN
}

//export coreCloseSocket
func coreCloseSocket(fd C.int) C.int {
	if e := sockets.Epoll(int(fd)); e != nil {
		return code(e.Close())
	}
	return onSocket(fd, (*rsocket.Socket).Close)
}
