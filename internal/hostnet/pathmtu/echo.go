package pathmtu

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/bpf/abi"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// probeHeaderLen is that of UDP, and of an ICMP echo.
	probeHeaderLen = 8
	// closedPort is traceroute's, on which nothing listens by convention.
	closedPort = 33434
	// shortProbe is the size of an IP packet that any link carries.
	shortProbe = 64
	// A probe is sent again after firstResend, and then at doubling intervals.
	firstResend = 5 * time.Millisecond
)

// ErrSilent says that no probe has been answered by the end of its context.
var ErrSilent = errors.New("the peer answers none")

// A Way leads to one peer. Its sockets are opened in the calling thread's namespace.
type Way struct {
	Local, Peer netip.Addr
	// Link is the index of the interface that has Local.
	Link int
	// Learnt keeps probes within the MTU of the route, and any that the kernel has learnt.
	Learnt bool
}

// A probe is a packet that draws an answer. That is an ICMP echo or, where this user may not
// send one, a datagram that the peer refuses.
type probe struct {
	socket  *os.File
	request []byte
	// size is that of the IP packet.
	size int
	// isReply is nil for a datagram.
	isReply func([]byte) bool
}

// A family has what differs between IPv4 and IPv6.
type family struct {
	domain, icmp, headerLen int
	request, reply          byte
	// These socket options of level report errors, and forbid fragments.
	level, reportErrors, discoverMTU int
}

var families = map[bool]family{
	false: {unix.AF_INET, unix.IPPROTO_ICMP, 20, 8, 0, unix.SOL_IP, unix.IP_RECVERR, unix.IP_MTU_DISCOVER},
	true:  {unix.AF_INET6, unix.IPPROTO_ICMPV6, 40, 128, 129, unix.SOL_IPV6, unix.IPV6_RECVERR, unix.IPV6_MTU_DISCOVER},
}

func ipHeaderLen(way Way) int { return families[way.Peer.Is6()].headerLen }

// Echo returns nil if a short packet gets to the peer, and else the error of any ICMP message.
func (way Way) Echo(ctx context.Context) error {
	p, err := newEcho(way, shortProbe)
	if err != nil {
		return err
	}
	return p.exchange(ctx)
}

// Refuses reports whether the peer says that nothing has RoCE's port.
func (way Way) Refuses(ctx context.Context) bool {
	p, err := newKnock(way, wire.UDPPort, shortProbe)
	return err == nil && p.exchange(ctx) == nil
}

func newEcho(way Way, size int) (probe, error) {
	f := families[way.Peer.Is6()]
	for _, kind := range []int{unix.SOCK_DGRAM, unix.SOCK_RAW} {
		if socket, err := connect(way, kind, f.icmp, 0); err == nil {
			request, isReply := f.echoRequest(size-f.headerLen, kind == unix.SOCK_RAW)
			return probe{socket, request, size, isReply}, nil
		}
	}
	return newKnock(way, closedPort, size)
}

func newKnock(way Way, port, size int) (probe, error) {
	socket, err := connect(way, unix.SOCK_DGRAM, unix.IPPROTO_UDP, port)
	if err != nil {
		return probe{}, fmt.Errorf("open a UDP socket: %w", err)
	}
	return probe{socket: socket, size: size, request: make([]byte, size-ipHeaderLen(way)-probeHeaderLen)}, nil
}

func (f family) echoRequest(length int, raw bool) (request []byte, isReply func([]byte) bool) {
	request = make([]byte, length)
	sequence := uint16(rand.N(1 << 15))
	request[0] = f.request
	binary.BigEndian.PutUint16(request[2:], ^(uint16(f.request)<<8 + sequence)) // the rest is zeros
	binary.BigEndian.PutUint16(request[6:], sequence)
	return request, func(b []byte) bool {
		if raw && f.domain == unix.AF_INET {
			b = b[min(len(b), int(b[0]&0xf)*4):]
		}
		return len(b) == length && b[0] == f.reply && binary.BigEndian.Uint16(b[6:]) == sequence
	}
}

func connect(way Way, kind, protocol, port int) (*os.File, error) {
	f := families[way.Peer.Is6()]
	fd, err := unix.Socket(f.domain, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return nil, err
	}
	var from, to unix.Sockaddr
	if zone := uint32(way.Link); way.Peer.Is6() {
		from, to = &unix.SockaddrInet6{Addr: way.Local.As16(), ZoneId: zone}, &unix.SockaddrInet6{Addr: way.Peer.As16(), ZoneId: zone, Port: port}
	} else {
		from, to = &unix.SockaddrInet4{Addr: way.Local.As4()}, &unix.SockaddrInet4{Addr: way.Peer.As4(), Port: port}
	}
	discovery := unix.IP_PMTUDISC_PROBE
	if way.Learnt {
		discovery = unix.IP_PMTUDISC_DO
	}
	err = errors.Join(
		unix.SetsockoptInt(fd, f.level, f.reportErrors, 1),
		unix.SetsockoptInt(fd, f.level, f.discoverMTU, discovery),
		unix.Bind(fd, from),
		unix.Connect(fd, to),
	)
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "probe"), nil
}

// exchange returns the error of an ICMP message that comes in place of the answer. It closes the probe.
func (p probe) exchange(ctx context.Context) error {
	defer p.socket.Close()
	defer context.AfterFunc(ctx, func() { _ = p.socket.Close() })()
	reply := make([]byte, len(p.request)+abi.MAX_IPV4_LEN)
	for wait := firstResend; ; wait *= 2 {
		_, err := p.socket.Write(p.request)
		if err = p.own(err); err == nil || errors.Is(err, unix.ENOBUFS) { // a veth tells the sender that it has dropped a packet
			err = p.socket.SetReadDeadline(time.Now().Add(wait))
		}
		for err == nil {
			var n int
			if n, err = p.socket.Read(reply); err == nil && p.isReply != nil && p.isReply(reply[:n]) {
				return nil
			}
			err = p.own(err)
		}
		switch {
		case p.isReply == nil && errors.Is(err, unix.ECONNREFUSED):
			return nil
		case ctx.Err() != nil:
			return ErrSilent
		case !errors.Is(err, os.ErrDeadlineExceeded):
			return err
		}
	}
}

// own drops the "too big" that a longer probe has drawn: each raw socket with its addresses gets that.
func (p probe) own(err error) (own error) {
	raw, closed := p.socket.SyscallConn()
	if !errors.Is(err, unix.EMSGSIZE) || closed != nil {
		return err
	}
	closed = raw.Control(func(fd uintptr) {
		for control := make([]byte, 128); ; {
			_, n, _, _, empty := unix.Recvmsg(int(fd), nil, control, unix.MSG_ERRQUEUE)
			if empty != nil {
				return
			}
			var report unix.SockExtendedErr
			_, short := binary.Decode(control[min(n, unix.CmsgLen(0)):n], binary.NativeEndian, &report)
			if short != nil || unix.Errno(report.Errno) == unix.EMSGSIZE && int(report.Info) < p.size {
				own = err
			}
		}
	})
	return errors.Join(own, closed)
}
