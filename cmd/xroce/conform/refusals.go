package conform

import (
	"math"
	"slices"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

// farAway is beyond any buffer.
const farAway = 1 << 40

// A refusal is a case whose last packet must draw a NAK that ends the QP.
type refusal struct {
	name, rule string
	needs      needs
	packets    func(*session) []*packet
}

func refusals(syndromes []wire.Syndrome, list ...refusal) (cases []Case) {
	for _, r := range list {
		cases = append(cases, Case{Name: r.name, Rule: r.rule, needs: r.needs, fatal: true, run: func(s *session) {
			packets := r.packets(s)
			s.send(packets...)
			s.refused(len(packets)-1, syndromes...)
		}})
	}
	return cases
}

// spoiled returns a single request that has been changed.
func spoiled(operation wire.Operation, spoil func(*session, *packet)) func(*session) []*packet {
	return func(s *session) []*packet {
		p := s.packet(operation, wire.Only, s.at(0), 8)
		spoil(s, p)
		return []*packet{p}
	}
}

func withBadKey(s *session, p *packet) { p.Key = s.badKey() }
func outOfRange(_ *session, p *packet) { p.Address += farAway }
func asItIs(*session, *packet)         {}

// full returns a packet with a whole MTU of payload.
func (s *session) full(operation wire.Operation, traits wire.Trait, n int) *packet {
	return s.packet(operation, traits, s.at(n), int(s.mtu))
}

var accessRefusals = refusals([]wire.Syndrome{wire.NakAccess},
	refusal{"write-bad-key", "A WRITE with an unknown R_Key draws an access NAK (IBA 9.7.4.1.5)", writesMemory, spoiled(wire.Write, withBadKey)},
	refusal{"write-out-of-range", "A WRITE outside its region draws an access NAK (IBA 9.7.4.1.5)", writesMemory, spoiled(wire.Write, outOfRange)},
	refusal{
		"write-past-end", "A WRITE that ends a byte past its region draws an access NAK (IBA 9.7.4.1.5)",
		needs{access: verbs.RemoteWrite, memory: true, end: true},
		spoiled(wire.Write, func(s *session, p *packet) { p.Address += s.buffer.Len - 7 }),
	},
	refusal{
		"write-address-wraps", "A WRITE whose end wraps past 2^64 draws an access NAK (IBA 9.7.4.1.5)", writesMemory,
		spoiled(wire.Write, func(_ *session, p *packet) { p.Address = math.MaxUint64 - 3 }),
	},
	refusal{"read-bad-key", "A READ with an unknown R_Key draws an access NAK (IBA 9.7.4.1.5)", reads, spoiled(wire.Read, withBadKey)},
	refusal{"read-out-of-range", "A READ outside its region draws an access NAK (IBA 9.7.4.1.5)", reads, spoiled(wire.Read, outOfRange)},
	refusal{"atomic-bad-key", "An atomic with an unknown R_Key draws an access NAK (IBA 9.7.4.1.5)", atomics, spoiled(wire.FetchAdd, withBadKey)},
)

// The NAK for a missing right depends on whether the key or the QP lacks it.
var rightsRefusals = refusals([]wire.Syndrome{wire.NakAccess, wire.NakInvalidRequest},
	refusal{"write-no-right", "A WRITE needs the right to write (IBA 9.7.4.1.5)", needs{denied: verbs.RemoteWrite, memory: true}, spoiled(wire.Write, asItIs)},
	refusal{"read-no-right", "A READ needs the right to read (IBA 9.7.4.1.5)", needs{denied: verbs.RemoteRead, memory: true}, spoiled(wire.Read, asItIs)},
	refusal{"atomic-no-right", "An atomic needs its own right (IBA 9.7.4.1.5)", needs{denied: verbs.RemoteAtomic, memory: true}, spoiled(wire.FetchAdd, asItIs)},
)

var invalidRefusals = refusals([]wire.Syndrome{wire.NakInvalidRequest},
	refusal{"middle-without-first", "A Middle packet needs a First before it (IBA 9.7.4.1.3)", writes, func(s *session) []*packet {
		return []*packet{s.full(wire.Write, 0, 0)}
	}},
	refusal{"last-without-first", "A Last packet needs a First before it (IBA 9.7.4.1.3)", writes, func(s *session) []*packet {
		return []*packet{s.packet(wire.Write, wire.Last, s.at(0), 8)}
	}},
	refusal{"only-inside-message", "No message starts before the last has ended (IBA 9.7.4.1.3)", writesMemory, func(s *session) []*packet {
		return []*packet{s.longWrite(0)[0], s.plain(1)}
	}},
	refusal{"send-inside-write", "A message's packets are of one operation (IBA 9.7.4.1.3)", writesMemory, func(s *session) []*packet {
		return []*packet{s.longWrite(0)[0], s.full(wire.Send, 0, 1)}
	}},
	refusal{
		"reserved-opcode", "A reserved opcode is an invalid request (IBA 9.7.4.1.4)", writes,
		spoiled(wire.Write, func(_ *session, p *packet) { p.Opcode, p.payload = 0x1f, nil }),
	},
	refusal{"first-too-short", "A First packet carries a whole path MTU (IBA 9.7.4.1.6)", writesMemory, func(s *session) []*packet {
		p := s.longWrite(0)[0]
		p.payload = p.payload[:s.mtu/2]
		return []*packet{p}
	}},
	refusal{"payload-over-mtu", "No packet carries more than the path MTU (IBA 9.7.4.1.6)", writesMemory, func(s *session) []*packet {
		return []*packet{s.packet(wire.Write, wire.Only, s.at(0), int(s.mtu)+4)}
	}},
	refusal{
		"write-too-short", "A WRITE carries no less than its RETH says (IBA 9.7.4.1.6)", writesMemory,
		spoiled(wire.Write, func(_ *session, p *packet) { p.Length = 16 }),
	},
	refusal{
		"write-too-long", "A WRITE carries no more than its RETH says (IBA 9.7.4.1.6)", writesMemory,
		spoiled(wire.Write, func(_ *session, p *packet) { p.Length = 4 }),
	},
	refusal{"send-too-long", "A SEND that is longer than its receive is an invalid request (IBA 9.7.4.1.6)", needs{receives: shortReceives}, func(s *session) []*packet {
		return []*packet{s.packet(wire.Send, wire.Only, s.at(0), shortLength+4)}
	}},
	refusal{
		"atomic-misaligned", "An atomic's address is a multiple of 8 (IBA 9.4.5)", atomics,
		spoiled(wire.FetchAdd, func(_ *session, p *packet) { p.Address += 4 }),
	},
)

var refusalCases = append(slices.Concat(accessRefusals, rightsRefusals, invalidRefusals), Case{
	Name: "failed-qp-stops", Rule: "After an access NAK the QP executes nothing (IBA 9.9.3)", needs: writesMemory, fatal: true,
	run: func(s *session) {
		s.send(spoiled(wire.Write, withBadKey)(s)...)
		s.refused(0, wire.NakAccess)
		s.send(s.plain(0), s.plain(1))
		if p := s.receive(s.now().Add(s.tester.Silence), isAck); p != nil {
			s.expect(p, false, "no ACK")
		}
	},
})
