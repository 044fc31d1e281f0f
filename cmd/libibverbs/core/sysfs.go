package main

// #include "abi.h"
import "C"

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/libibverbs/sysfs"
)

// coreOpenLiveFile gives a descriptor from which to read an attribute's present value.
//
//export coreOpenLiveFile
func coreOpenLiveFile(placeholder *C.char, out *C.int) C.int {
	text, err := sysfs.Read(C.GoString(placeholder))
	var fd int
	switch {
	case err == nil:
		fd, err = fileWith(text)
	case errors.Is(err, unix.EINVAL):
		// NCCL expects the read to fail and not the open, and reading this gives EINVAL.
		fd, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	}
	*out = C.int(fd)
	return code(err)
}

func fileWith(text string) (int, error) {
	fd, err := unix.MemfdCreate("xroce-attribute", unix.MFD_CLOEXEC)
	if err != nil {
		return 0, err
	}
	if _, err := unix.Pwrite(fd, []byte(text), 0); err != nil {
		return 0, errors.Join(err, unix.Close(fd))
	}
	return fd, nil
}
