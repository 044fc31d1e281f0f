package iwarp

import (
	"math"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/verbs/congestion"
)

// turnSize is about the most that a QP sends before the others, and completions, get a turn.
const turnSize = 4 * batchSize

// QP is a provider.QP. It keeps the QP's state, and ties its parts together.
type QP struct {
	*rdma.QP
	dev    *Device
	timer  engine.Timer
	booked bool
	limit  congestion.Rate
	// receives is the QP's own queue, or its SRQ.
	receives *recvQueue
	traffic  traffic

	connection
}

// NewQP implements provider.Device.
func (d *Device) NewQP(common *rdma.QP, _ provider.Block, shared provider.SRQ) (provider.QP, error) {
	if common.Type != rdma.RC {
		return nil, errOnlyRC
	}
	qp := &QP{QP: common, dev: d, traffic: traffic{device: &d.counters.Traffic}}
	index, err := d.qps.Add(qp)
	if err != nil {
		return nil, err
	}
	qp.Number = rdma.QPN(d.slot*MaxQPs + index)
	qp.Fail = qp.fail
	qp.Lacks = 1<<rdma.SendImm | 1<<rdma.AtomicWrite | 1<<rdma.Flush
	if srq, ok := shared.(*SRQ); ok {
		qp.receives = srq.recvQueue
	} else {
		qp.receives = d.newRecvQueue(common.Recvs)
	}
	d.scheduler.booked.reserve(d.qps.Len())
	d.engine.Timers.Add(&qp.timer, qp)
	return qp, nil
}

// Modify implements provider.QP. The way up from Init is Connect.
func (qp *QP) Modify(c *provider.Change) {
	qp.State = c.State
	if c.Mask&rdma.AttrAccess != 0 {
		qp.Attr.Access = c.Attr.Access
	}
	qp.sender.notifyDrained = c.NotifyDrained
	qp.advance(qp.dev.engine.Latest())
}

// Reset implements provider.QP.
func (qp *QP) Reset() {
	d := qp.dev
	now := d.engine.Now()
	qp.takeTurn(now)
	d.scheduler.flushFailed()
	d.scheduler.cancel(qp)
	qp.dropReceives()
	qp.hangUp(now)
	qp.Sends.Clear()
	d.keys.RevokeWindows(qp.QP)
	qp.State, qp.Attr, qp.Err = rdma.Reset, rdma.Attr{}, nil
	qp.connection = connection{}
	d.scheduler.flushFailed()
}

// Close implements provider.QP.
func (qp *QP) Close() {
	qp.dev.engine.Timers.Remove(&qp.timer)
	qp.dev.qps.Remove(int(qp.Number) % MaxQPs)
}

// PostedSends implements provider.QP.
func (qp *QP) PostedSends() {
	d := qp.dev
	if !qp.State.Sending() {
		qp.FlushSends(d.engine.Latest())
		return
	}
	d.scheduler.book(qp)
	d.scheduler.posted += qp.sender.take()
	if d.scheduler.posted < batchSize {
		d.engine.MayWait()
	}
}

// Query implements provider.QP.
func (qp *QP) Query() provider.Info {
	info := provider.Info{
		Path:    rdma.Path{Local: qp.local.Addr(), Peer: qp.peer.Addr()},
		Drained: qp.sender.drained(), Requests: qp.traffic.ReceivedFPDUs, RateLimit: qp.limit,
	}
	info.RoundTrip, info.Resends = qp.measured()
	return info
}

// SetRateLimit implements provider.QP.
func (qp *QP) SetRateLimit(limit congestion.Rate) {
	qp.limit = limit
	qp.pace()
}

// pace leaves the limits to TCP's pacer.
func (qp *QP) pace() {
	if qp.stream == nil {
		return
	}
	rate := uint64(math.MaxUint64)
	if qp.limit > 0 {
		rate = uint64(qp.limit) / 8
	}
	if d := qp.dev; d.limit > 0 {
		rate = min(rate, uint64(d.limit)/8/d.counters.Connected)
	}
	_ = unix.SetsockoptUint64(qp.stream.fd, unix.SOL_SOCKET, unix.SO_MAX_PACING_RATE, max(rate, 1)) // any rate is valid
}

// An emitter adds FPDUs to the batch, one at each call.
type emitter interface{ emit(now mono.Time) }

// nextEmitter alternates whole messages, so that neither requests nor responses starve.
func (qp *QP) nextEmitter() emitter {
	s, r := &qp.sender, &qp.responder
	switch {
	case !qp.State.Sending() || qp.startup.held || qp.stream.blocked():
		return nil
	case r.ready() && !s.midMessage && (r.offset > 0 || !r.hadTurn || !s.ready()):
		return r
	case s.ready():
		return s
	default:
		return nil
	}
}

func (qp *QP) takeTurn(now mono.Time) {
	if !qp.State.Sending() {
		return
	}
	qp.dev.keys.Space.Recheck()
	for until := qp.traffic.SentBytes + turnSize; qp.traffic.SentBytes < until; {
		next := qp.nextEmitter()
		if next == nil {
			break
		}
		next.emit(now)
	}
	qp.stream.write(qp.stream.endFlag(), now)
	qp.advance(now)
}

// advance follows any progress, while the batch is empty: it completes what is finished,
// and books the QP's next turn and its timer.
func (qp *QP) advance(now mono.Time) {
	if !qp.State.Sending() {
		return
	}
	qp.sender.retire(now)
	if qp.nextEmitter() != nil {
		qp.dev.scheduler.book(qp)
	}
	qp.dev.engine.Timers.Ensure(&qp.timer, qp.Deadline())
}

// Deadline implements engine.Timed.
func (qp *QP) Deadline() mono.Time {
	if !qp.State.Sending() {
		return mono.Never
	}
	return min(qp.startup.due, qp.receiver.retryAt, qp.patienceEnds())
}

// patienceEnds returns when a peer that owes something has been silent for too long.
func (qp *QP) patienceEnds() mono.Time {
	switch s := qp.stream; {
	case s.midFPDU() || qp.receiver.filling || qp.startup.held:
		return s.heardAt.Add(qp.terms.Patience)
	case len(s.backlog) > 0 || qp.sender.fetches.len() > 0:
		return max(s.heardAt, s.wroteAt).Add(qp.terms.Patience)
	default:
		return mono.Never
	}
}

// Expire implements engine.Timed.
func (qp *QP) Expire(now mono.Time) {
	switch {
	case !qp.State.Sending():
	case now >= qp.receiver.retryAt:
		qp.stream.parse(now)
	case now >= qp.startup.due:
		qp.startup.expire(qp, now)
	case now >= qp.patienceEnds():
		qp.abandon()
	}
	qp.advance(now)
}
