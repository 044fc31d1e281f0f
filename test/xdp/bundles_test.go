package xdp_test

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

func bundled(h wire.Header, payload []byte) []byte {
	packet := make([]byte, wire.PacketLen(h.Opcode, len(payload)))
	copy(wire.PutBundled(packet, &h, len(payload)), payload)
	return packet
}

// bundledWrite returns the next packet, which puts seed i's message in word i of the MR.
func (p *probe) bundledWrite(i int) []byte {
	h := p.header(0x0a, 8)
	h.Address += uint64(8 * i)
	return bundled(h, message(pattern.Seed(i), 8))
}

func (p *probe) bundleHeader(opcode wire.Opcode) wire.Header {
	return wire.Header{Opcode: opcode, MigReq: true, PKey: wire.DefaultPKey, DestQPN: p.qp.Number(), PSN: wire.BundleVersion}
}

// wantWritten requires that just the first n WRITEs have landed, and are acknowledged.
func (p *probe) wantWritten(n int) {
	p.Helper()
	for i := range n {
		p.Holds(p.qp.Bytes(8*i, 8), pattern.Seed(i))
	}
	p.Untouched(p.qp.MR.Bytes()[8*n:])
	if n == 0 {
		p.take()
		return
	}
	p.wantAnswer(wire.Ack, rig.FirstPSN.Add(uint32(n-1)))
	p.qp.WantState(verbs.ReadyToSend)
}

func TestMalformedBundles(t *testing.T) {
	w := rig.InKernel(t)
	sized := func(size uint32) func([]byte) []byte {
		return func(packet []byte) []byte {
			binary.BigEndian.PutUint32(packet[4:], size)
			return packet
		}
	}
	withOpcode := func(opcode wire.Opcode) func([]byte) []byte {
		return func(packet []byte) []byte { return append([]byte{byte(opcode)}, packet[1:]...) }
	}
	for _, m := range []struct {
		name, counter string
		spoil         func(packet []byte) []byte
	}{
		{"length 0", "drop_bad_length", sized(0)},
		{"shorter than a BTH", "drop_bad_length", sized(8)},
		{"shorter than its headers", "drop_bad_length", sized(24)},
		{"odd length", "drop_bad_length", sized(35)},
		{"past the frame", "drop_bad_length", sized(76)},
		{"length that wraps", "drop_bad_length", sized(1<<32 - 4)},
		{"transport version", "drop_bad_version", func(packet []byte) []byte { packet[1] |= 1; return packet }},
		{"another service", "drop_wrong_service", withOpcode(0x2a)},
		{"a response", "drop_wrong_service", withOpcode(0x10)},
		{"a bundle", "drop_wrong_service", withOpcode(wire.OpcodeRequestBundle)},
	} {
		w.Each(t, "second packet/"+m.name, func(c *rig.Case) {
			c.Attr.Extensions = verbs.Bundles
			p := probeResponder(c, verbs.RC)
			p.send(p.bundleHeader(wire.OpcodeRequestBundle), slices.Concat(p.bundledWrite(0), m.spoil(p.bundledWrite(1)), p.bundledWrite(2)))
			p.wantWritten(1)
			c.WantCount(c.B, m.counter, 1)
		})
	}
	for _, m := range []struct {
		name, counter string
		extensions    verbs.Extensions
		version       wire.PSN
		packets       int
		tail          []byte
		written       int
	}{
		{"not negotiated", "drop_wrong_service", verbs.Selective, 1, 2, nil, 0},
		{"later version", "drop_bad_version", verbs.Bundles, 2, 2, nil, 0},
		{"stray tail", "drop_bad_length", verbs.Bundles, 1, 2, make([]byte, 4), 2},
		{"empty", "rx_packets", verbs.Bundles, 1, 0, nil, 0},
		{"too many packets", "rx_packets", verbs.Bundles, 1, maps.MaxBundlePackets + 1, nil, maps.MaxBundlePackets},
	} {
		w.Each(t, m.name, func(c *rig.Case) {
			c.Attr.Extensions = m.extensions
			p := probeResponder(c, verbs.RC)
			h, packets := p.bundleHeader(wire.OpcodeRequestBundle), []byte{}
			for i := range m.packets {
				packets = append(packets, p.bundledWrite(i)...)
			}
			h.PSN = m.version
			p.send(h, append(packets, m.tail...))
			p.wantWritten(m.written)
			c.WantCount(c.B, m.counter, 1)
		})
	}
	w.Each(t, "nothing runs after a refusal", func(c *rig.Case) {
		c.Attr.Extensions = verbs.Bundles
		p := probeResponder(c, verbs.RC)
		bad := p.header(0x0a, 8)
		bad.Key ^= 1
		p.send(p.bundleHeader(wire.OpcodeRequestBundle), slices.Concat(bundled(bad, message(1, 8)), p.bundledWrite(0)))
		p.wantAnswer(0x62, bad.PSN)
		c.Untouched(p.qp.MR.Bytes())
	})
	w.Each(t, "a request among responses", func(c *rig.Case) {
		c.Attr.Extensions = verbs.Bundles
		p := probeResponder(c, verbs.RC)
		p.wantVerdict(p.send(p.bundleHeader(wire.OpcodeResponseBundle), p.bundledWrite(0)), simnet.Drop)
		p.wantWritten(0)
		c.WantCount(c.B, "drop_wrong_service", 1)
	})
}

func TestXDPAnswersABundleOfFetchesWithOne(t *testing.T) {
	rig.InKernel(t).Once(t, "READ, WRITE and READ again", func(c *rig.Case) {
		c.Attr.Extensions = verbs.Bundles
		p := probeResponder(c, verbs.RC)
		pattern.Seed(9).Fill(p.qp.Bytes(0, 8))
		p.qp.Node.Sim.Stop()
		defer p.qp.Node.Sim.Resume()
		frame := p.frame(p.bundleHeader(wire.OpcodeRequestBundle),
			slices.Concat(bundled(p.header(0x0c, 5), nil), p.bundledWrite(0), bundled(p.header(0x0c, 8), nil)))
		verdict, out := p.qp.Node.Sim.Host.Inject(frame)
		p.wantVerdict(verdict, simnet.Reply)
		var outer wire.Packet
		c.Check(outer.Parse(out))
		answers := rig.Must(outer.Unbundle())
		if outer.Opcode != wire.OpcodeResponseBundle || outer.DestQPN != p.peer.Number() || len(answers) != 3 {
			c.Fatalf("the answer is %+v, with %+v", outer, answers)
		}
		for i, opcode := range []wire.Opcode{0x10, 0x11, 0x10} {
			if a := answers[i]; a.Opcode != opcode || a.PSN != rig.FirstPSN.Add(uint32(i)) || a.MSN != uint32(i+1) {
				c.Errorf("answer %d is %+v", i, a)
			}
		}
		p.wantData(answers[0].Payload, 9, 5)
		p.wantData(answers[2].Payload, 0, 8)
	})
}
