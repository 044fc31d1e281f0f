package client

import (
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/link/udp"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/maps"
)

// assembleSockets is assemble for a context whose responder runs in this process.
func assembleSockets(state *maps.State, index int, socket, captures *os.File) (driver.Context, func() error, error) {
	sockets, err := udp.New(socket, index)
	if err != nil {
		return driver.Context{}, nil, errors.Join(err, state.Close(), captures.Close())
	}
	t := &tap{socket: int(captures.Fd()), counters: state.Received}
	return driver.Context{State: state, Sockets: sockets, Capture: t.capture}, captures.Close, nil
}

// A tap sends copies of frames to whoever captures. It is not safe for concurrent use.
type tap struct {
	socket   int
	counters *maps.ResponderCounters
	// stalled is set once the reader has let the socket's timeout pass.
	stalled bool
	entry   []byte
}

// capture waits for a reader that is making progress, since a socket holds few frames.
func (t *tap) capture(frame []byte, outgoing bool) {
	header := maps.Captured{At: uint64(mono.Now()), Length: uint32(len(frame))}
	if outgoing {
		header.Outgoing = 1
	}
	t.entry = append(t.entry[:0], unsafe.Slice((*byte)(unsafe.Pointer(&header)), unsafe.Sizeof(header))...)
	t.entry = append(t.entry, frame...)
	flags := unix.MSG_NOSIGNAL
	if t.stalled {
		flags |= unix.MSG_DONTWAIT
	}
	err := error(unix.EINTR)
	for errors.Is(err, unix.EINTR) {
		err = unix.Send(t.socket, t.entry, flags)
	}
	if t.stalled = err != nil; t.stalled {
		t.counters.CaptureMissed++
	}
}
