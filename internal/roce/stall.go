package roce

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// hostPatience is how long a connection manager may take before its host counts as gone.
const hostPatience = 250 * time.Millisecond

// An inquiry finds out why the oldest request goes unanswered. A single timeout is
// ordinary loss. With each further one, the QP has the peer's host and the path probed. To
// xroce it also sends an empty duplicate, whose ACK names the PSN that the peer expects.
type inquiry struct {
	// about is the PSN of that request. An inquiry ends when it is acknowledged.
	about rdma.PSN
	// expected is what the peer's QP has said, if heard is set.
	expected rdma.PSN
	heard    bool
	probedAt mono.Time
}

// openInquiry returns the inquiry into the oldest request.
func (s *sender) openInquiry() *inquiry {
	if psn := s.UnackedPSN(); s.inquiry.about != psn {
		s.inquiry = inquiry{about: psn}
	}
	return &s.inquiry
}

// heardInVain takes a response that has brought no progress. Before a timeout it may just be
// late, unless the peer has yet to acknowledge anything.
func (s *sender) heardInVain(response *requester.Response, now mono.Time) {
	_, retries := s.Waiting()
	if response.Operation != wire.Acknowledge || !s.Unanswered() || retries == 0 && s.UnackedPSN() != s.qp.Attr.SendPSN {
		return
	}
	q := s.openInquiry()
	q.heard = true
	q.expected = response.PSN
	if response.Syndrome.IsAck() {
		q.expected = response.PSN.Add(1)
	}
	s.qp.record.SetStall(s.conclude(q, now))
}

// inquire follows an ACK timeout.
func (s *sender) inquire(now mono.Time) {
	qp, d, q := s.qp, s.qp.dev, s.openInquiry()
	qp.record.SetStall(s.conclude(q, now))
	if _, retries := s.Waiting(); s.OutOfRetries() || retries < min(2, qp.Attr.Retries) {
		return
	}
	if qp.peer() == driver.Xroce && d.scheduler.makeRoom() {
		b := d.out.startBurst()
		lane, _ := s.StartBurst(now)
		s.sendAsk(b, q.about.Add(1<<24-maps.ProbeAge), lane)
		b.close()
	}
	if d.prober != nil && !q.heard {
		d.prober.Probe(qp.paths.current().route.Ends)
		if q.probedAt == 0 {
			q.probedAt = now
		}
	}
}

func (s *sender) conclude(q *inquiry, now mono.Time) (_ maps.Stall, detail uint32) {
	if !q.heard || !s.Unanswered() {
		return s.concludeFromSilence(q, now)
	}
	payload, fetches := s.Oldest()
	ahead := q.expected.Sub(q.about)
	_, retries := s.Waiting()
	switch executed := fetches && ahead > 0 && q.expected.Sub(s.NextPSN()) <= 0; {
	case ahead != 0 && !executed:
		return maps.StallPSN, uint32(q.expected)
	case payload > uint32(rdma.MinMTU) && retries >= 2:
		return maps.StallMTU, payload
	}
	return maps.StallIgnored, 0
}

func (s *sender) concludeFromSilence(q *inquiry, now mono.Time) (_ maps.Stall, detail uint32) {
	if q.probedAt == 0 || !s.Unanswered() {
		return maps.StallUnanswered, 0
	}
	payload, _ := s.Oldest()
	route := &s.qp.paths.current().route
	switch found := s.qp.dev.prober.Findings(route.Ends); {
	case found.MTU != 0 && !route.Loopback && payload > uint32(found.MTU):
		return maps.StallMTU, payload
	case found.AnsweredAt < q.probedAt:
		if found.Asked && now.Sub(q.probedAt) >= hostPatience {
			return maps.StallNoHost, 0
		}
		return maps.StallUnanswered, 0
	case found.MTU == 0 && payload > uint32(rdma.MinMTU) && s.qp.peer() != driver.Xroce:
		return maps.StallNoQP, payload
	}
	return maps.StallNoQP, 0
}
