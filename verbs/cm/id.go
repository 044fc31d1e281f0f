package cm

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/verbs"
)

// PortSpace is a set of ports. With RoCE they are apart from the kernel's TCP and UDP ports.
type PortSpace = mad.PortSpace

// The port spaces. The values are those of librdmacm.
const (
	// TCP is for connections, and UDP for finding UD QPs.
	TCP = mad.SpaceTCP
	UDP = mad.SpaceUDP
	// IB is for either.
	IB    = mad.SpaceIB
	IPoIB = mad.SpaceIPoIB
)

// QKey is that of every UD QP that an ID sets up.
const QKey verbs.QKey = 0x01234567

type state uint8

const (
	idle state = iota
	bound
	listening
	resolving
	addrResolved
	routeResolved
	connecting
	replied
	requested
	accepted
	connected
	failed
	closed
)

var stateNames = [...]string{
	"new", "bound", "listening", "resolving its address", "resolved, with no route", "ready to connect",
	"connecting", "waiting for Establish", "a request", "accepted", "connected", "finished", "closed",
}

// ID is one end of a connection, or a listener: librdmacm's rdma_cm_id. Calls that
// involve the peer return at once, and an Event tells the outcome.
type ID struct {
	host    *Host
	space   PortSpace
	qpType  verbs.QPType
	handle  cmcore.Handle
	mailbox mailbox
	history history

	// mu guards the rest. It is held while an agent is asked, so whatever reads an
	// agent's socket must not take it.
	mu    sync.Mutex
	state state
	// links are the devices that hold the port, and device is the one in use.
	links       []*link
	device      *link
	local, peer netip.AddrPort
	binding     cmcore.Binding
	backlog     int
	// claimed is set if the program chose the port, and may want it again at once.
	claimed       bool
	cancelResolve context.CancelFunc
	options       options
	qp            *verbs.QP
	// ours.Terms are those of the connection.
	ours, theirs mad.Offer
	// heard is set once theirs is.
	heard         bool
	disconnecting bool
	groups        map[netip.Addr]membership
}

// NewID returns an ID whose events go to channel or, if that is nil, to ID.Wait.
func (h *Host) NewID(channel *Channel, space PortSpace, qpType verbs.QPType) (*ID, error) {
	if !space.Valid() {
		return nil, fail(unix.EINVAL, "%#x is not a port space; use TCP, UDP, IB or IPoIB", uint16(space))
	}
	if _, ok := transports[qpType]; !ok {
		return nil, fail(unix.EINVAL, "%d is not a type of QP", uint8(qpType))
	}
	if err := h.checkService(space, qpType); err != nil {
		return nil, err
	}
	id := h.newID(space, qpType, h.newHandle())
	id.mailbox.channel = channel
	return id, nil
}

func (h *Host) newID(space PortSpace, qpType verbs.QPType, handle cmcore.Handle) *ID {
	id := &ID{host: h, space: space, qpType: qpType, handle: handle}
	id.mailbox.arrived = make(chan struct{}, 1)
	id.ours.PSN = randomPSN()
	return id
}

func newRequestID(listener *ID, l *link, news cmcore.Event) *ID {
	id := l.host.newID(listener.space, passiveTypes[news.Offer.Transport], news.ID)
	id.state, id.links, id.device = requested, []*link{l}, l
	id.local, id.peer = news.Local, news.Peer
	id.options = listener.options // they are fixed once it listens
	id.theirs, id.heard, id.ours.Terms = news.Offer, true, news.Offer.Terms
	id.ours.ResponderResources = min(news.Offer.InitiatorDepth, maxReads)
	id.ours.InitiatorDepth = min(news.Offer.ResponderResources, maxReads)
	return id
}

// expect needs id.mu.
func (id *ID) expect(action string, states ...state) error {
	switch {
	case slices.Contains(states, id.state):
		return nil
	case id.state == closed:
		return errClosed
	default:
		return fail(unix.EINVAL, "cannot %s an ID that is %s", action, stateNames[id.state])
	}
}

// Space returns the ID's port space.
func (id *ID) Space() PortSpace { return id.space }

// Type returns the type of QP that the ID connects.
func (id *ID) Type() verbs.QPType { return id.qpType }

// Interface returns the name of the ID's device, or "" while it has none or is
// bound to them all.
func (id *ID) Interface() string {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.device == nil {
		return ""
	}
	return id.device.name
}

// LocalAddr returns this end's address, once it has one.
func (id *ID) LocalAddr() netip.AddrPort {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.local
}

// RemoteAddr returns the peer's address, once there is one.
func (id *ID) RemoteAddr() netip.AddrPort {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.peer
}

// Close rejects or disconnects whatever the ID has under way, frees its port and
// withdraws its unread events. It does not close its QP or change its state.
func (id *ID) Close() error {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.state == closed {
		return nil
	}
	id.state = closed
	if id.cancelResolve != nil {
		id.cancelResolve()
	}
	id.release(id.links)
	var err error
	for group := range id.groups {
		err = errors.Join(err, id.leave(group))
	}
	for _, e := range id.shutMailbox() {
		if e.Listener != nil {
			err = errors.Join(err, e.ID.Close())
		}
	}
	return err
}

// release gives the ID's port back on some links.
func (id *ID) release(links []*link) {
	command := cmcore.Command{Op: cmcore.Close, ID: id.handle}
	for _, l := range links {
		l.enrol(id.handle, nil)
		if !id.claimed {
			l.remind(command)
		} else if _, err := l.call(command); err != nil {
			l.remind(command)
		}
	}
}
