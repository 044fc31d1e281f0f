package ping

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// probeHeaderLen is that of UDP, and of an ICMP echo.
	probeHeaderLen = 8
	// closedPort is traceroute's, on which nothing listens by convention.
	closedPort = 33434
	tries      = 3
	tryTimeout = 400 * time.Millisecond
)

var errSilent = errors.New("the peer answers none")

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

func ipHeaderLen(route rawport.Route) int { return families[route.Peer.Is6()].headerLen }

// echo returns nil if an IP packet of that size gets to the peer whole. It sends an ICMP echo or,
// where this user may not, a datagram that the peer refuses.
func echo(route rawport.Route, size int) error {
	f := families[route.Peer.Is6()]
	for _, kind := range []int{unix.SOCK_DGRAM, unix.SOCK_RAW} {
		if socket, err := connect(route, kind, f.icmp, 0); err == nil {
			defer socket.Close()
			request, isReply := f.echoRequest(size-f.headerLen, kind == unix.SOCK_RAW)
			return exchange(socket, request, isReply)
		}
	}
	if err := knock(route, closedPort, size); !errors.Is(err, unix.ECONNREFUSED) {
		return err
	}
	return nil
}

// refuses reports whether the peer says that nothing has RoCE's port.
func refuses(route rawport.Route) bool {
	return errors.Is(knock(route, wire.UDPPort, shortProbe), unix.ECONNREFUSED)
}

func knock(route rawport.Route, port, size int) error {
	socket, err := connect(route, unix.SOCK_DGRAM, unix.IPPROTO_UDP, port)
	if err != nil {
		return fmt.Errorf("open a UDP socket: %w", err)
	}
	defer socket.Close()
	return exchange(socket, make([]byte, size-ipHeaderLen(route)-probeHeaderLen), func([]byte) bool { return true })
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

func connect(route rawport.Route, kind, protocol, port int) (*os.File, error) {
	f := families[route.Peer.Is6()]
	fd, err := unix.Socket(f.domain, kind|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, protocol)
	if err != nil {
		return nil, err
	}
	var from, to unix.Sockaddr
	if zone := uint32(route.Link.Index); route.Peer.Is6() {
		from, to = &unix.SockaddrInet6{Addr: route.Local.As16(), ZoneId: zone}, &unix.SockaddrInet6{Addr: route.Peer.As16(), ZoneId: zone, Port: port}
	} else {
		from, to = &unix.SockaddrInet4{Addr: route.Local.As4()}, &unix.SockaddrInet4{Addr: route.Peer.As4(), Port: port}
	}
	err = errors.Join(
		unix.SetsockoptInt(fd, f.level, f.reportErrors, 1),
		unix.SetsockoptInt(fd, f.level, f.discoverMTU, unix.IP_PMTUDISC_PROBE),
		unix.Bind(fd, from),
		unix.Connect(fd, to),
	)
	if err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "probe"), nil
}

// exchange returns the error of an ICMP message that comes in place of a reply.
func exchange(socket *os.File, request []byte, isReply func([]byte) bool) error {
	reply := make([]byte, 1<<16)
	for range tries {
		_, err := socket.Write(request)
		err = errors.Join(err, socket.SetReadDeadline(time.Now().Add(tryTimeout)))
		for err == nil {
			var n int
			n, err = socket.Read(reply)
			if err == nil && isReply(reply[:n]) {
				return nil
			}
		}
		// A veth tells the sender that it has dropped a packet.
		if !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, unix.ENOBUFS) {
			return err
		}
	}
	return errSilent
}
