package capture

import (
	"errors"
	"io"
	"os"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"
)

// A source gives each frame behind its maps.Captured.
type source interface {
	// idle reports whether next would wait.
	idle() bool
	// next returns bytes that last until the next call. It returns io.EOF once it
	// has nothing left after finish.
	next() ([]byte, error)
	// finish may run beside next.
	finish() error
	Close() error
}

// openSource takes the descriptor of a protocol.StartCapture.
func openSource(file *os.File) (source, error) {
	if info, err := file.Stat(); err == nil && info.Mode()&os.ModeSocket != 0 {
		return &socketSource{file: file, buffer: make([]byte, 1<<17)}, nil
	}
	defer file.Close()
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	s := &ringSource{}
	if s.ring, err = ebpf.NewMapFromFD(fd); err != nil {
		return nil, err
	}
	if s.reader, err = ringbuf.NewReader(s.ring); err != nil {
		return nil, errors.Join(err, s.ring.Close())
	}
	return s, nil
}

// A ringSource reads what a hook has copied.
type ringSource struct {
	ring   *ebpf.Map
	reader *ringbuf.Reader
	record ringbuf.Record
}

func (s *ringSource) idle() bool    { return s.reader.AvailableBytes() == 0 }
func (s *ringSource) finish() error { return s.reader.Flush() }
func (s *ringSource) Close() error  { return errors.Join(s.reader.Close(), s.ring.Close()) }

func (s *ringSource) next() ([]byte, error) {
	err := s.reader.ReadInto(&s.record)
	if errors.Is(err, ringbuf.ErrFlushed) {
		err = io.EOF
	}
	return s.record.RawSample, err
}

// A socketSource reads what the contexts of a device in socket mode send.
type socketSource struct {
	file   *os.File
	buffer []byte
}

func (s *socketSource) idle() bool    { return s.receiveNow(unix.MSG_PEEK) == 0 }
func (s *socketSource) finish() error { return s.file.SetReadDeadline(time.Now()) }
func (s *socketSource) Close() error  { return s.file.Close() }

func (s *socketSource) next() ([]byte, error) {
	n, err := s.file.Read(s.buffer)
	if errors.Is(err, os.ErrDeadlineExceeded) {
		if n, err = s.receiveNow(0), nil; n == 0 {
			err = io.EOF
		}
	}
	return s.buffer[:n], err
}

// receiveNow returns 0 if no message waits.
func (s *socketSource) receiveNow(flags int) (n int) {
	if raw, err := s.file.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { n, _, _ = unix.Recvfrom(int(fd), s.buffer, flags|unix.MSG_DONTWAIT) })
	}
	return max(n, 0)
}
