// Package rawport exchanges single RoCEv2 packets with one peer, with no QP behind them.
// It is for tools that choose every number themselves.
//
// Packets leave by a UDP socket. They arrive on UDP port 4791, which takes no privilege,
// or, where an xroce device has that port's packets, through that device's capture.
package rawport

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	hopLimit = 64
	// frameRoom is the most that a frame adds to a packet.
	frameRoom = 128
)

// A Packet is one that has come from the peer.
type Packet struct {
	wire.Packet
	// Bytes is from the BTH through the pad. It is nil if the packet is shorter than its
	// headers say, and the Header is then zero.
	Bytes []byte
	// Frame holds all of it, from an Ethernet header on.
	Frame []byte
	At    time.Time
}

// Parse returns false unless the frame, which the Packet then owns, is RoCEv2.
func Parse(frame []byte, at time.Time) (*Packet, bool) {
	p := &Packet{Frame: frame, At: at}
	err := p.Parse(frame)
	if err == nil {
		payload := cap(frame) - cap(p.Payload)
		bth := payload - int(p.Opcode.Layout().Payload)
		pad := int(frame[bth+1] >> 4 & 3)
		p.Bytes = frame[bth : payload+len(p.Payload)+pad]
	}
	return p, !errors.Is(err, wire.ErrNotRoCE)
}

// Marks are what a packet has beyond its own bytes.
type Marks struct {
	// TrafficClass includes the ECN bits.
	TrafficClass uint8
	BadICRC      bool
}

// Frame puts a packet, given from its BTH through its pad, into a frame.
func Frame(e wire.Envelope, packet []byte, marks Marks) []byte {
	e.TrafficClass, e.HopLimit = marks.TrafficClass, hopLimit
	template := e.Template()
	frame := make([]byte, frameRoom+len(packet))
	frame = frame[:template.SealPacket(frame, copy(template.Put(frame), packet))]
	if marks.BadICRC {
		icrc := frame[template.BTHOffset()+len(packet):]
		binary.LittleEndian.PutUint32(icrc, ^binary.LittleEndian.Uint32(icrc))
	}
	return frame
}

// Encode returns a packet from its BTH through its pad.
func Encode(h *wire.Header, payload []byte) []byte {
	packet := make([]byte, wire.PacketLen(h.Opcode, len(payload)))
	copy(wire.PutPacket(packet, h, len(payload)), payload)
	return packet
}

// A Port is safe for concurrent use.
type Port struct {
	Route
	source io.Closer
	// failed has the error that ended reception.
	failed chan error

	mu           sync.Mutex
	sender       *net.UDPConn
	envelope     wire.Envelope
	trafficClass uint8
}

// Open calls receive, on a goroutine of its own, with each packet that the peer sends to
// the local address. qpn is the QP that the caller expects them for.
func Open(route Route, qpn wire.QPN, receive func(*Packet)) (_ *Port, err error) {
	p := &Port{Route: route, failed: make(chan error, 1)}
	if p.sender, err = p.listen(0, senderOptions[route.Local.Is6()]); err != nil {
		return nil, err
	}
	p.envelope = wire.Envelope{Source: route.Local, Dest: route.Peer, SourcePort: p.sender.LocalAddr().(*net.UDPAddr).AddrPort().Port()}
	p.dismissIdleAgent()
	if p.Agent != nil {
		p.source, err = p.fromCapture(qpn, receive)
	} else {
		p.source, err = p.fromSocket(receive)
	}
	if err != nil {
		return nil, errors.Join(err, p.sender.Close())
	}
	return p, nil
}

type option struct{ level, name, value int }

// senderOptions is indexed by whether the socket is for IPv6. A socket that is not connected and
// never fragments sends IPv4 ID 0, as the ICRC takes for granted.
var senderOptions = map[bool][]option{
	false: {{unix.SOL_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_PROBE}, {unix.SOL_SOCKET, unix.SO_NO_CHECK, 1}},
	true:  {{unix.SOL_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_PROBE}, {unix.SOL_IPV6, unix.IPV6_DONTFRAG, 1}},
}

func (p *Port) listen(port uint16, options []option) (*net.UDPConn, error) {
	conn, err := net.ListenUDP("udp", net.UDPAddrFromAddrPort(netip.AddrPortFrom(p.Zoned(p.Local), port)))
	if err != nil {
		return nil, err
	}
	if err := set(conn, options...); err != nil {
		return nil, errors.Join(err, conn.Close())
	}
	return conn, nil
}

func set(conn *net.UDPConn, options ...option) error {
	raw, err := conn.SyscallConn()
	if err != nil {
		return err
	}
	var errs []error
	err = raw.Control(func(fd uintptr) {
		for _, o := range options {
			errs = append(errs, unix.SetsockoptInt(int(fd), o.level, o.name, o.value))
		}
	})
	if err = errors.Join(append(errs, err)...); err != nil {
		return fmt.Errorf("set up a UDP socket: %w", err)
	}
	return nil
}

// Send sends a packet, given from its BTH through its pad, and returns it as a frame.
func (p *Port) Send(packet []byte, marks Marks) (frame []byte, err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if marks.TrafficClass != p.trafficClass {
		class := option{unix.SOL_IP, unix.IP_TOS, int(marks.TrafficClass)}
		if p.Local.Is6() {
			class.level, class.name = unix.SOL_IPV6, unix.IPV6_TCLASS
		}
		if err := set(p.sender, class); err != nil {
			return nil, err
		}
		p.trafficClass = marks.TrafficClass
	}
	frame = Frame(p.envelope, packet, marks)
	template := p.envelope.Template()
	datagram := frame[template.BTHOffset():][:len(packet)+wire.ICRCLen]
	if _, err := p.sender.WriteToUDPAddrPort(datagram, netip.AddrPortFrom(p.Zoned(p.Peer), wire.UDPPort)); err != nil {
		return nil, fmt.Errorf("send to %s: %w", p.Peer, innermost(err))
	}
	return slices.Clip(frame), nil
}

// Failed has an error once nothing more can be received.
func (p *Port) Failed() <-chan error { return p.failed }

// Close returns after the last call of receive.
func (p *Port) Close() error { return errors.Join(p.source.Close(), p.sender.Close()) }
