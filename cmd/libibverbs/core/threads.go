package main

// #include "abi.h"
import "C"

import (
	"fmt"
	"runtime"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// Each thread that has called, and each device's background goroutine, keeps one of
	// the runtime's processors while it is away. None may have to wait for the monitor
	// to take one back.
	spareProcessors, mostProcessors = 4, 256

	// Besides a thread for each processor, the runtime has its monitor and its template,
	// and some that sleep in the kernel: for its poller, and for the userfaultfd.
	fixedThreads = 5
	// One holds the robust futex, and one sleeps on the doorbell.
	threadsPerDevice = 2
)

var errNoThreads = fmt.Errorf("a device needs more threads; %s: %w", C.RAISE_THREADS, unix.EAGAIN)

// The runtime is sized by its users, not by the machine.
func init() { runtime.GOMAXPROCS(spareProcessors) }

// users are what the runtime needs processors and threads for.
type users struct {
	mu               sync.Mutex
	callers, devices int
}

var runtimeUsers users

func (u *users) reserveThreads(processors int) bool {
	return C.reserve_threads(C.int(processors+fixedThreads+u.devices*threadsPerDevice)) == 0
}

// addProcessors adds none that might lack a thread, since the collector can fill them
// all. Users then take turns.
func (u *users) addProcessors() {
	needed := min(u.callers+u.devices+spareProcessors, mostProcessors)
	// Each change stops the world, so it goes a little further than it must.
	if ample := needed + needed/4; needed > runtime.GOMAXPROCS(0) && u.reserveThreads(ample) {
		runtime.GOMAXPROCS(ample)
	}
}

func (u *users) setCallers(n int) {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.callers = n
	u.addProcessors()
}

func (u *users) addDevice() error {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.devices++
	if !u.reserveThreads(runtime.GOMAXPROCS(0)) {
		u.devices--
		return errNoThreads
	}
	u.addProcessors()
	return nil
}

func (u *users) removeDevice() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.devices--
}

// coreAdoptThread keeps the runtime from starting threads as clones of the
// calling one, which the program may have bound to the CPU that it spins on.
//
//export coreAdoptThread
func coreAdoptThread(callers C.int) {
	runtime.LockOSThread()
	runtimeUsers.setCallers(int(callers))
}
