package loader

import (
	"fmt"
	"slices"
	"time"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/hostnet/rtlink"
	"github.com/xroce/xroce/internal/namespace"
)

const (
	// linkResetTime bounds the wait for a link that was reset. One that takes
	// longer is left as it is, and shows as a port that is down.
	linkResetTime    = 15 * time.Second
	linkPollInterval = 20 * time.Millisecond
)

// A hook is the places for a program on an interface: XDP and tc ingress. What it
// attaches outlives the process. It stays bound to the network namespace in which
// it was opened.
type hook struct {
	index     int
	socket    *nl.SocketHandle // netlink.Handle can neither name the program to replace nor ask for reasons
	namespace *namespace.Handle
	ingress   ingress
}

func openHook(index int) (*hook, error) {
	socket, err := openNetlink(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	home, err := namespace.Current()
	if err != nil {
		socket.Close()
		return nil, err
	}
	return &hook{index: index, socket: socket, namespace: home, ingress: probeIngress(index)}, nil
}

func openNetlink(protocol int) (*nl.SocketHandle, error) {
	socket, err := nl.GetNetlinkSocketAt(netns.None(), netns.None(), protocol)
	if err != nil {
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	if err := socket.SetExtAck(true); err != nil {
		socket.Close()
		return nil, fmt.Errorf("open netlink: %w", err)
	}
	return &nl.SocketHandle{Socket: socket}, nil
}

func (h *hook) close() {
	h.socket.Close()
	_ = h.namespace.Close() // only a descriptor
}

func (h *hook) link() (netlink.Link, error) { return rtlink.Read(h.socket, h.index) }

// awaitingLink makes a change and, if that took the carrier away, waits for its
// return. Many drivers restart to gain or lose an XDP program, and a copper link
// then negotiates for seconds.
func (h *hook) awaitingLink(change func() error) error {
	const working = unix.IFF_UP | unix.IFF_LOWER_UP | unix.IFF_RUNNING
	flags := func() uint32 {
		link, err := h.link()
		if err != nil {
			return 0
		}
		return link.Attrs().RawFlags & working
	}
	worked := flags() == working
	err := change()
	for deadline := time.Now().Add(linkResetTime); worked && time.Now().Before(deadline); time.Sleep(linkPollInterval) {
		if now := flags(); now == working || now&unix.IFF_UP == 0 {
			break
		}
	}
	return err
}

// swap replaces the program old with next, and fails if old is not attached in
// that mode. Either may be nil.
func (h *hook) swap(mode Mode, old, next *ebpf.Program) error {
	if mode == TC {
		return h.swapTC(old, next)
	}
	return h.swapXDP(mode, old, next)
}

// runs reports whether a program is attached in a mode.
func (h *hook) runs(mode Mode, id ebpf.ProgramID) (bool, error) {
	if mode == TC {
		ids, err := h.tcPrograms()
		return slices.Contains(ids, id), err
	}
	link, err := h.link()
	if err != nil {
		return false, err
	}
	occupant, occupantMode := xdpOccupant(link)
	return occupant == id && occupantMode == mode, nil
}
