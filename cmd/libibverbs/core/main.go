// Command core is the Go half of the replacement for libibverbs and librdmacm. It
// is built as a shared library, which the front library in ../front loads at a
// program's first call.
//
// Each exported function returns 0 or an errno, and leaves it to the front to
// report that in the way of the call that it stands for. None waits for an event:
// the front does that, so that signals and cancellation work.
package main

// #include "abi.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/libibverbs/sysfs"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ondemand"
	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/verbs"
)

var (
	// contextTemplate holds the front's function pointers.
	contextTemplate *C.struct_verbs_context
	epoch           C.uint32_t
	verbose         = os.Getenv(sysfs.VerboseVariable) != ""
)

func main() {}

//export coreStart
func coreStart(template *C.struct_verbs_context, processEpoch C.uint32_t) {
	contextTemplate, epoch = template, processEpoch
}

//export coreExit
func coreExit() C.int {
	engine.BeforeExit()
	return 0
}

// kinds gives the errno for errors that carry none.
var kinds = [...]struct {
	kind  error
	errno unix.Errno
}{
	{verbs.ErrInvalid, unix.EINVAL},
	{verbs.ErrLimit, unix.EINVAL},
	{verbs.ErrBusy, unix.EBUSY},
	{verbs.ErrClosed, unix.ENODEV},
	{verbs.ErrOverflow, unix.EOVERFLOW},
}

// code returns the errno for an error, or 0 for nil.
func code(err error) C.int { return codeOr(err, unix.EIO) }

// codeOr is code with the errno for an error of no known kind.
func codeOr(err error, otherwise unix.Errno) C.int {
	if err == nil {
		return 0
	}
	if errors.Is(err, verbs.ErrQueueFull) {
		return C.ENOMEM
	}
	if verbose {
		report(err)
	}
	switch errno, carried := errors.AsType[unix.Errno](err); {
	case errors.Is(err, unix.ENOMEM): // the agent's refusals match it without carrying it
		return C.ENOMEM
	case errors.Is(err, client.ErrNoAgent), errors.Is(err, ondemand.ErrNoDevice): // its errno would be a socket's
		return C.ENODEV
	case carried:
		return C.int(errno)
	}
	for _, k := range kinds {
		if errors.Is(err, k.kind) {
			return C.int(k.errno)
		}
	}
	return C.int(otherwise)
}

// creationCode is code for calls that take no size, where a limit means a full table.
func creationCode(err error) C.int {
	errno := code(err)
	if errors.Is(err, verbs.ErrLimit) {
		return C.ENOMEM
	}
	return errno
}

// queueCode is code for making a queue of these sizes. If they are allowed, a limit means a full table.
func queueCode(err error, depth, buffers, inline int) C.int {
	if depth > verbs.MaxQueueDepth || buffers > verbs.MaxBuffers || inline > verbs.MaxInline {
		return code(err)
	}
	return creationCode(err)
}

// loudCode is code for failures that end most programs with no useful word.
func loudCode(err error) C.int {
	warnUnlessVerbose(err)
	return code(err)
}

// warnUnlessVerbose goes before code, which otherwise reports the error.
func warnUnlessVerbose(err error) {
	if err != nil && !verbose {
		warn(err)
	}
}

var warned sync.Map

// warn reports each cause once, since programs try again.
func warn(err error) {
	if _, again := warned.LoadOrStore(err.Error(), true); !again {
		report(err)
	}
}

func report(err error) { fmt.Fprintln(os.Stderr, "xroce:", err) }

func invalid(what string) error     { return fmt.Errorf("%s: %w", what, unix.EINVAL) }
func unsupported(what string) error { return fmt.Errorf("%s: %w", what, unix.EOPNOTSUPP) }
