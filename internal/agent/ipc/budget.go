package ipc

import "sync/atomic"

const (
	sharedCalls   = 4 * maxCalls
	sharedBacklog = 16 * maxBacklog
	// assuredBacklog and one call are what a connection has however much the rest use.
	assuredBacklog = 64 << 10
)

// A Budget bounds what several connections hold together, so that one user with
// many costs little more than one with few. The zero value is ready to use.
type Budget struct{ calls, backlog atomic.Int64 }
