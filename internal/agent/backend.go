package agent

import (
	"net"
	"net/netip"
	"os"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

// A backend is how packets reach a device's contexts: through a hook in the kernel,
// or through UDP sockets. The rest of the agent is the same for both.
type backend interface {
	// open claims the interface, and sets the agent's listener, network and groups.
	open(iface *net.Interface) error
	// start lets packets in, once the connection manager is there for them.
	start() error
	// stop undoes start, as far as it got, while the listener is still held. If
	// leaving is set, another agent is to take over.
	stop(leaving bool) error
	// close frees the rest, once every context has closed.
	close(leaving bool)

	// stateChanged follows a change of the agent's state. It needs the agent's mu.
	stateChanged()
	// describe fills in the mode.
	describe(*protocol.Status)
	// reachesNetwork says why only the device's own addresses can be reached, if so.
	reachesNetwork() error

	// slots returns how many take turns, given how many contexts are open.
	slots(open int) int
	// contextCost is what a context takes before it grows.
	contextCost() int
	// newContext sets the tenant's context and how it transmits, and returns the
	// descriptors of a protocol.Grant. If it fails, any context is the tenant's to free.
	newContext(t *tenant) ([]*os.File, error)
	setGroup(group netip.Addr, members []wire.QPN) error

	counters() (map[string]uint64, error)
	// startCapture returns the descriptor of a protocol.StartCapture.
	startCapture() (*os.File, error)
	stopCapture() error
}

// contextMaps are the state of one context, as BPF maps or as files in memory. They
// are safe for concurrent use.
type contextMaps interface {
	Files() (maps.Files, error)
	AddSegmentBy(maker loader.MapMaker, segment maps.Segment, size int) (*os.File, error)
	RemoveSegment(maps.Segment) error
	Segments() map[maps.Segment]loader.Block
	Base() (loader.Block, error)
	Disable() error
	Close() error
}
