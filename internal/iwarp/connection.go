package iwarp

import (
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
)

// Terms are what MPA's start-up has settled.
type Terms struct {
	// Initiator is set at the end that sent the request.
	Initiator bool
	Revision  uint8
	// Markers is set if this end must send them.
	CRC, Markers bool
	// RTR is one kind for a peer-to-peer connection, and otherwise none.
	RTR wire.RTR
	// IRD and ORD are how many READs and atomics this end serves and issues at once.
	IRD, ORD int
	// Patience is how long a peer that owes something may be silent.
	Patience time.Duration
}

// Handover is a TCP connection that is ready for its first FPDU.
type Handover struct {
	// Socket is a descriptor that does not block.
	Socket      int
	Local, Peer netip.AddrPort
	Terms       Terms
	// Reply is the responder's MPA reply. The QP sends it, since the peer may answer at once.
	Reply []byte
	// Ended is called once, under the engine's lock, after the QP's work has been flushed.
	Ended func()
}

// connection is what a QP has from Connect to Reset.
type connection struct {
	// stream is nil again once the QP has been flushed.
	stream      *stream
	local, peer netip.AddrPort
	terms       Terms
	ended       func()
	peerClosed  bool
	// farewell is a Terminate that is to be sent, and quoted the segment at fault.
	farewell *wire.Cause
	quoted   []byte

	startup   startup
	sender    sender
	responder responder
	receiver  receiver
}

// CheckIdle says why Connect would refuse a QP, if it would. It needs no lock.
func CheckIdle(qpn rdma.QPN) error { return withIdleQP(qpn, func(*QP) error { return nil }) }

// Connect takes one of the process's QPs to ReadyToSend. It closes the socket if it
// fails. disconnect fails the QP, unless that has moved on. Neither needs the lock.
func Connect(qpn rdma.QPN, h Handover) (disconnect func(), err error) {
	err = withIdleQP(qpn, func(qp *QP) error {
		now := qp.dev.engine.Now()
		s, err := qp.dev.newStream(qp, h.Socket, h.Terms, now)
		if err == nil {
			qp.connect(s, &h, now)
			disconnect = s.disconnect
		}
		return err
	})
	if err != nil {
		return nil, errors.Join(err, unix.Close(h.Socket))
	}
	return disconnect, nil
}

func (qp *QP) connect(s *stream, h *Handover, now mono.Time) {
	d := qp.dev
	qp.connection = connection{
		stream: s, local: h.Local, peer: h.Peer, terms: h.Terms, ended: h.Ended, startup: newStartup(h.Terms, now),
		sender: newSender(qp, h.Terms), responder: newResponder(qp, h.Terms), receiver: newReceiver(qp),
	}
	qp.State = rdma.ReadyToSend
	qp.Attr = rdma.Attr{Access: rdma.RemoteAccess, MTU: d.port.MTU, MaxReads: h.Terms.ORD, MaxPeerReads: h.Terms.IRD}
	d.counters.Connections++
	d.counters.Connected++
	if d.limit > 0 {
		d.shareLimit()
	} else if qp.limit > 0 {
		qp.pace()
	}
	s.queue(h.Reply)
	s.writeBacklog(now)
}

func (s *stream) disconnect() {
	e := s.dev.engine
	if !e.Enter() {
		return
	}
	defer e.Leave()
	if qp := s.qp; qp != nil {
		qp.takeTurn(e.Now())
		qp.fail(nil)
	}
}

// hangUp lets go of the stream, if there still is one.
func (qp *QP) hangUp(now mono.Time) {
	d, s := qp.dev, qp.stream
	if s == nil {
		return
	}
	switch {
	case qp.farewell != nil:
		d.counters.TerminatesSent++
		s.queue(s.framing.AppendTerminate(nil, *qp.farewell, qp.quoted))
		s.quietAt = now
	case qp.Err != nil || qp.peerClosed || !qp.terms.Initiator && qp.terms.RTR != 0: // siw asks for no RTR
		s.quietAt = now
	case now < s.quietAt:
		s.probed = qp.sender.probe()
	}
	s.close(now)
	qp.stream, qp.quoted = nil, nil
	d.counters.Connected--
	if d.limit > 0 {
		d.shareLimit()
	}
	qp.ended()
}

// measured returns TCP's figures.
func (qp *QP) measured() (roundTrip time.Duration, resends uint64) {
	if qp.stream == nil {
		return 0, 0
	}
	info, err := unix.GetsockoptTCPInfo(qp.stream.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		return 0, 0
	}
	return time.Duration(info.Rtt) * time.Microsecond, uint64(info.Total_retrans)
}

const (
	// firstNudge is how long an initiator waits for the answer to its RTR at first.
	firstNudge = 10 * time.Millisecond
	// replyGrace is how long an initiator gets to read a reply that its kernel has.
	replyGrace = 100 * time.Millisecond
)

// startup lasts until the peer's first FPDU.
//
// A responder must send nothing before that (RFC 5044 section 7.1.2). But siw's initiators
// send no RTR, and their programs may wait for the responder, so without an RTR the
// responder waits only until the reply has had time to be read.
//
// siw's responders leave an FPDU unread if it comes too soon after their reply, until
// more data does. So an initiator sends empty WRITEs while its RTR goes unanswered.
type startup struct {
	held bool
	// skipsSend is set while the next SEND is an RTR.
	skipsSend bool
	// delivered says that the reply was seen to be acknowledged.
	delivered bool
	pause     time.Duration
	due       mono.Time
}

func newStartup(terms Terms, now mono.Time) startup {
	switch {
	case terms.Initiator && terms.RTR == wire.RTRRead:
		return startup{pause: firstNudge, due: now.Add(firstNudge)}
	case terms.Initiator:
		return startup{due: mono.Never}
	case terms.RTR == 0:
		return startup{held: true, due: now.Add(replyGrace)}
	default:
		return startup{held: true, skipsSend: terms.RTR == wire.RTRSend, due: mono.Never}
	}
}

func (s *startup) end() { *s = startup{due: mono.Never} }

func (s *startup) expire(qp *QP, now mono.Time) {
	switch {
	case !s.held:
		qp.sender.nudge()
		s.pause *= 2
		s.due = now.Add(s.pause)
		if s.pause > qp.terms.Patience {
			s.end()
		}
	case s.delivered:
		s.end()
	default:
		s.delivered = qp.stream.delivered()
		s.due = now.Add(replyGrace)
	}
}
