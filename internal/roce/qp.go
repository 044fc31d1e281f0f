package roce

import (
	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/verbs/congestion"
)

var qpTypes = [...]struct {
	service wire.Service
	accepts uint32
}{
	rdma.RC:           {wire.RC, maps.AcceptsRequests | maps.AcceptsResponses},
	rdma.UC:           {wire.UC, maps.AcceptsRequests},
	rdma.UD:           {wire.UD, maps.AcceptsRequests},
	rdma.XRCInitiator: {wire.XRC, maps.AcceptsResponses},
	rdma.XRCTarget:    {wire.XRC, maps.AcceptsRequests},
}

// QP is a provider.QP. It keeps the QP's state, and ties its parts together.
type QP struct {
	*rdma.QP
	dev     *Device
	service wire.Service
	// mtu is the payload of its packets, which may exceed the path MTU where there is no wire.
	mtu        rdma.MTU
	record     *maps.QP
	generation maps.QPGeneration
	timer      engine.Timer
	// own is the QP's receive queue and srq its SRQ. At most one is set.
	own *recvQueue
	srq *SRQ

	paths    pathPair
	flow     flow
	sender   sender
	executor executor
	answerer answerer
	marks    marks

	agreement agreement
}

// NewQP implements provider.Device.
func (d *Device) NewQP(common *rdma.QP, ring provider.Block, shared provider.SRQ) (provider.QP, error) {
	qp := &QP{QP: common, dev: d, service: qpTypes[common.Type].service}
	index, err := d.qps.Add(qp)
	if err != nil {
		return nil, err
	}
	qp.Number = d.state.Slot.QPN(index)
	qp.Fail = qp.fail
	qp.record = &d.state.QPs[index]
	qp.generation = qp.record.Renew(qp.Type)
	qp.srq, _ = shared.(*SRQ)
	if ring != nil {
		qp.own = d.newRecvQueue(maps.RecvQueueIndex(index), common.Recvs, ring)
	}
	qp.paths.qp, qp.flow.qp, qp.executor.qp = qp, qp, qp
	qp.sender = sender{qp: qp, turn: turn{qp: qp}, Requester: requester.New(common.Sends.Slots())}
	qp.answerer = answerer{qp: qp, turn: turn{qp: qp}, retiring: turn{qp: qp}}
	d.engine.Timers.Add(&qp.timer, qp)
	return qp, nil
}

// Modify implements provider.QP.
func (qp *QP) Modify(c *provider.Change) {
	qp.State, qp.Attr = c.State, c.Attr
	connects := c.State == rdma.ReadyToReceive
	if connects {
		qp.flow.controller = qp.dev.newController(c.Attr.MTU, pathOf(c.Path))
		qp.sender.Controller = qp.flow.controller
	}
	if c.Path != nil {
		qp.paths.setCurrent(pathOf(c.Path))
	}
	if c.AltPath != nil {
		qp.paths.setAlternate(pathOf(c.AltPath))
	}
	if c.Mask&rdma.AttrMigration != 0 {
		qp.paths.setMigration(c.Migration)
	}
	if connects || c.Mask&rdma.AttrMTU != 0 {
		qp.mtu = qp.dev.out.mtuFor(qp.paths.current(), qp.Attr.MTU)
	}
	qp.configureResponder()
	if connects {
		qp.agreement.start(qp, c.Mask&rdma.AttrExtensions != 0)
		qp.startResponder()
		qp.flow.joinPeer()
	}
	qp.sender.modify(c)
}

func (qp *QP) configureResponder() {
	domain, queue := qp.PD, maps.RecvQueueIndex(maps.IndexOf(qp.Number))
	if qp.Type == rdma.XRCTarget {
		domain = qp.XRC
	}
	if qp.srq != nil {
		queue = qp.srq.index
	}
	qp.record.Configure(uint8(qp.service), domain, queue, qp.mtu, &qp.Attr)
}

func (qp *QP) startResponder() {
	notices := maps.NoticeFirstRequest
	if qp.Type == rdma.UD {
		notices = 0
	}
	qp.paths.shareRouting()
	qp.record.Start(qpTypes[qp.Type].accepts, qp.Attr.RecvPSN, notices)
}

// Reset implements provider.QP.
func (qp *QP) Reset() {
	d := qp.dev
	d.engine.SendWaiting()
	qp.record.Stop()
	d.fence()
	d.flushFailed()
	qp.answerer.sendLast()
	d.flushFailed()

	qp.State, qp.Attr, qp.Err = rdma.Reset, rdma.Attr{}, nil
	qp.mtu, qp.agreement = 0, agreement{}
	qp.generation = qp.record.Renew(qp.Type)
	qp.sender.reset()
	qp.executor.reset()
	qp.answerer.reset()
	qp.flow.reset()
	qp.dropReceives()
	d.keys.RevokeWindows(qp.QP)
	qp.paths.reset()
}

// Close implements provider.QP.
func (qp *QP) Close() {
	d := qp.dev
	d.engine.Timers.Remove(&qp.timer)
	d.qps.Remove(maps.IndexOf(qp.Number))
	if qp.own != nil {
		qp.own.memory.Release()
	}
	qp.record.Report.Exists = 0
}

// PostedSends implements provider.QP.
func (qp *QP) PostedSends() { qp.sender.take() }

// SetRateLimit implements provider.QP.
func (qp *QP) SetRateLimit(limit congestion.Rate) {
	qp.flow.limit.SetRate(limit, qp.dev.engine.Now())
	qp.resume()
}

// Query implements provider.QP.
func (qp *QP) Query() provider.Info {
	info := provider.Info{
		Migration: qp.paths.migration, SendPSN: qp.Attr.SendPSN, RecvPSN: qp.Attr.RecvPSN, Drained: qp.sender.Drained(),
		Resends: qp.record.Report.Resends, CongestionReports: qp.marks.count,
		RoundTrip: qp.sender.RoundTrip(), RateLimit: qp.flow.limit.Rate, Extensions: qp.agreement.used,
	}
	if qp.State >= rdma.ReadyToReceive {
		info.RecvPSN = rdma.PSN(qp.record.Responder.ExpectedPsn)
		info.Requests = qp.record.Responder.Packets
	}
	if qp.State.Sending() {
		info.SendPSN = qp.sender.NextPSN()
	}
	if p := qp.paths.current(); p != nil {
		info.Path = p.vector
	}
	if p := qp.paths.alternate(); p != nil {
		info.AltPath = p.vector
	}
	return info
}

// report keeps the record that xroce qp shows up to date.
func (qp *QP) report() {
	r, report := &qp.sender.Requester, &qp.record.Report
	notReady, retries := r.Waiting()
	report.State = uint8(qp.State)
	report.RetriesUsed = retries
	report.PeerNotReady = 0
	if notReady {
		report.PeerNotReady = 1
	}
	report.NextPsn = uint32(r.NextPSN())
	report.UnackedPsn = uint32(r.UnackedPSN())
	report.RoundTripNs = uint64(r.RoundTrip())
	report.Window = uint32(qp.flow.window)
	report.Rate = uint64(qp.flow.rate())
}

// handle takes one record from the inbox. The responder has made every check on it.
func (qp *QP) handle(record *maps.Record, payload []byte, now mono.Time) {
	layout := wire.Opcode(record.Opcode).Layout()
	// Without a window, only the hook's work in its system call holds a sender back.
	if (len(payload) > 0 || record.Flags&maps.FlagCompletes != 0) && qp.Type.Reliable() {
		qp.record.TakeTrains()
	}
	if record.Notices != 0 {
		qp.heed(record.Notices)
	}
	if record.Flags&maps.FlagCongested != 0 {
		qp.marks.answer(qp, record, payload, now)
	}
	switch {
	case record.Action != maps.ActionResponse:
		qp.executor.handle(record, layout, payload, now)
	case layout.Operation == wire.CNP:
		qp.notified(rdma.PSN(record.Psn), now)
	case layout.Operation == wire.Offer:
		qp.agreement.hear(qp, wire.Offered(record.Psn))
	default:
		qp.sender.handle(record, layout, payload, now)
	}
}

func (qp *QP) heed(notices uint8) {
	qp.record.ClearNotices(notices) // the responder does so only for requests
	if notices&maps.NoticeFirstRequest != 0 && qp.State == rdma.ReadyToReceive {
		qp.Raise(rdma.EventEstablished)
	}
	qp.paths.heed(notices)
}

// address fills in what all of the QP's packets have in common.
func (qp *QP) address(h *wire.Header, operation wire.Operation, traits wire.Trait, psn rdma.PSN) {
	h.Opcode = wire.OpcodeFor(qp.service, operation, traits)
	h.MigReq = qp.paths.migration == rdma.Migrated
	h.PKey = qp.Attr.PKey
	h.DestQPN = qp.Attr.PeerQPN
	h.PSN = psn
}

// Deadline implements engine.Timed.
func (qp *QP) Deadline() mono.Time {
	deadline := min(qp.flow.deadline(), qp.answerer.deadline())
	if qp.State.Sending() {
		return min(deadline, qp.sender.Deadline())
	}
	return deadline
}

// Expire implements engine.Timed.
func (qp *QP) Expire(now mono.Time) {
	qp.sender.expire(now)
	qp.answerer.expire(now)
	if until := qp.flow.pacedUntil; until > now {
		qp.wakeAt(until)
		qp.sender.advance()
	} else {
		qp.resume()
	}
}

func (qp *QP) wakeAt(deadline mono.Time) { qp.dev.engine.Timers.Ensure(&qp.timer, deadline) }

// resume ends a wait for the pacers.
func (qp *QP) resume() {
	qp.flow.resume()
	qp.answerer.bookIfAny()
	qp.sender.advance()
}
