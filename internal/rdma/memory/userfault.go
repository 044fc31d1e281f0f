package memory

import (
	"errors"
	"os"
	"runtime"
	"unsafe"

	"golang.org/x/sys/unix"
)

// From linux/userfaultfd.h.
const (
	uffdAPI               = 0xaa
	uffdUserModeOnly      = 1
	uffdFeatureEventUnmap = 1 << 6
	uffdEventUnmap        = 0x16
	uffdRegisterModeWP    = 1 << 1
	uffdHasZeroPage       = 1 << 4

	uffdioAPI          = 0xc018aa3f
	uffdioRegister     = 0xc020aa00
	uffdioUnregister   = 0x8010aa01
	uffdioWriteProtect = 0xc018aa06
)

type (
	uffdHandshake struct{ api, features, ioctls uint64 }
	uffdRange     struct{ start, length uintptr }
	uffdRequest   struct {
		uffdRange
		mode, ioctls uint64
	}
	uffdMessage struct {
		event uint8
		pages extent
		_     uint64
	}
)

// userfault tags anonymous and shared memory by registering it with a userfaultfd,
// in write-protect mode. No page is ever protected, so no fault comes of it. But
// munmap, mremap, brk and a fixed mmap on such memory report it, and do not return
// until the report has been read.
type userfault struct {
	file *os.File
	fd   uintptr
	// reports is ready while one may be unread.
	reports *readiness
}

// userfaultSplits is a small share of the mappings that a process may have.
const userfaultSplits = 4096

func openUserfault() (*userfault, error) {
	fd, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, unix.O_CLOEXEC|unix.O_NONBLOCK|uffdUserModeOnly, 0, 0)
	if errno != 0 {
		return nil, errno
	}
	u := &userfault{fd: fd}
	// Before this, the descriptor polls as broken.
	if errno := u.ioctl(uffdioAPI, unsafe.Pointer(&uffdHandshake{api: uffdAPI, features: uffdFeatureEventUnmap})); errno != 0 {
		_ = unix.Close(int(fd))
		return nil, errno
	}
	u.file = os.NewFile(fd, "userfaultfd")
	var err error
	if u.reports, err = openReadiness(fd); err != nil {
		return nil, errors.Join(err, u.file.Close())
	}
	return u, nil
}

func (u *userfault) ioctl(request uintptr, argument unsafe.Pointer) unix.Errno {
	_, _, errno := unix.Syscall(unix.SYS_IOCTL, u.fd, request, uintptr(argument))
	return errno
}

// watch calls reported whenever a report waits, for the life of the process.
func (u *userfault) watch(reported func()) {
	raw, _ := u.file.SyscallConn() // the file is open
	_ = raw.Read(func(uintptr) bool {
		reported()
		return false
	})
}

func (u *userfault) tag(pages extent) (extent, error) {
	request := uffdRequest{uffdRange: uffdRange{pages.start, pages.end - pages.start}, mode: uffdRegisterModeWP}
	if errno := u.ioctl(uffdioRegister, unsafe.Pointer(&request)); errno != 0 {
		return pages, errno
	}
	// hugetlb memory may be System V's, and shmdt reports nothing.
	if request.ioctls&uffdHasZeroPage == 0 {
		u.untag(pages)
		return pages, unix.EINVAL
	}
	return pages, nil
}

// untag may fail on pages that are going just now, and the tag then goes with them.
func (u *userfault) untag(pages extent) {
	_ = u.ioctl(uffdioUnregister, unsafe.Pointer(&uffdRange{pages.start, pages.end - pages.start}))
}

func (u *userfault) release(*coverage) {}

// unmapping reports whether some call has unmapped tagged memory and not yet returned.
// Another thread may have been given those addresses already. The kernel refuses
// this request for that reason first, and for its empty range otherwise.
func (u *userfault) unmapping() bool {
	var nothing uffdRequest
	_, _, errno := unix.RawSyscall(unix.SYS_IOCTL, u.fd, uffdioWriteProtect, uintptr(unsafe.Pointer(&nothing)))
	return errno == unix.EAGAIN
}

func (u *userfault) current(extent) extent {
	if u.unmapping() {
		return extent{}
	}
	return everything
}

func (u *userfault) update(_ *coverage, lose func(extent)) bool {
	for {
		var m uffdMessage
		_, _, errno := unix.Syscall(unix.SYS_READ, u.fd, uintptr(unsafe.Pointer(&m)), unsafe.Sizeof(m))
		switch {
		case errno == 0 && m.event == uffdEventUnmap:
			lose(m.pages)
		case errno != 0 && errno != unix.EAGAIN:
			return false
		case !u.unmapping():
			return u.reports.rearm() == nil
		default: // its report is yet to come, or it is yet to wake
			_, _, _ = unix.Syscall(unix.SYS_SCHED_YIELD, 0, 0, 0)
			runtime.Gosched()
		}
	}
}
