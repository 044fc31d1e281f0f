package memory

import (
	"os"
	"runtime/debug"
	"unsafe"

	"golang.org/x/sys/unix"
)

// copyChecked has the kernel copy between two places in this process, so that an
// unmapped page in registered is an error and not a signal.
func copyChecked(call uintptr, ours, registered []byte) bool {
	if len(ours) == 0 {
		return true
	}
	local := unix.Iovec{Base: &ours[0]}
	local.SetLen(len(ours))
	remote := unix.RemoteIovec{Base: Span{Bytes: registered}.Address(), Len: len(registered)}
	n, _, errno := unix.Syscall6(call, uintptr(os.Getpid()),
		uintptr(unsafe.Pointer(&local)), 1, uintptr(unsafe.Pointer(&remote)), 1, 0)
	return errno == 0 && int(n) == len(ours)
}

// operateChecked runs a CPU atomic, which no system call can stand in for. Faulting
// the page in first finds a hole without a signal; only an munmap in the instant
// between the two raises one.
func operateChecked(word []byte, operate func(*uint64)) (ok bool) {
	if onPages(unix.SYS_MADVISE, word, unix.MADV_POPULATE_WRITE) != 0 {
		return false
	}
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() { ok = recover() == nil }()
	operate((*uint64)(unsafe.Pointer(&word[0])))
	return true
}
