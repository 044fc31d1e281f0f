package roce

import (
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// A burst ends at this much payload, or at as many frames as its link says.
const burstBytes = 64 << 10

// burst packs one QP's packets into frames. The newest frame stays open until the
// next starts or the burst ends, so that it can still take packets, or an AckReq.
type burst struct {
	out *transmitter
	// frames, payload and wireBytes count what has been added. wireBytes is what
	// the standard wire would carry, so that rates mean the same with bundles.
	frames, payload, wireBytes int
	// most is the limit on frames, once there is one.
	most int
	open openFrame
}

type openFrame struct {
	path  *path
	link  *outlet
	bytes []byte // from the BTH on, and nil unless a frame is open
	// length is that of the packets so far, without a bundle's own BTH.
	length int
	// room is what a bundle may hold, and 0 for a plain frame.
	room, packets int
	newestBTH     int
	// replies is the wire.ReplyWeight of its fetches.
	replies int
}

// bundling says how a packet leaves, and may share a frame with the ones after it.
type bundling struct {
	opcode wire.Opcode
	// room is the most that a bundle may hold, or 0 for none.
	room int
	// more is set if another packet is ready. None is ever waited for.
	more bool
	// apart keeps its frame out of trains.
	apart bool
	lane  wire.Lane
}

// over reports whether the burst has had its allowance.
func (b *burst) over(a *allowance) bool {
	return b.frames >= max(b.most, 1) || b.payload >= a.payload || b.wireBytes >= a.bytes
}

// reserve writes a packet's headers and returns where its payload goes. Once that
// is there, commit adds the packet; otherwise the next one takes its place.
func (b *burst) reserve(p *path, h *wire.Header, length int, how bundling) (payload []byte) {
	f, size := &b.open, wire.PacketLen(h.Opcode, length)
	if f.bytes == nil || f.length+size > min(f.room, how.room) || f.packets == maps.MaxBundlePackets || how.lane != p.template.Lane() {
		b.close()
		f.path = p
		p.template.SetLane(how.lane)
		f.link = b.out.linkTo(p, h.DestQPN, h.Opcode.Service().Reliable())
		if how.apart {
			f.link.Uncouple()
		}
		f.bytes = f.link.Next(&p.template, h.DestQPN)
		b.most = f.link.burst
		f.length, f.room, f.packets, f.replies = 0, 0, 0, 0
		if !how.more || 2*size > how.room {
			return wire.PutPacket(f.bytes, h, length)
		}
		f.room = how.room
		outer := wire.Header{Opcode: how.opcode, MigReq: h.MigReq, PKey: h.PKey, DestQPN: h.DestQPN, PSN: wire.BundleVersion}
		wire.PutPacket(f.bytes, &outer, 0)
	}
	return wire.PutBundled(f.bytes[f.nextBTH():], h, length)
}

func (f *openFrame) nextBTH() int {
	if f.room == 0 {
		return 0
	}
	return wire.BTHLen + f.length
}

// size is from the BTH through the pad.
func (f *openFrame) size() int { return max(f.nextBTH(), f.length) }

func (b *burst) commit(opcode wire.Opcode, length int) {
	f, size := &b.open, wire.PacketLen(opcode, length)
	if f.packets == 0 {
		b.frames++
	}
	f.packets++
	f.newestBTH = f.nextBTH()
	f.length += size
	if f.room != 0 {
		b.out.counters.TxBundled++
	}
	b.payload += length
	b.wireBytes += f.path.overhead() + size
}

// bundled returns how much the open frame holds, if it is a bundle.
func (b *burst) bundled() int { return min(b.open.length, b.open.room) }

// fitReply closes the open frame if the hook could not answer one more fetch in it.
func (b *burst) fitReply(weight int) {
	if b.open.replies > 0 && b.open.replies+weight > wire.ReplyRoom {
		b.close()
	}
}

// addReply follows the commit of a fetch.
func (b *burst) addReply(weight int) {
	b.open.replies += weight
	b.fitReply(weight)
}

// addResponse follows the commit of a READ, which pays for what it asks for.
func (b *burst) addResponse(length, packets int) {
	b.payload += length
	b.wireBytes += length + (packets-1)*(b.open.path.overhead()+wire.BTHLen)
}

// askForAck sets AckReq on the newest packet.
func (b *burst) askForAck() {
	if f := &b.open; f.bytes != nil && f.packets > 0 {
		wire.AskForAck(f.bytes[f.newestBTH:])
	}
}

// close seals and queues the open frame.
func (b *burst) close() {
	f := &b.open
	if f.bytes != nil && f.packets > 0 {
		b.out.queue(f.link, f.path, f.bytes[:f.size()])
	}
	f.bytes = nil
}
