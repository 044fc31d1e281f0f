package conform

import (
	"fmt"
	"time"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
)

// This file has the steps in which the tester is the responder.

// maxLag is the most that a resent request can be behind. One that is further back is a
// probe, which changes nothing.
const maxLag = 1 << 16

// theirs returns the PSN that is n after that of the device's request.
func (s *session) theirs(n int) wire.PSN { return s.peerPSN.Add(uint32(n)) }

func (s *session) isRequest(p *rawport.Packet) bool {
	operation := operationOf(p)
	probe := operation == wire.Write && p.Length == 0 && p.PSN.Sub(s.peerPSN) < -maxLag
	return operation != wire.Undefined && operation < wire.ReadResponse && !probe
}

func (s *session) isCopy(p *rawport.Packet) bool { return s.isRequest(p) && p.PSN == s.peerPSN }

// requestFrom selects requests, except for copies of those before the n'th PSN.
func (s *session) requestFrom(n int) func(*rawport.Packet) bool {
	return func(p *rawport.Packet) bool {
		lag := s.theirs(n).Sub(p.PSN)
		return s.isRequest(p) && (lag <= 0 || lag > maxLag)
	}
}

// requested awaits the packets of a request, and returns the first.
func (s *session) requested(operation wire.Operation, length int) (first *rawport.Packet) {
	wanted := s.message(operation, s.peerPSN, length)
	if operation >= wire.Read {
		wanted = []*packet{s.packet(operation, wire.Only, s.peerPSN, length)}
	}
	for n, want := range wanted {
		what := fmt.Sprintf("%s with PSN %d, of a message of %d bytes", want.Opcode, want.PSN, length)
		p := s.await(what, s.requestFrom(n))
		s.expect(p, p.Opcode == want.Opcode && p.PSN == want.PSN && len(p.Payload) == len(want.payload) &&
			(!p.Opcode.Layout().Has(wire.HasRETH) || p.Length == want.Length), what)
		if n == 0 {
			first = p
		}
	}
	return first
}

// request awaits the request that the case needs.
func (s *session) request() *rawport.Packet {
	return s.requested(s.needs.request, s.needs.length(s.mtu))
}

// resent awaits another copy of the request's first packet.
func (s *session) resent() *rawport.Packet {
	return s.await(fmt.Sprint("another copy of PSN ", s.peerPSN), s.isCopy)
}

// catchUp drops the requests that have come so far.
func (s *session) catchUp() { s.receive(s.now(), func(*rawport.Packet) bool { return false }) }

// finish answers the request, so that the device stops sending it.
func (s *session) finish() {
	length := s.needs.length(s.mtu)
	switch s.needs.request {
	case wire.Read:
		s.send(s.message(wire.ReadResponse, s.peerPSN, length)...)
	case wire.FetchAdd:
		s.send(s.packet(wire.AtomicAcknowledge, wire.Only, s.peerPSN, 0))
	default:
		s.send(s.ack(wire.Ack, s.theirs(int(s.mtu.Packets(uint32(length)))-1)))
	}
}

// timeout lets the request be resent once, and returns how long the device waited.
func (s *session) timeout() time.Duration {
	first := s.request()
	return s.resent().At.Sub(first.At)
}

// copies counts those of the request, up to one more than most. The first few are awaited as
// answers are, and the rest for several timeouts, since a device may back off. Each gets the
// reply, if that is not nil.
func (s *session) copies(timeout time.Duration, awaited, most int, reply *packet) (count int) {
	const backOff = 5
	for ; count <= most; count++ {
		patience := max(s.tester.Silence, backOff*timeout)
		if count < awaited {
			patience = max(patience, s.tester.Wait)
		}
		if s.receive(s.now().Add(patience), s.isCopy) == nil {
			break
		}
		if reply != nil {
			s.send(reply)
		}
	}
	return count
}

// stopsAfter requires that a response ends the resending. One copy may cross it.
func (s *session) stopsAfter(what string, response *packet) {
	timeout := s.timeout()
	s.catchUp()
	s.send(response)
	s.require(s.copies(timeout, 0, 1, nil) <= 1, "the device goes on resending PSN %d after %s", s.peerPSN, what)
}

// ignores requires that the resending goes on after a packet.
func (s *session) ignores(p *packet) {
	s.request()
	s.catchUp()
	s.send(p)
	s.resent()
	s.resent() // the first may have crossed it
	s.finish()
}

// once requires that an attempt has no complaint. It gets a few, since a resend that was
// already on its way can spoil one.
func (s *session) once(attempt func() (complaint string)) {
	var complaint string
	for range 3 {
		s.catchUp()
		if complaint = attempt(); complaint == "" {
			return
		}
	}
	s.end(Fail, complaint)
}
