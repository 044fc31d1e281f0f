package loader

import (
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/hostnet/rtlink"
)

// programPrefix starts the name of every xroce program, whatever its version.
const programPrefix = "xroce"

const (
	// linkResetTime bounds the wait for a link that was reset. One that takes
	// longer is left as it is, and shows as a port that is down.
	linkResetTime    = 15 * time.Second
	linkPollInterval = 20 * time.Millisecond
)

// A hook is the place of an XDP program on an interface. It works through
// netlink, so what it attaches outlives the process, and it stays bound to the
// network namespace in which it was opened.
type hook struct {
	index  int
	socket *nl.SocketHandle // netlink.Handle can neither name the program to replace nor ask for reasons
}

func openHook(index int) (*hook, error) {
	socket, err := openNetlink(unix.NETLINK_ROUTE)
	if err != nil {
		return nil, err
	}
	return &hook{index, socket}, nil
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

func (h *hook) close() { h.socket.Close() }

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

// swap replaces the program old with next, and fails if old is not the one
// attached. Either may be nil.
func (h *hook) swap(mode Mode, old, next *ebpf.Program) error {
	fd := func(p *ebpf.Program) []byte {
		if p == nil {
			return nl.Uint32Attr(^uint32(0))
		}
		return nl.Uint32Attr(uint32(p.FD()))
	}
	flags := uint32(unix.XDP_FLAGS_REPLACE | unix.XDP_FLAGS_DRV_MODE)
	if mode == Generic {
		flags = unix.XDP_FLAGS_REPLACE | unix.XDP_FLAGS_SKB_MODE
	}
	target := nl.NewIfInfomsg(unix.AF_UNSPEC)
	target.Index = int32(h.index)
	xdp := nl.NewRtAttr(unix.IFLA_XDP|unix.NLA_F_NESTED, nil)
	xdp.AddRtAttr(unix.IFLA_XDP_FD, fd(next))
	xdp.AddRtAttr(unix.IFLA_XDP_EXPECTED_FD, fd(old))
	xdp.AddRtAttr(unix.IFLA_XDP_FLAGS, nl.Uint32Attr(flags))

	request := nl.NewNetlinkRequest(unix.RTM_SETLINK, unix.NLM_F_ACK)
	request.Sockets = map[int]*nl.SocketHandle{unix.NETLINK_ROUTE: h.socket}
	request.AddData(target)
	request.AddData(xdp)
	_, err := request.Execute(unix.NETLINK_ROUTE, 0)
	return err
}

// occupant returns the ID and mode of the program on a link. The ID is 0 if
// there is none, or if there are several.
func occupant(link netlink.Link) (ebpf.ProgramID, Mode) {
	xdp := link.Attrs().Xdp
	if xdp == nil {
		return 0, Auto
	}
	if xdp.AttachMode == nl.XDP_ATTACHED_SKB {
		return ebpf.ProgramID(xdp.ProgId), Generic
	}
	return ebpf.ProgramID(xdp.ProgId), Native
}

// A ForeignProgramError says that an interface's XDP program is someone else's.
type ForeignProgramError struct{ iface, program string }

func (e *ForeignProgramError) Error() string {
	return fmt.Sprintf("%s already runs %s, and has room for only one; stop whatever attached it, or remove it with `ip link set dev %[1]s xdp off`",
		e.iface, e.program)
}

// leftover returns the xroce program on the interface, or nil if it has no program.
func (h *hook) leftover() (*ebpf.Program, Mode, error) {
	link, err := h.link()
	if err != nil {
		return nil, Auto, err
	}
	attrs := link.Attrs()
	if attrs.Xdp == nil || !attrs.Xdp.Attached {
		return nil, Auto, nil
	}
	id, mode := occupant(link)
	if id == 0 {
		return nil, Auto, &ForeignProgramError{attrs.Name, "other XDP programs"}
	}
	program, err := ebpf.NewProgramFromID(id)
	if errors.Is(err, unix.EPERM) {
		return nil, Auto, fmt.Errorf("%s runs XDP program %d, and inspecting it takes CAP_SYS_ADMIN; run this as root", attrs.Name, id)
	}
	if err != nil {
		return nil, Auto, fmt.Errorf("inspect XDP program %d on %s: %w", id, attrs.Name, err)
	}
	info, err := program.Info()
	if err == nil && !strings.HasPrefix(info.Name, programPrefix) {
		err = &ForeignProgramError{attrs.Name, fmt.Sprintf("the XDP program %q (id %d)", info.Name, id)}
	}
	if err != nil {
		return nil, Auto, errors.Join(err, program.Close())
	}
	return program, mode, nil
}

// RemoveLeftover removes the program that a dead agent left on an interface of
// the calling thread's network namespace, and reports whether there was one.
// The caller must know that no agent is alive there.
func RemoveLeftover(index int) (bool, error) {
	h, err := openHook(index)
	if err != nil {
		return false, err
	}
	defer h.close()
	program, mode, err := h.leftover()
	if program == nil {
		return false, err
	}
	defer program.Close()
	if err := h.awaitingLink(func() error { return h.swap(mode, program, nil) }); err != nil {
		return false, fmt.Errorf("remove the XDP program: %w", err)
	}
	return true, nil
}
