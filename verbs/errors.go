package verbs

import (
	"errors"
	"fmt"
)

// The kinds of error, for errors.Is. The errors themselves name the cause.
var (
	ErrInvalid = errors.New("invalid argument")
	ErrLimit   = errors.New("limit exceeded")
	ErrBusy    = errors.New("still in use")
	ErrClosed  = errors.New("already closed")
	// ErrQueueFull says to poll for completions, and then post the rest again.
	ErrQueueFull = errors.New("the work queue is full")
	// ErrOverflow comes from a CQ that has lost a completion for want of room.
	ErrOverflow = errors.New("the CQ overflowed; make it as deep as all the work that can complete on it")
)

type kindError struct {
	kind error
	text string
}

func (e *kindError) Error() string { return e.text }
func (e *kindError) Unwrap() error { return e.kind }

func errorf(kind error, format string, args ...any) error {
	return &kindError{kind, fmt.Sprintf(format, args...)}
}

// within checks a requested amount against the limit of the given name.
func within(what string, amount int, name string, limit int) error {
	switch {
	case amount < 0:
		return errorf(ErrInvalid, "%s of %d is negative", what, amount)
	case amount > limit:
		return errorf(ErrLimit, "%s of %d is past the limit %s of %d", what, amount, name, limit)
	default:
		return nil
	}
}
