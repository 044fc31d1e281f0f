//go:build !amd64

package iwarp

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// transfer is sendto or recvfrom with no address, and must not block.
func transfer(call uintptr, fd int, buffer unsafe.Pointer, length int, flags uintptr) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(call, uintptr(fd), uintptr(buffer), uintptr(length), flags, 0, 0)
	return int(n), errno
}
