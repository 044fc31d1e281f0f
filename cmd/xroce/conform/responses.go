package conform

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/xroce/xroce/cmd/xroce/decode"
	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

// This file has the steps in which the tester is the requester.

// plain returns the simplest request: a short WRITE, which is empty if there is no buffer.
func (s *session) plain(n int) *packet {
	return s.packet(wire.Write, wire.Only, s.at(n), int(min(s.buffer.Len, 8)))
}

// longWrite returns a WRITE of three packets.
func (s *session) longWrite(n int) []*packet { return s.message(wire.Write, s.at(n), s.threePackets()) }

func (s *session) read(n, length int) *packet { return s.packet(wire.Read, wire.Only, s.at(n), length) }

func (s *session) atomic(operation wire.Operation, n int, compare, operand uint64) *packet {
	p := s.packet(operation, wire.Only, s.at(n), 0)
	p.Compare, p.Operand = compare, operand
	return p
}

func isAck(p *rawport.Packet) bool { return operationOf(p) == wire.Acknowledge && p.Syndrome.IsAck() }

// responseFrom selects responses, except for ACKs before a PSN: a device may acknowledge
// more than it is asked to. It also follows how far the device has got.
func (s *session) responseFrom(psn wire.PSN) func(*rawport.Packet) bool {
	return func(p *rawport.Packet) bool {
		operation := operationOf(p)
		if operation == wire.CNP || operation == wire.Offer || operation != wire.Undefined && operation < wire.ReadResponse {
			return false
		}
		if p.Syndrome.IsAck() && p.PSN.Sub(s.psn) >= 0 {
			s.psn = p.PSN.Add(1)
		}
		return !isAck(p) || p.PSN.Sub(psn) >= 0
	}
}

// acked awaits the ACK of the case's n'th PSN.
func (s *session) acked(n int) *rawport.Packet {
	what := fmt.Sprint("an ACK of PSN ", s.at(n))
	p := s.await(what, s.responseFrom(s.at(n)))
	s.expect(p, isAck(p) && p.PSN == s.at(n), what)
	return p
}

// ackedAgain sends a duplicate, whose ACK may have its own PSN or the newest. It gets a
// second try, since a device may take an ACK that is just leaving for the answer to the first.
func (s *session) ackedAgain(n, newest int) {
	what := fmt.Sprint("an ACK of PSN ", s.at(newest))
	isAnswer := func(p *rawport.Packet) bool { return operationOf(p) == wire.Acknowledge }
	s.send(s.plain(n))
	p := s.receive(s.now().Add(s.tester.Silence), isAnswer)
	if p == nil {
		s.send(s.plain(n))
		p = s.await(what, isAnswer)
	}
	s.expect(p, isAck(p) && (p.PSN == s.at(n) || p.PSN == s.at(newest)), what)
}

// accepted sends a plain request, and returns its ACK.
func (s *session) accepted(n int) *rawport.Packet {
	s.send(s.plain(n))
	return s.acked(n)
}

// refused awaits a NAK of the n'th PSN, with one of the syndromes.
func (s *session) refused(n int, syndromes ...wire.Syndrome) {
	what := fmt.Sprintf("%s with PSN %d", decode.Syndrome(syndromes[0]), s.at(n))
	p := s.await(what, s.responseFrom(s.at(n)))
	s.expect(p, operationOf(p) == wire.Acknowledge && slices.Contains(syndromes, p.Syndrome) && p.PSN == s.at(n), what)
}

func (s *session) notReady(n int) {
	what := fmt.Sprint("an RNR NAK with PSN ", s.at(n))
	p := s.await(what, s.responseFrom(s.at(n)))
	s.expect(p, operationOf(p) == wire.Acknowledge && p.Syndrome.IsRNR() && p.PSN == s.at(n), what)
}

// silent requires that the n'th PSN and those after it get no response.
func (s *session) silent(n int) {
	if p := s.receive(s.now().Add(s.tester.Silence), s.responseFrom(s.at(n))); p != nil {
		s.expect(p, false, "no answer")
	}
}

// fetched awaits the response to a READ, and returns its data.
func (s *session) fetched(n, length int) []byte { return s.fetchedAgain(n, length, false) }

// fetchedAgain lets the response to a resumed READ start with a First or go on with a Middle.
func (s *session) fetchedAgain(n, length int, resumed bool) (data []byte) {
	for i, want := range s.message(wire.ReadResponse, s.at(n), length) {
		what := fmt.Sprintf("%s with PSN %d and %d bytes", want.Opcode, want.PSN, len(want.payload))
		p := s.await(what, s.responseFrom(s.at(n+i)))
		continued := wire.OpcodeFor(wire.RC, wire.ReadResponse, want.Opcode.Layout().Traits&wire.Last)
		s.expect(p, (p.Opcode == want.Opcode || resumed && p.Opcode == continued) &&
			p.PSN == want.PSN && len(p.Payload) == len(want.payload) && p.Syndrome.IsAck(), what)
		data = append(data, p.Payload...)
	}
	return data
}

// original awaits the response to an atomic, and returns what the target held.
func (s *session) original(n int) uint64 {
	what := fmt.Sprint("an Atomic Acknowledge with PSN ", s.at(n))
	p := s.await(what, s.responseFrom(s.at(n)))
	s.expect(p, operationOf(p) == wire.AtomicAcknowledge && p.PSN == s.at(n) && p.Syndrome.IsAck(), what)
	return p.Original
}

func (s *session) fetchAdd(n int, operand uint64) uint64 {
	s.send(s.atomic(wire.FetchAdd, n, 0, operand))
	return s.original(n)
}

// holds checks the start of the buffer by a READ with the n'th PSN, if READs are allowed.
func (s *session) holds(n int, want []byte) {
	if s.access&verbs.RemoteRead != 0 {
		s.send(s.read(n, len(want)))
		s.same(s.fetched(n, len(want)), want)
	}
}

func (s *session) same(got, want []byte) {
	for i := 0; s.going() && !bytes.Equal(got, want) && i < len(want); i++ {
		s.require(got[i] == want[i], "byte %d that was read is %#02x, and should be %#02x", i, got[i], want[i])
	}
}

func payloadOf(packets []*packet) (data []byte) {
	for _, p := range packets {
		data = append(data, p.payload...)
	}
	return data
}

// recover reports whether the device still takes requests after a case has failed.
func (s *session) recover() bool {
	follow := s.responseFrom(s.base)
	s.receive(s.now().Add(s.tester.Silence), func(p *rawport.Packet) bool {
		follow(p)
		return false
	})
	s.base = s.psn
	switch {
	case s.access&verbs.RemoteWrite != 0:
		s.accepted(0)
	case s.access&verbs.RemoteRead != 0:
		s.holds(0, nil)
	default:
		s.fetchAdd(0, 0)
	}
	return s.going()
}
