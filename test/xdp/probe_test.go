// Package xdp_test gives single packets to the real XDP program, and checks the
// verdict, the packets that come out, the memory and the completions.
package xdp_test

import (
	"slices"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

const (
	mtu       = 1024
	immediate = 0x01020304
)

// probe plays the peer of one QP, by hand.
type probe struct {
	*rig.Case
	qp, peer *rig.End
	envelope wire.Envelope
	// psn is that of the next request.
	psn wire.PSN
	// out holds the packets that the QP has sent since they were last taken.
	out []wire.Packet
}

// probeResponder faces the receiving QP of a service, and probeRequester the sending one.
func probeResponder(c *rig.Case, service verbs.QPType) *probe {
	peer, qp := c.Connect(service)
	return newProbe(c, qp, peer)
}

func probeRequester(c *rig.Case, service verbs.QPType) *probe {
	c.A.SetCongestion(congestion.None) // a scripted peer is slow, and would get the QP paced
	qp, peer := c.Connect(service)
	return newProbe(c, qp, peer)
}

func newProbe(c *rig.Case, qp, peer *rig.End) *probe {
	p := &probe{Case: c, qp: qp, peer: peer, psn: rig.FirstPSN, envelope: wire.Envelope{
		SourceMAC: peer.Node.Sim.Host.MAC, DestMAC: qp.Node.Sim.Host.MAC,
		Source: c.Addr(peer.Node), Dest: c.Addr(qp.Node), HopLimit: 9, SourcePort: 1234,
	}}
	c.Tap(func(_ *rig.Node, packet *wire.Packet) bool {
		p.out = append(p.out, *packet)
		return false
	})
	return p
}

// serviceBits returns the top bits of the opcodes of a service.
func serviceBits(service verbs.QPType) wire.Opcode {
	return map[verbs.QPType]wire.Opcode{verbs.UC: 0x20, verbs.UD: 0x60, verbs.XRCInitiator: 0xa0, verbs.XRCTarget: 0xa0}[service]
}

// header returns a good header with the next PSN, for length bytes at the start of the MR.
func (p *probe) header(operation wire.Opcode, length int) wire.Header {
	h := wire.Header{
		Opcode: serviceBits(p.qp.Config().Type) | operation, MigReq: true, AckReq: true, PKey: wire.DefaultPKey,
		DestQPN: p.qp.Number(), PSN: p.psn, Syndrome: wire.Ack, QKey: rig.QKey, SourceQPN: p.peer.Number(),
		Key: p.qp.MR.Key(), Address: p.qp.MR.Addr(), Length: uint32(length), Imm: immediate, Scope: wire.FlushGlobal,
	}
	if p.qp.SRQ != nil {
		h.SRQ = p.qp.SRQ.Number()
	}
	p.psn = p.psn.Add(1)
	return h
}

func (p *probe) frame(h wire.Header, payload []byte) []byte {
	template := p.envelope.Template()
	return template.Frame(&h, payload)
}

// inject runs XDP alone. Its reply, if any, joins p.out.
func (p *probe) inject(frame []byte) simnet.Verdict {
	p.Helper()
	verdict, out := p.qp.Node.Sim.Host.Inject(frame)
	if verdict == simnet.Reply {
		p.Net.Tap(p.qp.Node.Sim.Host, out)
	}
	return verdict
}

// send gives the QP a packet, and lets its library run.
func (p *probe) send(h wire.Header, payload []byte) simnet.Verdict {
	p.Helper()
	defer p.Settle()
	return p.inject(p.frame(h, payload))
}

// take returns the packets that the QP has sent, which must have these opcodes.
func (p *probe) take(operations ...wire.Opcode) []wire.Packet {
	p.Helper()
	p.Settle()
	out := p.out
	p.out = nil
	var got, want []wire.Opcode
	for _, operation := range operations {
		want = append(want, serviceBits(p.qp.Config().Type)|operation)
	}
	for _, packet := range out {
		got = append(got, packet.Opcode)
		if packet.DestMAC != p.envelope.SourceMAC || packet.Source != p.Addr(p.qp.Node) || packet.Dest != p.Addr(p.peer.Node) ||
			packet.DestQPN != p.peer.Number() || packet.PKey != wire.DefaultPKey {
			p.Errorf("a packet is not addressed to the peer: %+v", packet)
		}
	}
	if !slices.Equal(got, want) {
		p.Fatalf("the QP sent %q, want %q", got, want)
	}
	return out
}

// wantAnswer requires that the QP has sent one ACK or NAK.
func (p *probe) wantAnswer(syndrome wire.Syndrome, psn wire.PSN) {
	p.Helper()
	if got := p.take(0x11)[0]; got.Syndrome != syndrome || got.PSN != psn {
		p.Fatalf("answer %#x for PSN %#x, want %#x for %#x", got.Syndrome, got.PSN, syndrome, psn)
	}
}

func (p *probe) wantVerdict(got, want simnet.Verdict) {
	p.Helper()
	if got != want {
		p.Errorf("verdict %v, want %v", got, want)
	}
}

func (p *probe) wantData(got []byte, seed pattern.Seed, length int) {
	p.Helper()
	if len(got) != length {
		p.Fatalf("%d bytes of data, want %d", len(got), length)
	}
	p.Holds(got, seed)
}

func message(seed pattern.Seed, length int) []byte {
	b := make([]byte, length)
	seed.Fill(b)
	return b
}
