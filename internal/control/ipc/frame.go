package ipc

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// A message crosses the stream as a 32-bit big-endian length and that much
// JSON. Its descriptors travel with the first byte.
type message struct {
	// Name is the method or notice. A reply has none.
	Name string `json:"name,omitempty"`
	// ID pairs a call with its reply. A notice has none.
	ID    uint64          `json:"id,omitempty"`
	Body  json.RawMessage `json:"body,omitempty"`
	Error string          `json:"error,omitempty"`

	files []*os.File
}

const headerSize = 4

func (m *message) encode() ([]byte, error) {
	text, err := json.Marshal(m)
	if err != nil {
		return nil, err
	}
	frame := binary.BigEndian.AppendUint32(make([]byte, 0, headerSize+len(text)), uint32(len(text)))
	return append(frame, text...), nil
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

func readMessage(socket *net.UnixConn, limits Limits) (*message, error) {
	var header [headerSize]byte
	var rights []byte // without room for them, the kernel discards descriptors
	if limits.Files > 0 {
		rights = make([]byte, unix.CmsgSpace(4*limits.Files))
	}
	n, rightsLen, flags, _, err := socket.ReadMsgUnix(header[:], rights)
	if err != nil {
		return nil, err
	}
	m := &message{}
	if m.files, err = parseRights(rights[:rightsLen]); err == nil {
		err = m.readRest(socket, header, n, limits.Bytes)
	}
	if err != nil {
		CloseFiles(m.files)
		return nil, err
	}
	if flags&unix.MSG_CTRUNC != 0 {
		m.Error = "this process has too many open files; raise its limit with `ulimit -n`"
	}
	return m, nil
}

// readRest finishes a message of which the first n bytes are in header.
func (m *message) readRest(r io.Reader, header [headerSize]byte, n, limit int) error {
	if _, err := io.ReadFull(r, header[n:]); err != nil {
		return err
	}
	size := binary.BigEndian.Uint32(header[:])
	if int64(size) > int64(limit) {
		return fmt.Errorf("a message of %d bytes exceeds the limit of %d", size, limit)
	}
	text := make([]byte, size)
	if _, err := io.ReadFull(r, text); err != nil {
		return err
	}
	return json.Unmarshal(text, m)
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
