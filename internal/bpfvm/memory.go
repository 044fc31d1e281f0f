package bpfvm

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// allocate returns zeroed memory whose pages cost nothing until they are touched.
func allocate(size int) ([]byte, error) {
	return unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
}

// NewFile returns zeroed memory to map in place of a BPF map. Like a map, it cannot
// be cut short under those who have mapped it.
func NewFile(name string, size int) (*os.File, error) {
	fd, err := unix.MemfdCreate(name, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, fmt.Errorf("create a file in memory: %w", err)
	}
	file := os.NewFile(uintptr(fd), name)
	if err = file.Truncate(int64(size)); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("give a file in memory %d bytes: %w", size, err), file.Close())
	}
	return file, nil
}
