package main

// #include "abi.h"
import "C"

import (
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/libibverbs/sysfs"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// shared is what all of a process's IDs use. It lasts as long as the process.
var shared = struct {
	sync.Mutex
	host *cm.Host
	// pds has the default PD, and through it the context, of each interface.
	pds map[string]*C.struct_ibv_pd
	// xrcds are the default XRC domains, made when first needed.
	xrcds map[*C.struct_ibv_context]*C.struct_ibv_xrcd
}{pds: map[string]*C.struct_ibv_pd{}, xrcds: map[*C.struct_ibv_context]*C.struct_ibv_xrcd{}}

func sharedHost() (host *cm.Host, err error) {
	shared.Lock()
	defer shared.Unlock()
	if shared.host != nil {
		return shared.host, nil
	}
	if shared.host, err = openHost(); err == nil {
		shared.host.Watch()
	}
	return shared.host, err
}

// detached reports whether a PD's device has gone for good. Its port is then down,
// and it makes no more QPs.
func detached(public *C.struct_ibv_pd) bool {
	c := contextOf(public.context)
	if c.Port().Up {
		return false
	}
	cq, err := c.NewCQ(1)
	if err == nil {
		defer cq.Close()
		var qp *verbs.QP
		if qp, err = behind[verbs.PD](public).NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}); err == nil {
			defer qp.Close()
		}
	}
	return errors.Is(err, verbs.ErrClosed)
}

func sharedPD(iface string) (pd *C.struct_ibv_pd, errno C.int) {
	shared.Lock()
	defer shared.Unlock()
	// The context of a detached device stays open, since the program may still hold it.
	if old := shared.pds[iface]; old != nil && !detached(old) {
		return old, 0
	}
	device, err := deviceFor(iface)
	if err != nil {
		return nil, loudCode(err)
	}
	var context *C.struct_ibv_context
	if errno = coreOpenDevice(device, &context); errno == 0 {
		errno = coreAllocPD(context, &pd)
	}
	shared.pds[iface] = pd
	C.keep_for_good(unsafe.Pointer(pd))
	return pd, errno
}

//export coreGetSharedXRCD
func coreGetSharedXRCD(context *C.struct_ibv_context, out **C.struct_ibv_xrcd) (errno C.int) {
	shared.Lock()
	defer shared.Unlock()
	if *out = shared.xrcds[context]; *out == nil {
		attr := C.struct_ibv_xrcd_init_attr{comp_mask: xrcdFields, fd: -1, oflags: unix.O_CREAT}
		errno = coreOpenXRCD(context, &attr, out)
		shared.xrcds[context] = *out
		C.keep_for_good(unsafe.Pointer(*out))
	}
	return errno
}

//export coreGetSharedContexts
func coreGetSharedContexts(out ***C.struct_ibv_context, count *C.int) C.int {
	names, _, err := sysfs.Interfaces()
	if err != nil {
		return loudCode(err)
	}
	var contexts []*C.struct_ibv_context
	errno := C.int(C.ENODEV)
	for _, name := range names {
		var pd *C.struct_ibv_pd
		if pd, errno = sharedPD(name); errno == 0 {
			contexts = append(contexts, pd.context)
		}
	}
	if len(contexts) == 0 {
		return errno
	}
	*out, *count = listFor(contexts), C.int(len(contexts))
	return 0
}

// addressOf returns the zero value for no address.
func addressOf(address *C.struct_sockaddr) (netip.AddrPort, error) {
	switch {
	case address == nil || address.sa_family == unix.AF_UNSPEC:
		return netip.AddrPort{}, nil
	case address.sa_family == unix.AF_INET:
		in := as[unix.RawSockaddrInet4](address)
		return netip.AddrPortFrom(netip.AddrFrom4(in.Addr), swap16(in.Port)), nil
	case address.sa_family == unix.AF_INET6:
		in := as[unix.RawSockaddrInet6](address)
		addr := netip.AddrFrom16(in.Addr)
		if in.Scope_id != 0 {
			addr = addr.WithZone(strconv.Itoa(int(in.Scope_id)))
		}
		return netip.AddrPortFrom(addr, swap16(in.Port)), nil
	default:
		return netip.AddrPort{}, fmt.Errorf("address family %d: %w", address.sa_family, unix.EAFNOSUPPORT)
	}
}

// setAddress fills a sockaddr_storage. A link-local address gets the interface as its scope.
func setAddress(storage unsafe.Pointer, address netip.AddrPort, iface int) {
	switch addr, port := address.Addr(), swap16(address.Port()); {
	case addr.Is4():
		*(*unix.RawSockaddrInet4)(storage) = unix.RawSockaddrInet4{Family: unix.AF_INET, Port: port, Addr: addr.As4()}
	case addr.Is6():
		in := unix.RawSockaddrInet6{Family: unix.AF_INET6, Port: port, Addr: addr.As16()}
		if addr.IsLinkLocalUnicast() {
			in.Scope_id = uint32(iface)
		}
		*(*unix.RawSockaddrInet6)(storage) = in
	}
}
