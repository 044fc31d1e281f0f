package conform

import (
	"slices"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

var (
	writes       = needs{access: verbs.RemoteWrite}
	writesMemory = needs{access: verbs.RemoteWrite, memory: true}
	writesReads  = needs{access: verbs.RemoteWrite | verbs.RemoteRead, memory: true}
)

// halfSpace is how far ahead a PSN must be to count as behind.
const halfSpace = 1 << 23

func (s *session) msnGrows(before, after *rawport.Packet, by uint32) {
	s.require((after.MSN-before.MSN)&uint32(wire.MaxPSN) == by, "the MSN went from %d to %d, and should have grown by %d", before.MSN, after.MSN, by)
}

var sequenceCases = []Case{
	{Name: "psn-wrap", Rule: "PSNs count modulo 2^24 (IBA 9.7.1)", needs: needs{access: verbs.RemoteWrite, wrap: true}, run: func(s *session) {
		s.accepted(0)
		s.accepted(1)
		s.send(s.plain(3)) // An ACK alone might be that of a duplicate.
		s.refused(2, wire.NakSequence)
		s.accepted(2)
	}},
	{Name: "ack-on-request", Rule: "A request with AckReq is acknowledged, with its PSN (IBA 9.7.5.1)", needs: writes, run: func(s *session) {
		s.accepted(0)
		s.accepted(1)
	}},
	{Name: "ack-format", Rule: "An ACK has header version 0, the partition's P_Key, and no payload or pad (IBA 9.2)", needs: writes, run: func(s *session) {
		p := s.accepted(0)
		s.expect(p, len(p.Bytes) == wire.PacketLen(p.Opcode, 0) && p.Bytes[1]&0x3f == 0 && p.PKey|0x8000 == wire.DefaultPKey, "a bare ACK")
	}},
	{Name: "ack-coalesced", Rule: "Requests without AckReq are executed, and a later ACK covers them (IBA 9.7.5.1.2)", needs: writes, run: func(s *session) {
		for n := range 3 {
			p := s.plain(n)
			p.AckReq = false
			s.send(p)
		}
		s.accepted(3)
	}},
	{Name: "ack-inside-message", Rule: "AckReq counts on any packet of a message (IBA 9.7.5.1)", needs: writesMemory, run: func(s *session) {
		for n, p := range s.longWrite(0) {
			p.AckReq = true
			s.send(p)
			s.acked(n)
		}
	}},
	{Name: "msn-counts-messages", Rule: "The MSN grows by one with each message (IBA 9.7.7.1)", needs: writes, run: func(s *session) {
		s.msnGrows(s.accepted(0), s.accepted(1), 1)
	}},
	{Name: "msn-ignores-packets", Rule: "A message of several packets adds one to the MSN (IBA 9.7.7.1)", needs: writesMemory, run: func(s *session) {
		before := s.accepted(0)
		s.send(s.longWrite(1)...)
		s.msnGrows(before, s.acked(3), 1)
	}},
	{Name: "duplicate-acked", Rule: "A duplicate is acknowledged again (IBA 9.7.5.1.4)", needs: writes, run: func(s *session) {
		s.accepted(0)
		s.accepted(1)
		s.ackedAgain(0, 1)
	}},
	{Name: "duplicate-keeps-state", Rule: "A duplicate changes neither the expected PSN nor the MSN (IBA 9.7.5.1.4)", needs: writes, run: func(s *session) {
		s.accepted(0)
		before := s.accepted(1)
		s.send(s.plain(0))
		s.msnGrows(before, s.accepted(2), 1)
	}},
	{Name: "duplicate-not-executed", Rule: "A duplicate WRITE changes no memory (IBA 9.7.5.1.4)", needs: writesReads, run: func(s *session) {
		s.accepted(0)
		s.accepted(1)
		s.send(s.plain(0))
		s.holds(2, s.plain(1).payload)
	}},
	{Name: "duplicate-inside-message", Rule: "A duplicate does not disturb the message under way (IBA 9.7.5.1.4)", needs: writesMemory, run: func(s *session) {
		w := s.longWrite(0)
		s.send(w[0], w[1], w[0], w[1], w[2])
		s.acked(2)
		s.holds(3, payloadOf(w))
	}},
	{Name: "duplicate-oldest", Rule: "The 2^23 PSNs before the expected one are duplicates (IBA 9.7.4.1.2)", needs: writes, run: func(s *session) {
		s.accepted(0)
		s.ackedAgain(2-halfSpace, 0)
		s.accepted(1)
	}},
	{Name: "gap-nak", Rule: "A request after a gap draws a sequence NAK with the expected PSN (IBA 9.7.4.1.2)", needs: writes, run: func(s *session) {
		s.send(s.plain(2))
		s.refused(0, wire.NakSequence)
		s.accepted(0)
	}},
	{Name: "gap-one-nak", Rule: "A gap draws only one NAK (IBA 9.7.4.1.2)", needs: writes, run: func(s *session) {
		s.send(s.plain(1), s.plain(2), s.plain(3))
		s.refused(0, wire.NakSequence)
		s.silent(0)
		s.accepted(0)
	}},
	{Name: "gap-again", Rule: "Once a gap is filled, the next draws its own NAK (IBA 9.7.4.1.2)", needs: writes, run: func(s *session) {
		for n := range 2 {
			s.send(s.plain(n + 1))
			s.refused(n, wire.NakSequence)
			s.accepted(n)
		}
	}},
	{Name: "gap-inside-message", Rule: "A message goes on from the packet that was missing (IBA 9.7.4.1.2)", needs: writesMemory, run: func(s *session) {
		w := s.longWrite(0)
		s.send(w[0], w[2])
		s.refused(1, wire.NakSequence)
		s.send(w[1], w[2])
		s.acked(2)
		s.holds(3, payloadOf(w))
	}},
	{Name: "gap-widest", Rule: "A PSN less than 2^23 ahead follows a gap (IBA 9.7.4.1.2)", needs: writes, run: func(s *session) {
		s.send(s.plain(halfSpace - 1))
		s.refused(0, wire.NakSequence)
		s.accepted(0)
	}},
}

// dropped returns a case whose request, once spoiled, must have no effect.
func dropped(spoil func(*packet)) func(*session) {
	return func(s *session) {
		p := s.plain(0)
		spoil(p)
		s.send(p)
		s.silent(0)
		s.accepted(0)
	}
}

func (s *session) cnp() *packet {
	return &packet{Header: wire.Header{Opcode: wire.OpcodeCNP, PKey: wire.DefaultPKey, DestQPN: s.peerQPN}}
}

func (s *session) ack(syndrome wire.Syndrome, psn wire.PSN) *packet {
	p := s.packet(wire.Acknowledge, wire.Only, psn, 0)
	p.Syndrome = syndrome
	return p
}

var dropCases = []Case{
	{
		Name: "bad-icrc", Rule: "A packet with a wrong ICRC is dropped in silence (IBA 7.8.1)", needs: writes,
		run: dropped(func(p *packet) { p.marks.BadICRC = true }),
	},
	{
		Name: "bad-version", Rule: "A packet with an unknown header version is dropped in silence (IBA 9.6.1.1)", needs: writes,
		run: dropped(func(p *packet) { p.version = 1 }),
	},
	{
		Name: "bad-pkey", Rule: "A packet of another partition is dropped in silence (IBA 10.9.3)", needs: writes,
		run: dropped(func(p *packet) { p.PKey = 0x9234 }),
	},
	{
		Name: "wrong-service", Rule: "A packet of another transport service is dropped in silence (IBA 9.6.1.1)", needs: writes,
		run: func(s *session) {
			before, p := s.accepted(0), s.plain(1)
			p.Opcode = wire.OpcodeFor(wire.UC, wire.Write, wire.Only)
			s.send(p)
			s.silent(1)
			s.msnGrows(before, s.accepted(1), 1)
		},
	},
	{Name: "icrc-variant-fields", Rule: "The ICRC leaves out the traffic class, FECN and BECN (RoCEv2 A17.3.3)", needs: writes, run: func(s *session) {
		p := s.plain(0)
		p.marks.TrafficClass, p.congestion = 26<<2|2, 0xc0
		s.send(p)
		s.acked(0)
	}},
	{Name: "ghost-ack-idle", Rule: "An ACK or NAK of nothing that was sent is dropped (IBA 9.7.6.1)", needs: writes, run: func(s *session) {
		s.send(s.ack(wire.Ack, s.peerPSN.Add(100)), s.ack(wire.NakAccess, s.peerPSN.Add(100)))
		s.silent(0)
		s.accepted(0)
	}},
	{Name: "cnp-outside-sequence", Rule: "A CNP takes no PSN and gets no answer (RoCEv2 A17.9.3)", needs: writes, run: func(s *session) {
		s.send(s.cnp())
		if p := s.receive(s.now().Add(s.tester.Silence), func(*rawport.Packet) bool { return true }); p != nil {
			s.expect(p, false, "no answer")
		}
		s.accepted(0)
	}},
	{Name: "cnp-for-mark", Rule: "A CNP answers a congestion mark, with PSN 0 and 16 bytes of zeros (RoCEv2 A17.9.3)", needs: writes, run: func(s *session) {
		marked := s.plain(0)
		marked.marks.TrafficClass = 3
		s.send(marked)
		isCNP := func(p *rawport.Packet) bool { return p.Opcode.Service() == wire.Congestion }
		p := s.await("an ACK", func(p *rawport.Packet) bool { return isAck(p) || isCNP(p) })
		if !isCNP(p) {
			p = s.receive(s.now().Add(s.tester.Silence), isCNP)
		}
		s.accepted(1)
		if p == nil {
			s.end(Skip, "the device sends no CNPs, which are optional")
			return
		}
		s.expect(p, p.Opcode == wire.OpcodeCNP && p.PSN == 0 && slices.Equal(p.Bytes[wire.BTHLen:], make([]byte, 16)), "a bare CNP")
	}},
}
