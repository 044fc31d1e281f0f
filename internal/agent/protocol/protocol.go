// Package protocol declares the messages of an agent's socket.
//
// A connection starts with Hello, which names the Kind of session that follows.
// Each kind has methods and notices of its own, declared with package ipc and
// served by package agent. Package client is their other end.
package protocol

import (
	"net"
	"net/netip"
	"strconv"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// Version changes whenever a message changes its meaning.
const Version = 1

// The limits on what each end accepts.
var (
	AgentLimits  = ipc.Limits{Bytes: 8 << 10}
	ClientLimits = ipc.Limits{Bytes: 16 << 20, Files: 16}
)

// Address returns where the agent of an interface's hook listens. An abstract name
// belongs to the network namespace and vanishes with its process; an index
// survives renaming.
func Address(index int) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: "@xroce/" + strconv.Itoa(index)}
}

// Kind is what a connection is for.
type Kind string

// The kinds of session.
const (
	ContextSession Kind = "context"
	// ResumeSession is a ContextSession that starts with Resume, not OpenContext.
	ResumeSession Kind = "resume"
	AdminSession  Kind = "admin"
)

// Greeting opens a session.
type Greeting struct {
	Version int
	Kind    Kind
	// Token is random, and the same on all of a process's connections. It stands for
	// the process where the kernel cannot say which that is.
	Token uint64
}

// Hello must be the first call on a connection.
const Hello ipc.Method[Greeting, ipc.None] = "hello"

// The messages of a ContextSession. The context lasts as long as the connection
// and the process that made it. A PortChanged precedes the reply to OpenContext.
const (
	OpenContext   ipc.Method[OpenRequest, Grant]       = "open"
	Resume        ipc.Method[Claim, Resources]         = "resume"
	CloseContext  ipc.Method[ipc.None, ipc.None]       = "close"
	Resolve       ipc.Method[driver.Ends, Route]       = "resolve"
	AddSegment    ipc.Method[SegmentRequest, ipc.None] = "add segment"
	RemoveSegment ipc.Method[maps.Segment, ipc.None]   = "remove segment"
	Join          ipc.Method[Membership, ipc.None]     = "join"
	Leave         ipc.Method[Membership, ipc.None]     = "leave"

	Forget  ipc.Notice[Release]     = "forget"
	Suspect ipc.Notice[driver.Ends] = "suspect"

	PortChanged  ipc.Notice[driver.Port] = "port"
	RouteChanged ipc.Notice[Route]       = "route"
)

// The messages by which two contexts get a channel of shared memory. Meet returns
// once the other has called it too, with the memory and the bell of a shm.End.
const (
	Meet ipc.Method[maps.Slot, Side] = "meet"

	// Invited names a context that waits in Meet, and Left one that has closed.
	Invited ipc.Notice[maps.Slot] = "invited"
	Left    ipc.Notice[maps.Slot] = "left"
)

// Side tells the two ends of a channel apart.
type Side struct{ Second bool }

// Removed precedes the end of any session, if the device is going too.
const Removed ipc.Notice[ipc.None] = "removed"

// Claim asks for a context that the same process had from an earlier agent.
type Claim struct {
	Slot   maps.Slot
	Secret maps.Secret
}

// Resources answers a Claim with what the context has.
type Resources struct {
	// Known is false if there is no such context.
	Known    bool
	Segments []maps.Segment
	Groups   []Membership
}

// OpenRequest asks for a context.
type OpenRequest struct {
	// Layout is the client's maps.LayoutVersion.
	Layout int
}

// Transmit is how a context's frames leave.
type Transmit string

// The ways to transmit.
const (
	XSKCopy      Transmit = "af_xdp"
	XSKZeroCopy  Transmit = "af_xdp_zero_copy"
	PacketSocket Transmit = "packet"
	UDPSocket    Transmit = "udp"
)

// How many descriptors of a Grant come before maps.Files.
const (
	// HookedFiles are the transmit socket, the local program, and the sockets by which
	// trains leave and arrive.
	HookedFiles = 4
	// SocketFiles, with UDPSocket, are that socket and one for captured frames.
	SocketFiles = 2
)

// Grant describes a new context.
type Grant struct {
	Name     string
	Slot     maps.Slot
	Secret   maps.Secret
	Transmit Transmit
	// Trains says whether to use the socket by which they leave.
	Trains bool
}

// Route is a driver.Route with a number that is larger in any newer one.
type Route struct {
	driver.Route
	Version uint64
}

// Release undoes Count calls of Resolve.
type Release struct {
	driver.Ends
	Count int
}

// SegmentRequest asks for device memory. The reply carries its descriptor.
type SegmentRequest struct {
	Segment maps.Segment
	Size    int
}

// Membership names a QP's place in a multicast group.
type Membership struct {
	Group netip.Addr
	QPN   wire.QPN
}
