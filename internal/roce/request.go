package roce

import (
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// send takes the QP's turn as a requester, and returns how many frames it used.
func (s *sender) send(now mono.Time) (frames int) {
	defer s.advance()
	qp := s.qp
	qp.answerer.yield()
	if !qp.State.Sending() || !s.Ready() {
		return 0
	}
	slot, local := s.LocalWork()
	if local {
		s.doLocalWork(slot)
		return 1
	}
	first, dest := s.pathFor(slot), s.destOf(slot)
	allowed := qp.flow.allow(first, dest, requests, now)
	if allowed.bytes == 0 {
		return 0
	}
	s.Limit(allowed.window, allowed.readPackets)
	lane, packets := s.StartBurst(now)
	if !s.Ready() { // the window has shrunk
		return 0
	}
	b := qp.dev.out.startBurst()
	how := bundling{opcode: wire.OpcodeRequestBundle, room: s.packing.room(qp, now), apart: s.packing.trains.rests(now), lane: lane}
	var packet requester.Packet
	qp.dev.keys.Space.BeginRun()
	for how.more = true; how.more && !b.over(&allowed); {
		s.Next(&packet, now)
		packets -= s.psnsOf(&packet)
		how.more = packets > 0 && s.continues(first, dest)
		if packet.OnlyAsks {
			s.sendAsk(b, packet.PSN, lane)
		} else if !s.sendPacket(b, &packet, how, now) {
			s.fail(packet.Slot, rdma.ErrLocalProtection)
			break
		}
	}
	qp.dev.keys.Space.EndRun()
	if s.EndBurst(now, qp.flow.crowded()) {
		b.askForAck()
	}
	b.close()
	qp.flow.spend(b, &allowed, s.Backlogged(), now)
	return b.frames
}

func (s *sender) psnsOf(packet *requester.Packet) int {
	if packet.Length <= uint32(s.MTU) {
		return 1
	}
	return int(s.MTU.Packets(packet.Length))
}

func (s *sender) pathFor(slot requester.Slot) *path {
	if s.qp.Type == rdma.UD {
		return pathOf(s.request(slot).To)
	}
	return s.qp.paths.current()
}

func (s *sender) destOf(slot requester.Slot) rdma.QPN {
	if s.qp.Type == rdma.UD {
		return s.request(slot).DestQPN
	}
	return s.qp.Attr.PeerQPN
}

// continues reports whether another packet can join a burst that was allowed on a path, to a QP.
func (s *sender) continues(allowedOn *path, dest rdma.QPN) bool {
	if !s.Ready() {
		return false
	}
	slot, local := s.LocalWork()
	if local || s.qp.Type != rdma.UD {
		return !local
	}
	// Within the host, each context pauses its senders by itself.
	sameReceiver := !allowedOn.route.Loopback || maps.SlotOf(s.destOf(slot)) == maps.SlotOf(dest)
	return sameReceiver && s.pathFor(slot).pausesWith(allowedOn)
}

// doLocalWork runs a Bind or an Invalidate, in its place in the send queue.
func (s *sender) doLocalWork(slot requester.Slot) {
	qp, r, status := s.qp, s.request(slot), rdma.Success
	if r.Op == rdma.Bind && !qp.dev.keys.Bind(qp.QP, qp.Sends.Binding(int(slot))) {
		status = rdma.ErrBind
	} else if r.Op == rdma.Invalidate && !qp.dev.keys.Invalidate(qp.QP, r.Remote.Key) {
		status = rdma.ErrLocalOperation
	}
	switch {
	case !qp.State.Sending(): // revoking drains the inbox, which has stopped the QP
	case status != rdma.Success:
		s.fail(slot, status)
	default:
		s.LocalDone()
	}
}

// sendAsk sends an empty WRITE with a PSN that the peer has already had. It is not
// executed, and like any duplicate it draws an ACK of all that has arrived. The peer must be xroce.
func (s *sender) sendAsk(b *burst, psn rdma.PSN, lane wire.Lane) {
	h := wire.Header{AckReq: true}
	s.qp.address(&h, wire.Write, wire.Only, psn)
	b.reserve(s.qp.paths.current(), &h, 0, bundling{lane: lane})
	b.commit(h.Opcode, 0)
}

// header fills in the headers of a packet of the request.
func (s *sender) header(h *wire.Header, r *rdma.Request, packet *requester.Packet) {
	kind, traits := &operations[r.Op], packet.Position
	last := traits&wire.Last != 0
	if last {
		traits |= kind.lastTraits
	}
	s.qp.address(h, kind.operation, traits, packet.PSN)
	h.AckReq = r.Op.Fetches()
	h.Solicited = last && r.Flags&rdma.Solicited != 0 && r.Op.NeedsReceive()
	h.Address, h.Key, h.Length = r.Remote.Addr, r.Remote.Key, r.RemoteLength
	h.Operand, h.Compare = r.Operand, r.Compare
	h.Imm = r.Imm
	h.SRQ = r.SRQ
	h.Scope = r.Scope
	if r.Op == rdma.Read {
		h.Address += uint64(packet.Offset)
		h.Length = packet.Length
	}
}

// sendPacket reports false if a buffer has become unusable.
func (s *sender) sendPacket(b *burst, packet *requester.Packet, how bundling, now mono.Time) bool {
	qp, d, r, p := s.qp, s.qp.dev, s.request(packet.Slot), s.pathFor(packet.Slot)
	var h wire.Header
	s.header(&h, r, packet)
	if qp.Type == rdma.UD {
		h.DestQPN, h.QKey, h.SourceQPN = r.DestQPN, r.QKey, qp.Number
		if p.multicast {
			h.DestQPN = wire.MulticastQPN
		}
	}
	length := 0
	if r.Op.CarriesData() {
		length = int(packet.Length)
	}
	if packet.Resend {
		how.room, how.apart = 0, true
	}
	weight := 0
	if r.Op.Fetches() {
		weight = wire.ReplyWeight(max(packet.Length, 8))
		b.fitReply(weight)
		how.more = how.more && 2*weight <= wire.ReplyRoom
	}
	payload := b.reserve(p, &h, length, how)
	if len(r.Inline) > 0 {
		copy(payload, r.Inline[packet.Offset:])
	} else if !d.keys.Gather(qp.PD, payload, r.Buffers, packet.Offset) {
		return false
	}
	b.commit(h.Opcode, len(payload))
	if packet.Resend {
		qp.record.Report.Resends++
		d.counters.Retransmits++
		s.packing.resent(qp, packet.PSN, 1, now)
	} else {
		s.packing.sent(packet.PSN, b, qp.mtu)
	}
	if weight > 0 {
		b.addReply(weight)
	}
	if r.Op == rdma.Read {
		b.addResponse(int(packet.Length), int(qp.mtu.Packets(packet.Length)))
	}
	return true
}
