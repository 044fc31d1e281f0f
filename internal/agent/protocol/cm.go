package protocol

import (
	"time"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

// CMSession is a connection to the connection manager. Its IDs last as long as
// the connection and the process that made it.
const CMSession Kind = "cm"

// The messages of a CMSession.
const (
	// CMCall runs a command and waits. CMTell does not, and a failure becomes an event.
	CMCall ipc.Method[cmcore.Command, CMResult] = "cm call"
	CMTell ipc.Notice[cmcore.Command]           = "cm tell"
	// CMResolve finds a peer's neighbour. It picks the local address if that is
	// zero, and takes a loopback or unspecified peer to mean the device itself.
	CMResolve ipc.Method[driver.Ends, CMRoute] = "cm resolve"

	CMEvent ipc.Notice[cmcore.Event] = "cm event"
)

// Ping asks a peer's connection manager for an answer, in a CMSession or a ContextSession.
// It returns the round trip, or 0 if none has come within PingTimeout.
const Ping ipc.Method[driver.Ends, time.Duration] = "ping"

// Identify greets the peer, and MeasureMTU returns the path MTU or, if probes go unanswered, 0.
const (
	Identify   ipc.Method[driver.Ends, driver.Peer] = "identify"
	MeasureMTU ipc.Method[driver.Ends, wire.MTU]    = "measure mtu"
)

// PingTimeout is how long Ping and Identify wait.
const PingTimeout = time.Second

// CMResult is the outcome of a command.
type CMResult struct {
	// Port is what Bind has bound.
	Port uint16        `json:",omitzero"`
	Err  *cmcore.Error `json:",omitzero"`
}

// CMRoute is a way to a peer.
type CMRoute struct {
	driver.Ends
	// Terms holds the MTU and the P_Key.
	Terms mad.Terms
	Err   *cmcore.Error `json:",omitzero"`
}
