package roce

import (
	"encoding/binary"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// operations gives each Op's operation on the wire, and the traits of its last packet.
var operations = [...]struct {
	operation  wire.Operation
	lastTraits wire.Trait
}{
	rdma.Send:           {wire.Send, 0},
	rdma.SendImm:        {wire.Send, wire.HasImm},
	rdma.SendInvalidate: {wire.Send, wire.HasIETH},
	rdma.Write:          {wire.Write, 0},
	rdma.WriteImm:       {wire.Write, wire.HasImm},
	rdma.Read:           {wire.Read, 0},
	rdma.CompareSwap:    {wire.CompareSwap, 0},
	rdma.FetchAdd:       {wire.FetchAdd, 0},
	rdma.AtomicWrite:    {wire.AtomicWrite, 0},
	rdma.Flush:          {wire.Flush, 0},
	rdma.Bind:           {wire.Undefined, 0},
	rdma.Invalidate:     {wire.Undefined, 0},
}

// sender joins a QP's send queue to its requester, which numbers the same slots.
type sender struct {
	requester.Requester
	qp      *QP
	turn    turn
	packing packing
	kept    keptResponses
	inquiry inquiry
	// lastAnswer is when the newest response arrived.
	lastAnswer    mono.Time
	notifyDrained bool
}

func (s *sender) modify(c *provider.Change) {
	qp, a := s.qp, &s.qp.Attr
	if c.Mask&rdma.AttrSendPSN != 0 {
		s.Start(a.SendPSN)
	}
	if c.Mask&(rdma.AttrSendPSN|rdma.RequesterAttrs) != 0 {
		config := requester.Config{
			Reliable: qp.Type.Reliable(), MTU: qp.mtu, Retries: a.Retries, RNRRetries: a.RNRRetries, MaxReads: a.MaxReads,
		}
		if a.Timeout != 0 {
			config.Timeout = rdma.Timeout(a.Timeout)
		}
		if qp.Type == rdma.UD {
			config.MTU = rdma.MaxMTU
		}
		s.Configure(config)
	}
	s.Pause(qp.State == rdma.SendQueueDrain)
	s.notifyDrained = c.NotifyDrained
	qp.report()
	s.advance()
}

func (s *sender) reset() {
	s.Reset()
	s.qp.Sends.Clear()
	s.inquiry = inquiry{}
	s.packing = packing{}
	s.kept, s.notifyDrained = nil, false
}

func (s *sender) request(slot requester.Slot) *rdma.Request { return s.qp.Sends.At(int(slot)) }

func (s *sender) booked() bool { return s.turn.queued }

// take gives the requester what has been posted.
func (s *sender) take() {
	qp := s.qp
	if !qp.State.Sending() {
		s.flush()
		return
	}
	for slot, ok := qp.Sends.Take(); ok; slot, ok = qp.Sends.Take() {
		r := qp.Sends.At(slot)
		work := requester.Work{
			Operation: operations[r.Op].operation, Length: r.Length,
			NeedsReceive: r.Op.NeedsReceive(), Unsignaled: r.Flags&rdma.Unsignaled != 0,
		}
		if r.Op == rdma.Invalidate {
			work.Order = requester.AfterAll
		} else if r.Flags&rdma.Fence != 0 {
			work.Order = requester.AfterReads
		}
		s.Post(work)
		qp.dev.scheduler.posted.add(r.Length)
		if r.Status != rdma.Success {
			s.Fail(requester.Slot(slot))
		} else if qp.Type == rdma.UD && r.Length > uint32(qp.dev.port.mtu) {
			s.fail(requester.Slot(slot), rdma.ErrLocalLength)
		}
	}
	if qp.dev.engine.AckWaits() {
		qp.dev.scheduler.requestsFirst = true
	}
	if qp.dev.out.gathers(qp.paths.current()) && !qp.dev.scheduler.posted.fillsTrain() {
		qp.dev.engine.MayWait()
	}
	s.advance()
}

func (s *sender) fail(slot requester.Slot, status rdma.Status) {
	s.request(slot).Status = status
	s.Fail(slot)
}

// handle gives the requester an ACK, a NAK or data that it asked for.
func (s *sender) handle(record *maps.Record, layout *wire.Layout, payload []byte, now mono.Time) {
	if !s.qp.State.Sending() {
		return
	}
	response := requester.Response{
		Operation: layout.Operation,
		Syndrome:  wire.Syndrome(record.Syndrome),
		PSN:       rdma.PSN(record.Psn),
		Length:    uint32(len(payload)),
		Kept:      wire.Kept(record.Operand),
		ArrivedAt: mono.Time(record.ArrivedAt),
	}
	s.judge(&response, record.Operand, payload, now)
	if len(s.kept) > 0 {
		s.deliverKept(now)
	}
	s.lastAnswer = response.ArrivedAt
	s.qp.agreement.seek(s.qp, now)
	s.advance()
}

func (s *sender) judge(response *requester.Response, original uint64, payload []byte, now mono.Time) {
	d := s.qp.dev
	outcome, slot, offset := s.Handle(response, now)
	switch {
	case outcome == requester.Stale:
		d.counters.StaleResponses++
		s.heardInVain(response, now)
	case outcome == requester.Keep:
		s.kept.add(&d.spares, response, original, payload)
	case outcome == requester.Deliver:
		var word [8]byte
		if response.Operation == wire.AtomicAcknowledge {
			payload = binary.NativeEndian.AppendUint64(word[:0], original)
		}
		if !d.keys.Scatter(s.qp.PD, s.request(slot).Buffers, offset, payload) {
			s.fail(slot, rdma.ErrLocalProtection)
		}
	case response.Syndrome.IsRNR():
		d.counters.RnrNaksReceived++
	case !response.Syndrome.IsAck():
		d.counters.NaksReceived++
		s.heardInVain(response, now)
	case response.Operation == wire.Acknowledge && response.PSN.Sub(s.UnackedPSN()) >= 0: // an implied NAK
		s.heardInVain(response, now)
	}
}

// deliverKept hands the requester the kept responses whose turn has come.
func (s *sender) deliverKept(now mono.Time) {
	for psn, ok := s.NextKept(); ok; psn, ok = s.NextKept() {
		k := s.kept.find(psn)
		s.judge(&k.response, k.original, k.payload, now)
	}
	s.kept.prune(&s.qp.dev.spares, &s.Requester)
}

func (s *sender) expire(now mono.Time) {
	if !s.qp.State.Sending() {
		return
	}
	d := s.qp.dev
	switch s.Expire(now) {
	case requester.AckTimeout:
		d.counters.AckTimeouts++
		d.control.Suspect(s.qp.paths.current().route.Ends)
		d.out.suspect(s.qp.paths.current(), s.qp.Attr.PeerQPN)
		s.inquire(now)
	case requester.TailProbe:
		d.counters.TailProbes++
	case requester.NoExpiry:
	}
}

var failureStatus = [...]rdma.Status{
	requester.RetriesExceeded:      rdma.ErrRetryExceeded,
	requester.RNRRetriesExceeded:   rdma.ErrRNRRetryExceeded,
	requester.RemoteInvalidRequest: rdma.ErrRemoteInvalidRequest,
	requester.RemoteAccess:         rdma.ErrRemoteAccess,
	requester.RemoteOperation:      rdma.ErrRemoteOperation,
	requester.RemoteInvalidXRC:     rdma.ErrRemoteInvalidSRQ,
	requester.BadResponse:          rdma.ErrBadResponse,
	requester.BadResponseLength:    rdma.ErrLocalLength,
}

// advance follows any change to the requester: it completes what is finished,
// and books the QP's next turn and its timer.
func (s *sender) advance() {
	qp := s.qp
	if !qp.State.Sending() {
		return
	}
	if s.OutOfRetries() && qp.paths.migration == rdma.Armed {
		qp.paths.migrate()
	}
	for slot, failure, ok := s.Retire(); ok; slot, failure, ok = s.Retire() {
		status := failureStatus[failure]
		if failure == requester.Local {
			status = s.request(slot).Status
		}
		qp.CompleteSend(status, s.completedAt())
		if status != rdma.Success {
			qp.failRequester(status)
		}
		if !qp.State.Sending() {
			return
		}
	}
	if s.notifyDrained && s.Drained() {
		s.notifyDrained = false
		qp.Raise(rdma.EventSendQueueDrained)
	}
	qp.flow.charge()
	if qp.flow.pacedUntil == 0 && s.Ready() {
		qp.dev.scheduler.requesting.push(&s.turn)
	}
	qp.report()
	qp.wakeAt(s.Deadline())
}

func (s *sender) completedAt() mono.Time { return max(s.lastAnswer, s.qp.dev.engine.Latest()) }

// flush completes all work with ErrFlushed.
func (s *sender) flush() {
	s.qp.FlushSends(s.completedAt())
	s.Restart()
	s.qp.flow.charge()
}
