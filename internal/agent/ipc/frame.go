package ipc

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// A message crosses the stream as a header, its name, and its body or its error.
// Its descriptors travel with the first byte.
type message struct {
	// Name is the method or notice. A reply has none.
	Name string
	// ID pairs a call with its reply. A notice has none.
	ID uint64
	// Body is JSON.
	Body  []byte
	Error string
	// NoMemory says that the Error is unix.ENOMEM.
	NoMemory bool

	files []*os.File
}

// The header is big-endian: 32 bits of length for what follows it, 64 of ID, 8 of
// flags, and 8 for the length of the name.
const headerSize = 14

// The flags. A reader ignores those that it does not know.
const (
	isError = 1 << iota
	withFiles
	isNoMemory
)

func (m *message) encode() ([]byte, error) {
	if len(m.Name) > math.MaxUint8 {
		return nil, fmt.Errorf("the name %q is too long", m.Name)
	}
	text, flags := m.Body, byte(0)
	if m.Error != "" {
		text, flags = []byte(m.Error), isError
	}
	if m.NoMemory {
		flags |= isNoMemory
	}
	if len(m.files) > 0 {
		flags |= withFiles
	}
	size := len(m.Name) + len(text)
	frame := binary.BigEndian.AppendUint32(make([]byte, 0, headerSize+size), uint32(size))
	frame = append(binary.BigEndian.AppendUint64(frame, m.ID), flags, byte(len(m.Name)))
	return append(append(frame, m.Name...), text...), nil
}

func writeFrame(socket *net.UnixConn, frame []byte, files []*os.File) error {
	var rights []byte
	if len(files) > 0 {
		fds := make([]int, len(files))
		for i, file := range files {
			// File.Fd would clear O_NONBLOCK, which the receiver shares.
			raw, err := file.SyscallConn()
			if err == nil {
				err = raw.Control(func(fd uintptr) { fds[i] = int(fd) })
			}
			if err != nil {
				return err
			}
		}
		rights = unix.UnixRights(fds...)
	}
	n, _, err := socket.WriteMsgUnix(frame, rights, nil)
	if err == nil && n < len(frame) {
		_, err = socket.Write(frame[n:])
	}
	return err
}

// A reader takes as many messages in one system call as have arrived.
type reader struct {
	buffer *bufio.Reader
	limit  int
	source source
}

// A source is the stream's bytes, and the descriptors that have come among them.
type source struct {
	socket *net.UnixConn
	// rights is room for descriptors. Without it the kernel discards them.
	rights  []byte
	waiting []fileBatch
}

type fileBatch struct {
	files     []*os.File
	truncated bool
}

func newReader(socket *net.UnixConn, limits Limits) *reader {
	r := &reader{limit: limits.Bytes, source: source{socket: socket}}
	if limits.Files > 0 {
		r.source.rights = make([]byte, unix.CmsgSpace(4*limits.Files))
	}
	r.buffer = bufio.NewReader(&r.source)
	return r
}

// Read ends, as the kernel has it, with the first message that has descriptors.
func (s *source) Read(b []byte) (int, error) {
	n, rightsLen, flags, _, err := s.socket.ReadMsgUnix(b, s.rights)
	if err != nil {
		return 0, err
	}
	if truncated := flags&unix.MSG_CTRUNC != 0; s.rights != nil && (rightsLen > 0 || truncated) {
		files, err := parseRights(s.rights[:rightsLen])
		s.waiting = append(s.waiting, fileBatch{files, truncated})
		if len(s.waiting) > 2 {
			err = errors.New("descriptors have come with no message")
		}
		return n, err
	}
	return n, nil
}

func (r *reader) next() (*message, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(r.buffer, header[:]); err != nil {
		return nil, err
	}
	size, flags, nameLen := binary.BigEndian.Uint32(header[:]), header[12], header[13]
	if int64(size) > int64(r.limit) || uint32(nameLen) > size {
		return nil, fmt.Errorf("a message of %d bytes is cut short, or exceeds the limit of %d", size, r.limit)
	}
	text := make([]byte, size)
	if _, err := io.ReadFull(r.buffer, text); err != nil {
		return nil, err
	}
	m := &message{ID: binary.BigEndian.Uint64(header[4:]), Name: string(text[:nameLen]), Body: text[nameLen:]}
	if flags&isError != 0 {
		m.Body, m.Error = nil, string(m.Body)
		m.NoMemory = flags&isNoMemory != 0
	}
	if waiting := r.source.waiting; flags&withFiles != 0 && len(waiting) > 0 {
		if m.files, r.source.waiting = waiting[0].files, waiting[1:]; waiting[0].truncated {
			m.Error = "this process has too many open files; raise its limit with `ulimit -n`"
		}
	}
	return m, nil
}

// close closes the descriptors that no message has taken.
func (r *reader) close() {
	for _, e := range r.source.waiting {
		CloseFiles(e.files)
	}
}

func parseRights(rights []byte) ([]*os.File, error) {
	controls, err := unix.ParseSocketControlMessage(rights)
	var files []*os.File
	for i := range controls {
		fds, parseErr := unix.ParseUnixRights(&controls[i])
		err = errors.Join(err, parseErr)
		for _, fd := range fds {
			files = append(files, os.NewFile(uintptr(fd), "xroce"))
		}
	}
	return files, err
}

// CloseFiles closes descriptors that came with a message or were meant for one.
func CloseFiles(files []*os.File) {
	for _, file := range files {
		_ = file.Close() // nothing was written through them
	}
}
