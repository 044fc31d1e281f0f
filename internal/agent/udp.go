package agent

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/link/udp"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

const (
	// bindInterval is how often a port that another holds is tried again.
	bindInterval = time.Second
	// spareSlots go round beside those in use. Each costs a socket.
	spareSlots = 32
	// captureTimeout is how long a context waits for the reader of a capture. It is
	// well below the usual ACK timeout.
	captureTimeout = 20 * time.Millisecond
)

// A socketBackend gives each context a UDP socket of one SO_REUSEPORT group, and needs
// no privilege. It serves one user, since any member can steer the group's packets.
type socketBackend struct {
	agent  *Agent
	memory memfdDevice
	// Contexts write captured frames to captureIn.
	captureIn, captureOut *os.File

	mu    sync.Mutex
	group *udp.Group
	bound bool
}

func newSocketBackend(a *Agent) *socketBackend {
	return &socketBackend{agent: a, memory: memfdDevice{contexts: map[*memfdMaps]struct{}{}}}
}

func (b *socketBackend) open(iface *net.Interface) (err error) {
	a := b.agent
	if err := b.claim(iface); err != nil {
		return err
	}
	if err := b.openCapture(); err != nil {
		return err
	}
	b.group = udp.NewGroup(a.index)
	a.network, err = hostnet.OpenForSockets(a.index, (*observer)(a), a.log)
	return err
}

// claim listens before it looks for other agents, as they do, so one of two sees the other.
func (b *socketBackend) claim(iface *net.Interface) (err error) {
	a := b.agent
	address, others := protocol.UserAddress(a.index), protocol.Address(a.index)
	if a.config.OnDemand {
		address = protocol.OnDemandAddress(a.index)
	}
	if a.listener, err = client.ListenAt(iface, address); err != nil {
		return err
	}
	if client.Answers(iface, others) || a.config.OnDemand && client.Answers(iface, protocol.UserAddress(a.index)) {
		return client.AlreadyAttached(iface.Name)
	}
	if loader.HasLeftover(a.index) {
		return fmt.Errorf("%w on %s, but its program still takes the packets; run `xroce attach %[2]s` or `xroce detach %[2]s`", client.ErrNoAgent, iface.Name)
	}
	if a.config.OnDemand {
		return nil
	}
	return dismiss(iface, protocol.OnDemandAddress(a.index))
}

func (b *socketBackend) openCapture() error {
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	b.captureIn, b.captureOut = os.NewFile(uintptr(ends[0]), "capture"), os.NewFile(uintptr(ends[1]), "capture")
	const wish = 32 << 20 // net.core.wmem_max has the last word
	timeout := unix.NsecToTimeval(int64(captureTimeout))
	return errors.Join(
		unix.SetsockoptInt(ends[0], unix.SOL_SOCKET, unix.SO_SNDBUF, wish),
		unix.SetsockoptTimeval(ends[0], unix.SOL_SOCKET, unix.SO_SNDTIMEO, &timeout),
		unix.SetNonblock(ends[1], true),
	)
}

// start does not fail for the port, which traffic within the host does not need.
func (b *socketBackend) start() error {
	a := b.agent
	a.log.Info("attached", zap.Stringer("mode", loader.Socket))
	if err := b.bind(); !errors.Is(err, unix.EADDRINUSE) {
		return err
	}
	a.warn("cannot reach other hosts", b.reachesNetwork())
	a.background.Go(func() {
		for b.bind() != nil {
			select {
			case <-a.stopping:
				return
			case <-time.After(bindInterval):
			}
		}
	})
	return nil
}

func (b *socketBackend) bind() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.bound {
		return nil
	}
	if b.group == nil {
		return errContextClosed
	}
	err := b.agent.namespace.Do(b.group.Bind)
	b.bound = err == nil
	return err
}

func (b *socketBackend) reachesNetwork() error {
	a := b.agent
	if err := b.bind(); !errors.Is(err, unix.EADDRINUSE) {
		return err
	}
	holder := unknownHolder
	_ = a.namespace.Do(func() error { // It has just worked.
		holder = portHolder(a.index)
		return nil
	})
	return fmt.Errorf("%s holds UDP port %d on %s, so only this user's programs on this host can be reached; free the port, or use another interface or network namespace",
		holder, wire.UDPPort, a.name())
}

// stop frees the port before the listener, so that the next agent finds it free.
func (b *socketBackend) stop(bool) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	group := b.group
	if b.group = nil; group == nil {
		return nil
	}
	return group.Close()
}

func (b *socketBackend) close(bool) {
	_ = errors.Join(b.captureIn.Close(), b.captureOut.Close()) // They may never have been opened.
}

// stateChanged has nothing to do: each responder takes its addresses from the port.
func (b *socketBackend) stateChanged() {}

func (b *socketBackend) describe(status *protocol.Status) {
	describeSockets(status, b.agent.config)
	if err := b.reachesNetwork(); err != nil {
		status.PortError = err.Error()
	}
}

func describeSockets(status *protocol.Status, config Config) {
	status.Mode, status.OnDemand = loader.Socket.String(), config.OnDemand
	switch {
	case config.OnDemand:
		status.ModeReason = "nothing is attached, so programs use UDP sockets"
	case config.Mode == loader.Socket:
		status.ModeReason = "it was asked for"
	default:
		status.ModeReason = "the interface has no Ethernet header"
	}
}

func (b *socketBackend) slots(open int) int { return min(open+spareSlots, maps.MaxContexts) }

func (b *socketBackend) contextCost() int { return memfdCost() }

func (b *socketBackend) newContext(t *tenant) ([]*os.File, error) {
	context, err := b.memory.newContext(t.slot)
	if err != nil {
		return nil, err
	}
	t.context = context
	t.disableAtEnd()
	shared, err := context.Files()
	if err != nil {
		return nil, err
	}
	captures, err := loader.Duplicate(int(b.captureIn.Fd()))
	if err != nil {
		return nil, errors.Join(err, shared.Close())
	}
	socket, err := b.socket(t.slot)
	if err != nil {
		return nil, errors.Join(err, captures.Close(), shared.Close())
	}
	t.setTransmit(protocol.UDPSocket, noQueue)
	return append([]*os.File{socket, captures}, shared.List()...), nil
}

func (b *socketBackend) socket(slot maps.Slot) (socket *os.File, err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	err = b.agent.namespace.Do(func() (err error) {
		socket, err = b.group.Socket(slot)
		return err
	})
	return socket, err
}

// setGroup keeps to the limit of the other modes. Each responder has its own members.
func (b *socketBackend) setGroup(group netip.Addr, members []wire.QPN) error {
	if len(members) > maps.MaxGroupMembers {
		return fmt.Errorf("group %s has reached the limit of %d QPs", group, maps.MaxGroupMembers)
	}
	if len(members) > 0 && len(b.agent.groups.groups) > maps.MaxGroups {
		return fmt.Errorf("join group %s: the limit is %d groups", group, maps.MaxGroups)
	}
	return nil
}

func (b *socketBackend) counters() (map[string]uint64, error) { return b.memory.counters() }

func (b *socketBackend) startCapture() (*os.File, error) {
	out := int(b.captureOut.Fd())
	for stale := make([]byte, 1); ; { // what the last capture left unread
		if _, _, err := unix.Recvfrom(out, stale, unix.MSG_DONTWAIT); err != nil {
			break
		}
	}
	file, err := loader.Duplicate(out)
	b.memory.setCapturing(err == nil)
	return file, err
}

func (b *socketBackend) stopCapture() error {
	b.memory.setCapturing(false)
	return nil
}
