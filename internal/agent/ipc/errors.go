package ipc

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// ErrClosed is the result of a call on a connection that has ended.
var ErrClosed = errors.New("the connection is closed")

// NoMemory formats a refusal for want of memory, or of room under a limit. It
// matches unix.ENOMEM, as does any such error of a handler once it has reached
// the caller. No other errno crosses a connection.
func NoMemory(format string, args ...any) error {
	return noMemoryError(fmt.Sprintf(format, args...))
}

type noMemoryError string

func (e noMemoryError) Error() string { return string(e) }
func (noMemoryError) Unwrap() error   { return unix.ENOMEM }

func errorReply(err error) *message {
	return &message{Error: err.Error(), NoMemory: errors.Is(err, unix.ENOMEM)}
}

// err is the inverse of errorReply.
func (m *message) err() error {
	if m.NoMemory {
		return noMemoryError(m.Error)
	}
	return errors.New(m.Error)
}
