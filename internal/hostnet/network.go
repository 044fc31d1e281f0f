// Package hostnet follows what the kernel knows about one interface: its state,
// its addresses and those of its VLANs, routes and neighbours.
package hostnet

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"sync"
	"sync/atomic"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
)

// State is a snapshot of the interface. It is never modified.
type State struct {
	Name string
	// Port has no P_Keys, and its addresses are in order with no gaps.
	Port driver.Port
	// Speed is in Mbit/s, or 0 if the driver does not know it.
	Speed uint32
	// VLANs has the tag of each address in Port, or 0 for none.
	VLANs map[netip.Addr]wire.VLAN
	// Links are the indices of the interface and of those VLANs.
	Links []int
	// Siblings are the IPv4 addresses of the namespace's other interfaces that may run xroce, in order.
	Siblings []netip.Addr
}

// An Observer hears of changes. It must not call the Network.
type Observer interface {
	// StateChanged gives the first State, and each that differs from the last.
	StateChanged(state State)
	// LinkChanged follows any change to the interface, even one outside State.
	LinkChanged()
	// Lost says that the interface can no longer be followed.
	Lost(cause error)
}

// A Network is the kernel's view from one interface. It is safe for concurrent use.
type Network struct {
	index    int
	observer Observer
	log      *zap.Logger

	netlink   *netlink.Handle
	requests  *nl.SocketHandle // for the requests that Handle lacks
	events    *nl.NetlinkSocket
	solicitor *solicitor

	// speedKnown spares most readings a question that some drivers put to their firmware.
	speedKnown atomic.Bool
	// waysOutdated is set by an event, before the reading that it causes.
	waysOutdated atomic.Bool
	refusals     atomic.Uint64
	outdated     chan struct{}
	closing      chan struct{}
	workers      sync.WaitGroup

	mu     sync.Mutex
	reader viewReader
	view   *view
	// viewOutdated says that a link or an address has changed since view was read.
	viewOutdated bool
	state        State
	paths        map[driver.Ends]*path
	neighbors    map[hop]*neighbor
	newGateway   chan struct{}
	// ways are the kernel's answers since the last event or reading.
	ways     map[driver.Ends]way
	version  uint64
	firewall Firewall
}

// Open starts to follow an interface of the calling thread's network namespace.
// The observer has the first State before Open returns.
func Open(index int, observer Observer, log *zap.Logger) (*Network, error) {
	return open(viewReader{index: index}, observer, log)
}

// OpenForSockets is Open for packets that go through the kernel's own stack. It needs no
// privilege, takes any kind of interface, and leaves VLANs and neighbours to the kernel.
func OpenForSockets(index int, observer Observer, log *zap.Logger) (*Network, error) {
	return open(viewReader{index: index, sockets: true}, observer, log)
}

func open(reader viewReader, observer Observer, log *zap.Logger) (*Network, error) {
	n := &Network{
		reader:    reader,
		index:     reader.index,
		observer:  observer,
		log:       log,
		outdated:  make(chan struct{}, 1),
		closing:   make(chan struct{}),
		paths:     map[driver.Ends]*path{},
		neighbors: map[hop]*neighbor{}, newGateway: make(chan struct{}, 1),
		ways: map[driver.Ends]way{},
	}
	err := n.openSockets()
	if err == nil {
		err = n.Refresh()
	}
	if err != nil {
		n.Close()
		return nil, fmt.Errorf("read the interface's configuration: %w", err)
	}
	n.workers.Go(n.receiveEvents)
	n.workers.Go(n.maintain)
	return n, nil
}

func (n *Network) openSockets() (err error) {
	if n.events, err = nl.Subscribe(unix.NETLINK_ROUTE, eventGroups...); err != nil {
		return err
	}
	if n.netlink, err = netlink.NewHandle(unix.NETLINK_ROUTE); err != nil {
		return err
	}
	socket, err := nl.GetNetlinkSocketAt(netns.None(), netns.None(), unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	n.requests = &nl.SocketHandle{Socket: socket}
	n.reader.handle, n.reader.socket = n.netlink, n.requests
	if !n.reader.sockets {
		n.solicitor, err = newSolicitor()
	}
	return err
}

// Close stops following. Every Follower must be closed first.
func (n *Network) Close() {
	close(n.closing)
	if n.events != nil {
		n.events.Close()
	}
	n.workers.Wait()
	if n.netlink != nil {
		n.netlink.Close()
	}
	if n.requests != nil {
		n.requests.Close()
	}
	if n.solicitor != nil {
		n.solicitor.close()
	}
}

// Refresh reads the interface now, for a caller that must see every change made
// before the call. Otherwise changes are seen a moment after they happen.
func (n *Network) Refresh() error {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.refresh()
}

// LinkOf returns the index of the interface, or of its VLAN, that has an address.
func (n *Network) LinkOf(local netip.Addr) int {
	n.mu.Lock()
	defer n.mu.Unlock()
	if l := n.view.owner(local); l != nil {
		return l.index
	}
	return n.index
}

func (n *Network) refresh() error {
	v, err := n.reader.read()
	if errors.Is(err, errGone) {
		n.observer.Lost(err)
	}
	if err != nil {
		return err
	}
	n.view = v
	n.viewOutdated = false
	clear(n.ways)
	state := v.state()
	if state.Speed = n.state.Speed; !n.speedKnown.Swap(true) {
		state.Speed = readSpeed(n.requests.Socket.GetFd(), state.Name)
	}
	if !reflect.DeepEqual(state, n.state) {
		n.state = state
		n.observer.StateChanged(state)
	}
	return nil
}
