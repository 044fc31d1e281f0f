// Package logfile keeps the logs of background agents. A log is bounded in size,
// passes from each agent of an interface to the next, and goes with the last.
package logfile

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/privatedir"
)

// maxSize is where a log loses its older half.
const maxSize = 1 << 20

// A Log is an open log. Everyone who has it open holds a shared lock on it, so one
// that can be locked exclusively is nobody's.
type Log struct{ file *os.File }

// directories lists where logs may be, the best first. The second is for an agent
// that is not root, or whose /run is read-only.
func directories() []string {
	return []string{"/run/xroce", fmt.Sprint("/tmp/xroce-logs-", protocol.OuterUID())}
}

// Open opens the log of an interface, given its index and the inode number of its
// network namespace.
func Open(namespace uint64, index int) (*Log, error) {
	var errs error
	for _, dir := range directories() {
		log, err := openIn(dir, fmt.Sprintf("net%d-if%d.log", namespace, index))
		if err == nil {
			return log, nil
		}
		errs = errors.Join(errs, err)
	}
	return nil, errs
}

func openIn(dir, name string) (*Log, error) {
	if err := privatedir.Make(dir); err != nil {
		return nil, err
	}
	sweep(dir)
	for {
		file, err := os.OpenFile(filepath.Join(dir, name), os.O_RDWR|os.O_CREATE|os.O_APPEND|unix.O_NOFOLLOW, 0o600)
		if err != nil {
			return nil, err
		}
		log := &Log{file}
		if err := unix.Flock(int(file.Fd()), unix.LOCK_SH); err != nil {
			return nil, errors.Join(os.NewSyscallError("flock", err), file.Close())
		}
		if log.linked() {
			return log, nil
		}
		_ = file.Close() // its last user has just removed it
	}
}

// Sweep removes the logs that were kept, and those of agents that were killed together
// with their supervisors.
func Sweep() {
	for _, dir := range directories() {
		if privatedir.Check(dir) == nil {
			sweep(dir)
		}
	}
}

func sweep(dir string) {
	paths, _ := filepath.Glob(filepath.Join(dir, "net*-if*.log")) // the pattern is valid
	for _, path := range paths {
		if file, err := os.OpenFile(path, os.O_RDWR|unix.O_NOFOLLOW, 0); err == nil {
			_ = (&Log{file}).Close() // the next sweep tries again
		}
	}
}

// Inherit returns the log at path, which this process has as its standard error.
// That is how a panic gets there.
func Inherit(path string) (*Log, error) {
	fd, err := unix.FcntlInt(os.Stderr.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("open the log: %w", err)
	}
	return &Log{os.NewFile(uintptr(fd), path)}, nil
}

// File is for the standard error of a process that will Inherit the log.
func (l *Log) File() *os.File { return l.file }

// Write appends. It trims the file in place, so that other writers lose no more than a line.
func (l *Log) Write(p []byte) (int, error) {
	info, err := l.file.Stat()
	if err == nil && info.Size()+int64(len(p)) > maxSize {
		err = l.trim(info.Size())
	}
	if err != nil {
		return 0, err
	}
	return l.file.Write(p)
}

func (l *Log) trim(size int64) error {
	tail := make([]byte, min(size, maxSize/2))
	n, _ := l.file.ReadAt(tail, size-int64(len(tail))) // short if another writer has trimmed it
	_, lines, _ := bytes.Cut(tail[:n], []byte("\n"))
	if err := l.file.Truncate(0); err != nil {
		return err
	}
	_, err := l.file.Write(lines)
	return err
}

// Close also removes the log, unless another agent or supervisor has opened it.
func (l *Log) Close() (err error) {
	if unix.Flock(int(l.file.Fd()), unix.LOCK_EX|unix.LOCK_NB) == nil && l.linked() {
		err = os.Remove(l.file.Name())
	}
	return errors.Join(err, l.file.Close())
}

func (l *Log) linked() bool {
	var stat unix.Stat_t
	return unix.Fstat(int(l.file.Fd()), &stat) == nil && stat.Nlink > 0
}
