// Package tc_test covers what the tc hook adds to the rules: trains, replies by the
// transmit path, and life beside other traffic and other programs.
package tc_test

import (
	"encoding/binary"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

var (
	be        = binary.BigEndian
	noOffload virtioHeader
)

const (
	ethernetLen = 14
	udpLen      = 8
	udpChecksum = 6
	// firstID puts the wrap of IPv4's ID inside most trains.
	firstID = 0xfffe
)

// virtioHeader is struct virtio_net_hdr, which gives a packet socket's frame its offloads.
type virtioHeader struct {
	Flags, GSOType                                    uint8
	HeaderLen, GSOSize, ChecksumStart, ChecksumOffset uint16
}

// lab is a device in tc mode, B, and a bare host that plays its peers by hand.
type lab struct {
	*rig.World
	bare  *testenv.Host
	agent *agent.Agent
}

func startLab(t *testing.T) lab {
	pair := testenv.StartPair(t, testenv.Options{})
	// The peer then gets the device's trains as a wire has them.
	xrocetest.Run(t, pair.B.Namespace, "ethtool", "-K", pair.B.Interface, "tx-udp-segmentation", "off")
	a := xrocetest.Attach(t, pair.B, agent.Config{Mode: loader.TC})
	return lab{&rig.World{B: rig.Open(t, pair.B, a)}, pair.A, a}
}

// A peer sends and receives through a packet socket.
type peer struct {
	*rig.Case
	socket   int
	envelope wire.Envelope
	// idStep is what each datagram of a train adds to the IPv4 ID under its ICRC.
	idStep uint16
	// flows are those whose replies count, by the peer's QP number.
	flows map[wire.QPN]bool
}

// A flow is a connection from the peer to a QP of the device.
type flow struct {
	*rig.End
	peerQPN wire.QPN
	psn     wire.PSN
}

// A packet is from its BTH on.
type packet struct {
	wire.Header
	payload []byte
}

func (l lab) newPeer(c *rig.Case) *peer {
	p := &peer{Case: c, idStep: 1, flows: map[wire.QPN]bool{}, envelope: wire.Envelope{
		SourceMAC: wire.MAC(l.bare.MAC), DestMAC: wire.MAC(c.B.Host.MAC),
		Source: l.bare.IPv4, Dest: c.Addr(c.B), HopLimit: 9, SourcePort: 1234,
	}}
	if c.IPv6 {
		p.envelope.Source = l.bare.IPv6
	}
	xrocetest.Do(c.T, l.bare.Namespace, func() (err error) {
		p.socket, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		return err
	})
	c.Cleanup(func() { c.Check(unix.Close(p.socket)) })
	c.Check(unix.SetsockoptInt(p.socket, unix.SOL_PACKET, unix.PACKET_VNET_HDR, 1))
	c.Check(unix.SetsockoptInt(p.socket, unix.SOL_PACKET, unix.PACKET_AUXDATA, 1))
	all := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
	c.Check(unix.Bind(p.socket, &unix.SockaddrLinklayer{Protocol: all, Ifindex: l.bare.Index}))
	return p
}

// connect returns a flow whose first request, of which the library hears, has been answered.
func (p *peer) connect() *flow {
	f := &flow{End: p.NewEnd(p.B, verbs.QPConfig{}), psn: rig.FirstPSN}
	f.peerQPN = f.Number() + 1
	f.RaiseTo(verbs.ReadyToSend, p.envelope.Source, f.peerQPN)
	p.flows[f.peerQPN] = true
	first := f.request(wire.Write, 0, 0)
	p.sendLone(first)
	p.wantAck(f, wire.Ack, first.PSN)
	p.ResetCounts()
	return f
}

// request returns the flow's next packet, which is a whole message about the MR.
func (f *flow) request(operation wire.Operation, offset, length int) packet {
	h := wire.Header{
		Opcode: wire.OpcodeFor(wire.RC, operation, wire.First|wire.Last), MigReq: true, AckReq: true, PKey: wire.DefaultPKey,
		DestQPN: f.Number(), PSN: f.psn, Key: f.MR.Key(), Address: f.MR.Addr() + uint64(offset), Length: uint32(length), Operand: 1,
	}
	f.psn = f.psn.Add(1)
	return packet{Header: h}
}

// datagram returns a packet's frame, with the IPv4 ID under its ICRC.
func (p *peer) datagram(packet packet, id uint16) (frame []byte, headers int) {
	template := p.envelope.Template()
	frame = template.Frame(&packet.Header, packet.payload)
	frame = frame[:template.BTHOffset()+wire.PacketLen(packet.Opcode, len(packet.payload))+wire.ICRCLen]
	ip := frame[len(template.Link()):]
	if !p.IPv6 {
		be.PutUint16(ip[4:], id)
	}
	setLengths(ip)
	end := len(ip) - wire.ICRCLen
	binary.LittleEndian.PutUint32(ip[end:], wire.ICRC(ip[:end]))
	return frame, template.BTHOffset()
}

// udpOf returns the UDP datagram in an IP one, and its pseudo-header's sum.
func udpOf(ip []byte) (udp []byte, sum uint16) {
	addresses := ip[12:20]
	if udp = ip[20:]; ip[0]>>4 == 6 {
		addresses = ip[8:40]
		udp = ip[40:]
	}
	return udp, onesSum(addresses, be.AppendUint32(nil, unix.IPPROTO_UDP<<16|uint32(len(udp))))
}

func onesSum(parts ...[]byte) uint16 {
	sum := uint32(0)
	for word := range slices.Chunk(slices.Concat(parts...), 2) {
		sum += uint32(be.Uint16(word))
		sum = sum>>16 + sum&0xffff
	}
	return uint16(sum)
}

func setLengths(ip []byte) {
	udp, _ := udpOf(ip)
	be.PutUint16(udp[4:], uint16(len(udp)))
	if ip[0]>>4 == 6 {
		be.PutUint16(ip[4:], uint16(len(udp)))
		return
	}
	be.PutUint16(ip[2:], uint16(len(ip)))
	be.PutUint16(ip[10:], 0)
	be.PutUint16(ip[10:], ^onesSum(ip[:20]))
}

// A buffer is a frame as a UDP socket leaves it: unsegmented, and with its checksum to finish.
type buffer struct {
	frame           []byte
	headers, stride int
}

// segment returns the bytes of the train's i'th packet, and all that follow.
func (b buffer) segment(i int) []byte { return b.frame[b.headers+i*b.stride:] }

func (p *peer) train(packets ...packet) (b buffer) {
	b.frame, b.headers = p.datagram(packets[0], firstID)
	b.stride = len(b.frame) - b.headers
	id := uint16(firstID)
	for _, packet := range packets[1:] {
		id += p.idStep
		frame, _ := p.datagram(packet, id)
		b.frame = append(b.frame, frame[b.headers:]...)
	}
	template := p.envelope.Template()
	ip := b.frame[len(template.Link()):]
	setLengths(ip)
	udp, sum := udpOf(ip)
	be.PutUint16(udp[udpChecksum:], sum)
	return b
}

func (p *peer) send(b buffer) {
	header := virtioHeader{
		Flags: unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, HeaderLen: uint16(b.headers), ChecksumStart: uint16(b.headers - udpLen), ChecksumOffset: udpChecksum,
	}
	if len(b.segment(0)) > b.stride {
		header.GSOType = unix.VIRTIO_NET_HDR_GSO_UDP_L4
		header.GSOSize = uint16(b.stride)
	}
	p.write(header, b.frame)
}

// sendLone sends a packet as a NIC does, with no UDP checksum.
func (p *peer) sendLone(packet packet) {
	frame, _ := p.datagram(packet, 0)
	p.write(noOffload, frame)
}

func (p *peer) sendChecksummed(packet packet) {
	frame, headers := p.datagram(packet, 0)
	udp, pseudo := udpOf(frame[ethernetLen:])
	be.PutUint16(frame[headers-udpLen+udpChecksum:], ^onesSum(be.AppendUint16(nil, pseudo), udp))
	p.write(noOffload, frame)
}

func (p *peer) write(header virtioHeader, frame []byte) {
	p.Helper()
	_, err := unix.Write(p.socket, append(rig.Must(binary.Append(nil, binary.NativeEndian, header)), frame...))
	p.Check(err)
}

// A reply is a packet that the device has sent.
type reply struct {
	wire.Packet
	ip     []byte
	tagged bool
}

// next waits for the next reply to one of the peer's flows.
func (p *peer) next() (r reply) {
	p.Helper()
	for deadline := time.Now().Add(xrocetest.Patience); time.Now().Before(deadline); {
		if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(p.socket), Events: unix.POLLIN}}, 100); n < 1 {
			continue
		}
		frame, control := make([]byte, 2048), make([]byte, 128)
		n, controlLen, _, _, err := unix.Recvmsg(p.socket, frame, control, 0)
		p.Check(err)
		frame = frame[binary.Size(virtioHeader{}):n]
		if r.Parse(frame) != nil || !p.flows[r.DestQPN] {
			continue
		}
		if !r.ICRCOK || r.DestMAC != p.envelope.SourceMAC || r.SourceMAC != p.envelope.DestMAC || r.Dest != p.envelope.Source {
			p.Fatalf("a reply is damaged or misaddressed: %+v", r.Packet)
		}
		var aux unix.TpacketAuxdata
		rig.Must(binary.Decode(rig.Must(unix.ParseSocketControlMessage(control[:controlLen]))[0].Data, binary.NativeEndian, &aux))
		r.ip = frame[ethernetLen:]
		r.tagged = aux.Status&unix.TP_STATUS_VLAN_VALID != 0
		return r
	}
	p.Fatal("no reply came")
	return r
}

func (p *peer) wantAck(f *flow, syndrome wire.Syndrome, psn wire.PSN) reply {
	p.Helper()
	r := p.next()
	if r.DestQPN != f.peerQPN || r.Opcode.Layout().Operation != wire.Acknowledge || r.Syndrome != syndrome || r.PSN != psn {
		p.Fatalf("got %+v, want syndrome %#x for PSN %#x of QP %#x", r.Header, syndrome, psn, f.peerQPN)
	}
	return r
}

// awaitAck skips the ACKs of earlier packets, which the library may send.
func (p *peer) awaitAck(psn wire.PSN) {
	p.Helper()
	for r := p.next(); r.PSN != psn; r = p.next() {
		if r.Syndrome != wire.Ack {
			p.Fatalf("got %+v", r.Header)
		}
	}
}

// awaitCount waits for a counter to rise by so much, and no further.
func (p *peer) awaitCount(name string, want int) {
	p.Helper()
	p.Await(name, func() bool { return p.Counted(p.B, name) >= want })
	p.WantCount(p.B, name, want)
}
