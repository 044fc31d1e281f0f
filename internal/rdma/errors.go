package rdma

import (
	"errors"
	"fmt"
)

// The kinds of error, which package verbs exports.
var (
	ErrInvalid   = errors.New("invalid argument")
	ErrLimit     = errors.New("limit exceeded")
	ErrBusy      = errors.New("still in use")
	ErrClosed    = errors.New("already closed")
	ErrQueueFull = errors.New("the work queue is full")
	ErrOverflow  = errors.New("the CQ overflowed; make it as deep as all the work that can complete on it")

	ErrRemoved = Errorf(ErrClosed, "the device has been detached from its interface")
)

type kindError struct{ kind, cause error }

func (e *kindError) Error() string   { return e.cause.Error() }
func (e *kindError) Unwrap() []error { return []error{e.kind, e.cause} }

// Errorf is fmt.Errorf for an error that also matches kind, without its text.
func Errorf(kind error, format string, args ...any) error {
	return &kindError{kind, fmt.Errorf(format, args...)}
}

// Reword returns kind itself, or if err says more, an error with its text that matches kind.
func Reword(kind, err error) error {
	if err.Error() == kind.Error() {
		return kind
	}
	return &kindError{kind, err}
}
