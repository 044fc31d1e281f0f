package iwarp

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// transfer is sendto or recvfrom with no address, and must not block. The kernel's
// mitigations leave the CPU unable to predict a return from any function that was under
// way during a system call, and unix.RawSyscall6 is three deep.
//
//go:noescape
func transfer(call uintptr, fd int, buffer unsafe.Pointer, length int, flags uintptr) (n int, errno unix.Errno)
