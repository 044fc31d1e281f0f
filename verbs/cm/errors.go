package cm

import (
	"net"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/mad"
)

var errClosed = net.ErrClosed

func fail(errno unix.Errno, format string, args ...any) error {
	return cmcore.Errorf(errno, format, args...)
}

// Reason is the standard's code for why a connection was rejected.
type Reason = mad.Reason

// The reasons that programs tell apart.
const (
	NoListener         = mad.NoListener
	ByApplication      = mad.ByApplication
	VendorOptionDenied = mad.VendorOptionDenied
)

// RejectedError is the peer's refusal. It matches syscall.ECONNREFUSED.
type RejectedError struct {
	Reason Reason
	// PrivateData is what the peer's application said, padded with zeros.
	PrivateData []byte
}

func (e *RejectedError) Error() string { return "connection refused: " + e.Reason.String() }

func (e *RejectedError) Unwrap() error { return unix.ECONNREFUSED }

var errHasChannel = fail(unix.EINVAL, "the ID has a channel; wait on that")
