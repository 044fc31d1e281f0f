package conform

import (
	"bytes"
	"fmt"

	"github.com/xroce/xroce/internal/roce/wire"
)

var (
	postsSend      = needs{request: wire.Send}
	postsLongWrite = needs{request: wire.Write, segmented: true}
	postsRead      = needs{request: wire.Read}
	postsLongRead  = needs{request: wire.Read, segmented: true}
	postsFewTimes  = needs{request: wire.Send, fewRetries: true}
)

// The RNR timers. The long one is longer than a usual ACK timeout.
const (
	shortRNR = wire.RNR | 20
	longRNR  = wire.RNR | 29
)

func wellFormed(s *session) {
	s.request()
	s.finish()
}

var requesterCases = []Case{
	{Name: "requester-send", Rule: "A short SEND is one Only packet, with the starting PSN (IBA 9.7.3.1)", needs: postsSend, run: wellFormed},
	{Name: "requester-segments", Rule: "A long WRITE is First, Middle and Last, all but the last of a whole path MTU (IBA 9.4.3)", needs: postsLongWrite, run: wellFormed},
	{Name: "requester-read", Rule: "A READ request is one packet with no payload (IBA 9.4.4)", needs: postsRead, run: wellFormed},
	{
		Name: "requester-psn-wrap", Rule: "A requester's PSNs count modulo 2^24 (IBA 9.7.1)",
		needs: needs{request: wire.Write, segmented: true, wrap: true}, run: wellFormed,
	},
	{Name: "requester-timeout", Rule: "A request with no answer is sent again, as it was (IBA 9.7.6.1.3)", needs: postsSend, run: func(s *session) {
		first, again := s.request(), s.resent()
		s.expect(again, again.Opcode == first.Opcode && bytes.Equal(again.Payload, first.Payload), "the same packet again")
		s.finish()
	}},
	{Name: "requester-atomic-timeout", Rule: "An atomic is sent again with its PSN and operands (IBA 9.7.6.1.3)", needs: needs{request: wire.FetchAdd}, run: func(s *session) {
		first, again := s.request(), s.resent()
		s.expect(again, again.Header == first.Header, "the same packet again")
		s.finish()
	}},
	{Name: "requester-ack", Rule: "An ACK ends the resending (IBA 9.7.6.1)", needs: postsSend, run: func(s *session) {
		s.stopsAfter("its ACK", s.ack(wire.Ack, s.peerPSN))
	}},
	{Name: "requester-fatal-nak", Rule: "A request that has drawn an access NAK is not retried (IBA 9.9.2.2)", needs: needs{request: wire.Write}, run: func(s *session) {
		s.stopsAfter("an access NAK", s.ack(wire.NakAccess, s.peerPSN))
	}},
	{Name: "requester-ghost-ack", Rule: "An ACK of a PSN that was never sent completes nothing (IBA 9.7.6.1)", needs: postsSend, run: func(s *session) {
		s.ignores(s.ack(wire.Ack, s.theirs(1000)))
	}},
	{Name: "requester-stale-ack", Rule: "An ACK of an earlier PSN completes nothing (IBA 9.7.6.1)", needs: postsSend, run: func(s *session) {
		s.ignores(s.ack(wire.Ack, s.theirs(-1)))
	}},
	{Name: "requester-bad-icrc", Rule: "An ACK with a wrong ICRC completes nothing (IBA 7.8.1)", needs: postsSend, run: func(s *session) {
		ack := s.ack(wire.Ack, s.peerPSN)
		ack.marks.BadICRC = true
		s.ignores(ack)
	}},
	{Name: "requester-cnp", Rule: "A CNP neither completes nor fails a request (RoCEv2 A17.9.3)", needs: postsSend, run: func(s *session) {
		s.ignores(s.cnp())
	}},
	{Name: "requester-ack-is-no-data", Rule: "Only its own response completes a READ (IBA 9.7.5.1.2)", needs: postsRead, run: func(s *session) {
		s.ignores(s.ack(wire.Ack, s.peerPSN))
	}},
	{Name: "requester-goes-back", Rule: "After a sequence NAK the requester resends from the NAK's PSN (IBA 9.7.6.1.2)", needs: postsLongWrite, run: func(s *session) {
		s.request()
		s.once(func() string {
			s.send(s.ack(wire.NakSequence, s.theirs(1)))
			what := fmt.Sprint("WRITE Middle with PSN ", s.theirs(1))
			if p := s.await(what, s.isRequest); p.PSN != s.theirs(1) || p.Opcode != wire.OpcodeFor(wire.RC, wire.Write, 0) {
				return fmt.Sprintf("want %s, but got %s", what, describe(p))
			}
			return ""
		})
		s.finish()
	}},
	{Name: "requester-read-hole", Rule: "A READ whose response has a hole is asked for again, from there or from its start (IBA 9.7.6.1.2)", needs: postsLongRead, run: func(s *session) {
		first, response := s.request(), s.message(wire.ReadResponse, s.peerPSN, s.threePackets())
		s.catchUp()
		s.send(response[0], response[2])
		what := fmt.Sprintf("a READ of the rest, with PSN %d", s.theirs(1))
		p := s.await(what, s.isRequest)
		skipped := uint32(p.PSN.Sub(s.peerPSN)) * uint32(s.mtu)
		s.expect(p, p.Opcode == first.Opcode && skipped <= uint32(s.mtu) && p.Key == first.Key &&
			p.Address == first.Address+uint64(skipped) && p.Length > 0 && p.Length <= first.Length-skipped, what)
		s.finish()
	}},
	{Name: "requester-retry-limit", Rule: "A request is resent as often as the retry count says (IBA 9.9.2.1.1)", needs: postsFewTimes, run: func(s *session) {
		resends := 1 + s.copies(s.timeout(), fewRetries-1, 2*fewRetries, nil)
		s.require(resends == fewRetries, "with a retry count of %d, the device resent %s", fewRetries, times(resends))
	}},
	{Name: "requester-rnr-wait", Rule: "After an RNR NAK the requester waits as long as it says, and resends (IBA 9.7.5.2.8)", needs: postsSend, run: func(s *session) {
		s.request()
		s.once(func() string {
			sent := s.now()
			s.send(s.ack(longRNR, s.peerPSN))
			if waited := s.resent().At.Sub(sent); waited < longRNR.RNRDelay() {
				return fmt.Sprintf("the device was told to wait %v, and resent after %v", longRNR.RNRDelay(), waited)
			}
			return ""
		})
		s.finish()
	}},
	{Name: "requester-rnr-limit", Rule: "After RNR NAKs a request is resent as often as the RNR retry count says (IBA 9.7.5.2.8)", needs: postsFewTimes, run: func(s *session) {
		s.request()
		s.catchUp()
		nak := s.ack(shortRNR, s.peerPSN)
		s.send(nak)
		resends := s.copies(shortRNR.RNRDelay(), fewRetries, 2*fewRetries+1, nak)
		s.require(resends == fewRetries, "with an RNR retry count of %d, the device resent %s", fewRetries, times(resends))
	}},
}

func times(resends int) string {
	if resends > 2*fewRetries+1 {
		return fmt.Sprintf("%d times or more", resends)
	}
	return fmt.Sprintf("%d times", resends)
}
