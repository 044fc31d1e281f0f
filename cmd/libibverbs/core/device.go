package main

// #include "abi.h"
import "C"

import (
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/libibverbs/sysfs"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ondemand"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/verbs"
)

// devices holds every ibv_device that was ever listed. They are never freed, and
// have no Go side, so they outlast their list and work in a forked child.
var devices = struct {
	sync.Mutex
	known map[string]*C.struct_device
}{known: map[string]*C.struct_device{}}

func deviceFor(name string) (*C.struct_ibv_device, error) {
	iface, err := client.FindInterface(name)
	if err != nil {
		return nil, err
	}
	devices.Lock()
	defer devices.Unlock()
	d := devices.known[name]
	if d == nil {
		d = (*C.struct_device)(allocate(C.sizeof_struct_device))
		d.public.node_type, d.public.transport_type = C.IBV_NODE_CA, C.IBV_TRANSPORT_IB
		if iwarp {
			d.public.node_type, d.public.transport_type = C.IBV_NODE_RNIC, C.IBV_TRANSPORT_IWARP
		}
		setText(d.public.name[:], sysfs.DeviceName(name))
		setText(d.public.dev_name[:], sysfs.DeviceName(name))
		setText(d.public.dev_path[:], sysfs.VerbsPath(name))
		setText(d.public.ibdev_path[:], sysfs.DevicePath(name))
		devices.known[name] = d
		C.keep_for_good(unsafe.Pointer(d))
	}
	mac := hostnet.DeviceMAC(iface.Index, iface.HardwareAddr)
	guid := sysfs.GUID(mac[:])
	d.guid = *as[C.__be64](&guid)
	return &d.public, nil
}

//export coreGetDeviceList
func coreGetDeviceList(out ***C.struct_ibv_device, count *C.int) C.int {
	names, _, err := sysfs.Interfaces()
	if err != nil {
		return loudCode(err)
	}
	if len(names) == 0 {
		warn(ondemand.ErrNoDevice)
	}
	found := make([]*C.struct_ibv_device, len(names))
	for i, name := range names {
		if found[i], err = deviceFor(name); err != nil {
			return loudCode(err)
		}
	}
	*out, *count = listFor(found), C.int(len(found))
	return 0
}

// context is an ibv_context.
type context struct {
	*verbs.Device
	sources  sources[verbs.Event]
	channels sources[*completionChannel]
	regions  sources[verbs.Key]
	domains  sharedDomains
	posting  posting
}

func extended(public *C.struct_ibv_context) *C.struct_verbs_context {
	return (*C.struct_verbs_context)(unsafe.Add(unsafe.Pointer(public), -int(unsafe.Offsetof(contextTemplate.context))))
}

func contextOf(public *C.struct_ibv_context) *context { return behind[context](extended(public)) }

// warnIfUnusable names the causes for which middleware skips a device in silence.
func warnIfUnusable(iface string, port verbs.Port) {
	switch {
	case !port.Up:
		warn(fmt.Errorf("%s is down, and so is its port; bring the link up", iface))
	case !slices.ContainsFunc(port.Addresses, netip.Addr.IsValid):
		warn(fmt.Errorf("%s has no IP address, and so no GID; give it one", iface))
	}
}

func openContext(device *C.struct_ibv_device) (*context, error) {
	name := sysfs.Interface(C.GoString(&device.name[0]))
	if err := runtimeUsers.addDevice(); err != nil {
		return nil, err
	}
	opened, err := verbs.Open(name, verbs.Options{IWARP: iwarp})
	if err != nil {
		runtimeUsers.removeDevice()
		return nil, err
	}
	warnIfUnusable(name, opened.Port())
	return &context{Device: opened}, nil
}

func (c *context) setDescriptors(public *C.struct_ibv_context) {
	public.async_fd = C.int(c.Events().FD())
	// There is no command descriptor, but programs duplicate it before they learn that.
	public.cmd_fd = public.async_fd
}

//export coreOpenDevice
func coreOpenDevice(device *C.struct_ibv_device, out **C.struct_ibv_context) C.int {
	c, err := openContext(device)
	if err != nil {
		return loudCode(err)
	}
	public := expose[C.struct_verbs_context](nil, c)
	*public = *contextTemplate
	public.context.device = device
	c.setDescriptors(&public.context)
	*out = &public.context
	return 0
}

var reopening sync.Mutex

// coreReopenDevice puts a context of this process behind the struct of an inherited one.
//
//export coreReopenDevice
func coreReopenDevice(public *C.struct_ibv_context) C.int {
	reopening.Lock()
	defer reopening.Unlock()
	h := handleOf(extended(public))
	if h.epoch == epoch {
		return 0
	}
	c, err := openContext(public.device)
	if err != nil {
		return loudCode(err)
	}
	if flags, err := unix.FcntlInt(uintptr(public.async_fd), unix.F_GETFL, 0); err == nil {
		_ = unix.SetNonblock(c.Events().FD(), flags&unix.O_NONBLOCK != 0) // the descriptor is open
	}
	c.setDescriptors(public)
	attach(h, nil, c)
	return 0
}

// coreCloseDevice lists the objects that the program had left, for the front to free.
//
//export coreCloseDevice
func coreCloseDevice(public *C.struct_ibv_context, left ***C.struct_handle) C.int {
	c := contextOf(public)
	c.domains.releaseAll()
	// The context is gone even if some part of closing it fails.
	loudCode(c.Close())
	c.sources.removeAll()
	c.regions.removeAll()
	for _, channel := range c.channels.removeAll() {
		channel.context.Store(nil)
		channel.cqs.removeAll()
	}
	*left = listFor(withdrawOwned(public))
	runtimeUsers.removeDevice()
	return destroyed(extended(public), nil)
}

//export coreNextAsyncEvent
func coreNextAsyncEvent(public *C.struct_ibv_context, out *C.struct_ibv_async_event) C.int {
	c := ifAlive[context](extended(public))
	if c == nil {
		return C.EBADF
	}
	event, ok := c.Events().Next()
	if !ok {
		return C.EAGAIN
	}
	element := uintptr(portNumber)
	if source := (verbs.Event{QP: event.QP, CQ: event.CQ, SRQ: event.SRQ}); source != (verbs.Event{}) {
		if element = uintptr(c.sources.deliver(source)); element == 0 {
			return C.EAGAIN
		}
	}
	*as[uintptr](&out.element), out.event_type = element, uint32(event.Type)
	return 0
}
