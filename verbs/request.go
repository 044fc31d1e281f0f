package verbs

import (
	"encoding/binary"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// sendRequests takes the QP's turn, and returns how many frames it used.
func (qp *QP) sendRequests(now mono.Time) (frames int) {
	defer qp.advance()
	qp.answersHadTurn = false
	if qp.answers.Len() > 0 {
		qp.dev.answering.push(&qp.answerLink)
	}
	r := &qp.requester
	if !qp.sending() || !r.Ready() {
		return 0
	}
	slot, local := r.LocalWork()
	if local {
		qp.doLocalWork(slot)
		return 1
	}
	route := qp.path()
	if qp.config.Type == UD {
		route = qp.sends[slot].path
	}
	allowance := qp.allowance(route, false, now)
	if allowance == 0 {
		return 0
	}
	t, b := qp.dev.startTurn(), bundling{opcode: wire.OpcodeRequestBundle, room: qp.bundleRoom(&qp.requestFrames, now)}
	if r.RoundTrip() > longRoundTrip {
		t.share = quantum * int(r.MTU)
	}
	r.Limit(qp.windowLeft(), qp.readBurst(t.share, allowance))
	if !r.Ready() { // the window has shrunk
		return 0
	}
	var packet requester.Packet
	for more := true; more && !t.over(allowance); {
		r.Next(&packet, now)
		if more = r.Ready(); more {
			_, local = r.LocalWork()
			more = !local
		}
		if packet.OnlyAsks {
			qp.sendAsk(t, packet.PSN)
		} else if b.more = more; !qp.sendRequest(t, &packet, b, now) {
			qp.failSend(packet.Slot, ErrLocalProtection)
			break
		}
	}
	if r.EndBurst(now, qp.dev.inFlight-qp.charged >= flightBudget/2) {
		t.askForAck()
	}
	t.close()
	qp.spend(t, r.Backlogged(), now)
	return t.frames
}

// readBurst returns how many packets a READ request may ask for at once. They
// must be enough for MaxReads requests to fill the window.
func (qp *QP) readBurst(share, allowance int) int {
	mtu, reads := int(qp.requester.MTU), max(qp.attr.MaxReads, 1)
	burst := min(allowance/mtu, max(share/mtu, qp.window/reads))
	if qp.window < requester.Window {
		// A controller is at work, and requests wait behind holes. The pacer repays it.
		burst = max(burst, (3*qp.window+reads-1)/reads)
	}
	return burst
}

// address fills in what all of the QP's packets have in common.
func (qp *QP) address(h *wire.Header, operation wire.Operation, traits wire.Trait, psn PSN) {
	h.Opcode, h.PSN = wire.OpcodeFor(qp.service, operation, traits), psn
	h.MigReq, h.PKey, h.DestQPN = qp.attr.Migration == Migrated, qp.pkey, qp.attr.PeerQPN
}

// sendAsk sends an empty WRITE with a PSN that the peer has already had. It is not
// executed, and like any duplicate it draws an ACK of all that has arrived.
func (qp *QP) sendAsk(t *turn, psn PSN) {
	h := wire.Header{AckReq: true}
	qp.address(&h, wire.Write, wire.Only, psn)
	t.reserve(qp.path(), &h, 0, bundling{})
	t.commit(h.Opcode, 0)
}

// sendRequest builds a packet. It reports false if a buffer has become unusable.
func (qp *QP) sendRequest(t *turn, packet *requester.Packet, b bundling, now mono.Time) bool {
	d, s := qp.dev, &qp.sends[packet.Slot]
	kind, traits := &ops[s.op], packet.Position
	last := traits&wire.Last != 0
	if last {
		traits |= kind.lastTraits
	}
	var h wire.Header
	qp.address(&h, kind.operation, traits, packet.PSN)
	fetches := kind.operation >= wire.Read
	h.AckReq = fetches
	h.Solicited = last && kind.needsReceive && s.flags&Solicited != 0
	h.Address, h.Key, h.Length = s.remote.Addr, s.remote.Key, s.span
	h.Imm, h.Operand, h.Compare, h.SRQ, h.Scope = s.imm, s.operand, s.compare, s.srq, s.scope
	if s.op == Read {
		h.Address += uint64(packet.Offset)
		h.Length = packet.Length
	}
	route := qp.path()
	if qp.config.Type == UD {
		route, h.DestQPN, h.QKey, h.SourceQPN = s.path, s.destQPN, s.qkey, qp.number
	}

	length := packet.Length
	if !kind.carriesData {
		length = 0
	}
	if packet.Resend {
		b.room = 0
	}
	weight := 0
	if fetches {
		if weight = wire.ReplyWeight(max(packet.Length, 8)); t.replies > 0 && t.replies+weight > wire.ReplyRoom {
			t.close()
		}
		b.more = b.more && 2*weight <= wire.ReplyRoom
	}
	payload := t.reserve(route, &h, int(length), b)
	if len(s.inline) > 0 {
		copy(payload, s.inline[packet.Offset:])
	} else if !qp.pd.gather(payload, s.buffers, packet.Offset) {
		return false
	}
	t.commit(h.Opcode, len(payload))
	if packet.Resend {
		qp.shared.Report.Resends++
		d.counters.Retransmits++
		qp.requestFrames.resent(packet.PSN, 1, d, now)
	} else if b.room > 0 {
		qp.requestFrames.sent(packet.PSN, t, qp.attr.MTU)
	}
	if t.replies += weight; t.replies > wire.ReplyRoom-weight {
		t.close() // another like it would not fit
	}
	if s.op == Read {
		t.payload += int(packet.Length)
		t.wireBytes += int(packet.Length) + int(qp.attr.MTU.Packets(packet.Length)-1)*(route.overhead()+wire.BTHLen)
	}
	return true
}

// handleResponse gives the requester an ACK, a NAK or data that it asked for.
func (qp *QP) handleResponse(record *maps.Record, payload []byte, now mono.Time) {
	response := requester.Response{
		Operation: wire.Opcode(record.Opcode).Layout().Operation,
		Syndrome:  wire.Syndrome(record.Syndrome),
		PSN:       PSN(record.Psn),
		Length:    uint32(len(payload)),
		Kept:      wire.Kept(record.Operand),
		ArrivedAt: mono.Time(record.ArrivedAt),
	}
	if response.Operation == wire.CNP {
		qp.notified(now)
		return
	}
	if !qp.sending() {
		return
	}
	qp.judge(&response, record.Operand, payload, now)
	if len(qp.kept) > 0 {
		qp.deliverKept(now)
	}
	qp.lastAnswer = response.ArrivedAt
	qp.advance()
}

func (qp *QP) judge(response *requester.Response, original uint64, payload []byte, now mono.Time) {
	counters := qp.dev.counters
	outcome, slot, offset := qp.requester.Handle(response, now)
	switch {
	case outcome == requester.Stale:
		counters.StaleResponses++
	case outcome == requester.Keep:
		qp.keep(response, original, payload)
	case outcome == requester.Deliver:
		var word [8]byte
		if response.Operation == wire.AtomicAcknowledge {
			payload = binary.NativeEndian.AppendUint64(word[:0], original)
		}
		if !qp.pd.scatter(qp.sends[slot].buffers, offset, payload) {
			qp.failSend(slot, ErrLocalProtection)
		}
	case response.Syndrome.IsRNR():
		counters.RnrNaksReceived++
	case !response.Syndrome.IsAck():
		counters.NaksReceived++
	}
}

func (qp *QP) failSend(slot requester.Slot, status Status) {
	qp.sends[slot].status = status
	qp.requester.Fail(slot)
}

var failureStatus = [...]Status{
	requester.RetriesExceeded:      ErrRetryExceeded,
	requester.RNRRetriesExceeded:   ErrRNRRetryExceeded,
	requester.RemoteInvalidRequest: ErrRemoteInvalidRequest,
	requester.RemoteAccess:         ErrRemoteAccess,
	requester.RemoteOperation:      ErrRemoteOperation,
	requester.RemoteInvalidXRC:     ErrRemoteInvalidSRQ,
	requester.BadResponse:          ErrBadResponse,
	requester.BadResponseLength:    ErrLocalLength,
}

// advance follows any change to the requester: it completes what is finished,
// and books the QP's next turn and its timer.
func (qp *QP) advance() {
	d, r := qp.dev, &qp.requester
	if !qp.sending() {
		return
	}
	if r.OutOfRetries() && qp.attr.Migration == Armed {
		qp.migrate()
	}
	for slot, failure, ok := r.Retire(); ok; slot, failure, ok = r.Retire() {
		status := failureStatus[failure]
		if failure == requester.Local {
			status = qp.sends[slot].status
		}
		qp.completeSend(slot, status)
		if status != Success {
			qp.failRequester(status)
		}
		if !qp.sending() {
			return
		}
	}
	if qp.notifyDrained && r.Drained() {
		qp.notifyDrained = false
		qp.raise(EventSendQueueDrained)
	}
	qp.charge()
	if qp.pacedUntil == 0 && r.Ready() {
		d.requesting.push(&qp.requestLink)
	}
	qp.report()
	d.timers.ensure(qp, r.Deadline())
}

func (qp *QP) completeSend(slot requester.Slot, status Status) {
	s := &qp.sends[slot]
	if status == Success && s.flags&Unsignaled != 0 {
		return
	}
	if c := qp.config.SendCQ.add(qp, status != Success); c != nil {
		c.ID, c.Op, c.Status, c.Len = s.id, s.op, status, int(s.length)
		c.Time, c.sender = int64(max(qp.lastAnswer, qp.dev.lastPoll)), qp
		qp.unpolled++
	}
}
