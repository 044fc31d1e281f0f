package xdp_test

import (
	"bytes"
	"encoding/binary"
	"net/netip"
	"slices"
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

const ipAt = 14

func (p *probe) udpAt() int {
	if p.IPv6 {
		return ipAt + 40
	}
	return ipAt + 20
}

// reseal puts right the checks of a frame that has been edited.
func (p *probe) reseal(frame []byte) []byte {
	if !p.IPv6 {
		ip, sum := frame[ipAt:][:20], 0
		ip[10], ip[11] = 0, 0
		for word := range slices.Chunk(ip, 2) {
			sum += int(binary.BigEndian.Uint16(word))
		}
		binary.BigEndian.PutUint16(ip[10:], uint16(0xffff-sum%0xffff))
	}
	end := len(frame) - wire.ICRCLen
	binary.LittleEndian.PutUint32(frame[end:], wire.ICRC(frame[ipAt:end]))
	return frame
}

func TestSilentDrops(t *testing.T) {
	w := rig.InKernel(t)
	for _, d := range []struct {
		name, counter string
		// header edits the fields, and frame the bytes.
		header func(*probe, *wire.Header)
		frame  func(p *probe, frame []byte) []byte
	}{
		{name: "ICRC", counter: "drop_bad_icrc", frame: func(_ *probe, f []byte) []byte { f[len(f)-1] ^= 1; return f }},
		{name: "version", counter: "drop_bad_version", frame: func(p *probe, f []byte) []byte { f[p.udpAt()+9] |= 1; return p.reseal(f) }},
		{name: "cut short", counter: "drop_bad_length", frame: func(_ *probe, f []byte) []byte { return f[:len(f)-1] }},
		{name: "UDP length", counter: "drop_bad_length", frame: func(p *probe, f []byte) []byte { f[p.udpAt()+5] -= 4; return p.reseal(f) }},
		{name: "no room for its headers", counter: "drop_bad_length", frame: func(p *probe, f []byte) []byte { f[p.udpAt()+8] = 0x14; return p.reseal(f) }},
		{name: "P_Key", counter: "drop_bad_pkey", header: func(_ *probe, h *wire.Header) { h.PKey = 0x8001 }},
		{name: "QP 0", counter: "drop_unknown_qp", header: func(_ *probe, h *wire.Header) { h.DestQPN = 0 }},
		{name: "multicast QP", counter: "drop_unknown_qp", header: func(_ *probe, h *wire.Header) { h.DestQPN = wire.MulticastQPN }},
		{name: "QP of no context", counter: "drop_unknown_qp", header: func(_ *probe, h *wire.Header) { h.DestQPN ^= 1 << 20 }},
		{name: "QP never made", counter: "drop_unknown_qp", header: func(_ *probe, h *wire.Header) { h.DestQPN ^= 1 << 13 }},
		{name: "service", counter: "drop_wrong_service", header: func(_ *probe, h *wire.Header) { h.Opcode |= 0x20 }},
		{name: "source", counter: "drop_wrong_peer", header: func(p *probe, _ *wire.Header) { p.envelope.Source = p.envelope.Source.Prev() }},
		{name: "destination", counter: "drop_wrong_peer", header: func(p *probe, _ *wire.Header) {
			p.envelope.Source, p.envelope.Dest = p.A.IPv4, p.B.Sim.Host.SecondIPv4
		}},
		{name: "QP in Init", counter: "drop_qp_state", header: func(p *probe, h *wire.Header) {
			other := p.NewEnd(p.B, verbs.QPConfig{})
			other.Raise(verbs.Init, p.peer)
			h.DestQPN = other.Number()
		}},
	} {
		w.Each(t, d.name, func(c *rig.Case) {
			p := probeResponder(c, verbs.RC)
			good, envelope := p.header(0x0a, 8), p.envelope
			h := good
			if d.header != nil {
				d.header(p, &h)
			}
			frame := p.frame(h, message(1, 8))
			if d.frame != nil {
				frame = d.frame(p, frame)
			}
			p.wantVerdict(p.inject(frame), simnet.Drop)
			p.take()
			c.WantCount(c.B, d.counter, 1)
			c.Untouched(p.qp.MR.Bytes())

			// Neither the PSN nor the state has moved.
			p.envelope = envelope
			p.send(good, message(2, 8))
			p.wantAnswer(wire.Ack, good.PSN)
			c.Holds(p.qp.Bytes(0, 8), 2)
		})
	}
	for name, spoil := range map[string]func(p *probe, frame []byte){
		"IPv4 checksum":       func(_ *probe, f []byte) { f[ipAt+10] ^= 1 },
		"first IPv4 fragment": func(p *probe, f []byte) { f[ipAt+6] = 0x20; p.reseal(f) },
	} {
		w.Once(t, name, func(c *rig.Case) {
			p := probeResponder(c, verbs.RC)
			frame := p.frame(p.header(0x0a, 8), message(1, 8))
			spoil(p, frame)
			p.wantVerdict(p.inject(frame), simnet.Drop)
			c.WantCount(c.B, "drop_bad_ip_header", 1)
		})
	}
}

func TestOtherTrafficPassesUntouched(t *testing.T) {
	rig.InKernel(t).Each(t, "frames", func(c *rig.Case) {
		p := probeResponder(c, verbs.RC)
		h, ours := p.header(0x0a, 8), p.envelope
		edited := func(at int, value byte) []byte {
			frame := p.frame(h, message(1, 8))
			frame[at] = value
			return frame
		}
		addressed := func(dest netip.Addr, vlan wire.VLAN) []byte {
			p.envelope.Dest, p.envelope.VLAN = dest, vlan
			defer func() { p.envelope = ours }()
			return p.frame(h, message(1, 8))
		}
		protocolAt := map[bool]int{false: ipAt + 9, true: ipAt + 6}[c.IPv6]
		frames := map[string][]byte{
			"another EtherType":   edited(13, 0x06),
			"TCP":                 edited(protocolAt, 6),
			"another UDP port":    edited(p.udpAt()+3, 0xb8),
			"another IP version":  edited(ipAt, 0x55),
			"another host's RoCE": addressed(ours.Dest.Next(), 0),
			"another VLAN's RoCE": addressed(ours.Dest, 100),
			"a group not joined":  addressed(c.Group(), 0),
			"no whole UDP header": p.frame(h, nil)[:p.udpAt()+7],
			"a bare header":       p.frame(h, nil)[:ipAt+4],
		}
		if !c.IPv6 {
			frames["a later fragment"] = edited(ipAt+7, 1)
		}
		for name, frame := range frames {
			if verdict, out := c.B.Sim.Host.Inject(slices.Clone(frame)); verdict != simnet.Pass || !bytes.Equal(out, frame) {
				c.Errorf("%s: verdict %v and frame % x", name, verdict, out)
			}
		}
		c.WantCount(c.B, "rx_packets", 0)
		c.Untouched(p.qp.MR.Bytes())
	})
}

func TestWhatTheICRCCovers(t *testing.T) {
	w := rig.InKernel(t)
	// The two lengths take the two ways of computing it.
	for name, length := range map[string]int{"short": 61, "long": mtu} {
		w.Each(t, name+"/every other bit", func(c *rig.Case) {
			p := probeResponder(c, verbs.RC)
			frame, variant := p.frame(p.header(0x0a, length), message(1, length)), p.variantBits()
			for bit := ipAt * 8; bit < len(frame)*8; bit++ {
				if mask := byte(1) << (bit % 8); variant[bit/8]&mask == 0 {
					frame[bit/8] ^= mask
					p.inject(frame)
					frame[bit/8] ^= mask
				}
			}
			p.take()
			c.Untouched(p.qp.MR.Bytes())
		})
		w.Each(t, name+"/not what routers change", func(c *rig.Case) {
			p := probeResponder(c, verbs.RC)
			h := p.header(0x0a, length)
			frame := p.frame(h, message(1, length))
			icrc := slices.Clone(frame[len(frame)-wire.ICRCLen:])
			for at, mask := range p.variantBits() {
				frame[at] ^= mask &^ 0x33 // stays clear of the ECN field, which would draw a CNP
			}
			copy(p.reseal(frame)[len(frame)-wire.ICRCLen:], icrc)
			p.inject(append(frame, "Ethernet's padding"...))
			p.wantAnswer(wire.Ack, h.PSN)
			c.Holds(p.qp.Bytes(0, length), 1)
		})
	}
}

// variantBits returns, by offset in the frame, the bits that the ICRC leaves out.
func (p *probe) variantBits() map[int]byte {
	bits := map[int]byte{ipAt + 1: 0xff, ipAt + 8: 0xff, ipAt + 10: 0xff, ipAt + 11: 0xff}
	if p.IPv6 {
		bits = map[int]byte{ipAt: 0x0f, ipAt + 1: 0xff, ipAt + 2: 0xff, ipAt + 3: 0xff, ipAt + 7: 0xff}
	}
	bits[p.udpAt()+6], bits[p.udpAt()+7], bits[p.udpAt()+8+4] = 0xff, 0xff, 0xff
	return bits
}

// Device memory is made of 2 MiB pages, and XDP splits a copy where they meet.
func TestEveryLengthAcrossAPageBoundary(t *testing.T) {
	rig.InKernel(t).Each(t, "WRITE and READ", func(c *rig.Case) {
		c.Attr.MTU = wire.MaxMTU
		p := probeResponder(c, verbs.RC)
		// An MR larger than the first segment starts one of its own.
		mr := c.NewMR(c.B.PD, maps.FirstSegmentSize+maps.PageSize, rig.Rights)
		around := mr.Bytes()[maps.PageSize-2*int(wire.MaxMTU):][:4*wire.MaxMTU]
		for length := range int(wire.MaxMTU) + 1 {
			for _, before := range []int{min(length, 1), length / 2, max(length-1, 0), length} {
				seed, offset := pattern.Seed(length), maps.PageSize-before
				h := p.header(0x0a, length)
				h.Key, h.Address = mr.Key(), mr.Addr()+uint64(offset)
				p.send(h, message(seed, length))
				p.wantAnswer(wire.Ack, h.PSN)
				c.Holds(mr.Bytes()[offset:][:length], seed)
				if length <= 256 {
					h.Opcode, h.PSN = 0x0c, p.header(0x0c, length).PSN
					p.send(h, nil)
					p.wantData(p.take(0x10)[0].Payload, seed, length)
				}
				clear(mr.Bytes()[offset:][:length])
				if bytes.Count(around, []byte{0}) != len(around) {
					c.Fatalf("a WRITE of %d bytes, %d before the boundary, spilled", length, before)
				}
			}
		}
		if !c.Ordinary {
			c.WantCount(c.B, "placed_in_xdp", 4*(4096+256))
		}
	})
}

func TestPadShowsNothing(t *testing.T) {
	rig.InKernel(t).Each(t, "READ", func(c *rig.Case) {
		p := probeResponder(c, verbs.RC)
		pattern.Seed(1).Fill(p.qp.MR.Bytes())
		for _, length := range []int{64, 61, 1000, 997} {
			p.send(p.header(0x0c, length), nil)
			payload := p.take(0x10)[0].Payload
			p.wantData(payload, 1, length)
			c.Untouched(payload[length:][:-length&3])
		}
	})
}
