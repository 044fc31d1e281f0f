package verbs

import (
	"sync/atomic"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// turn packs one QP's packets into frames. The newest frame stays open until the
// next starts or the turn ends, so that it can still take packets, or an AckReq.
type turn struct {
	dev *Device
	// frames, payload and wireBytes count what has been added. wireBytes is what
	// the standard wire would carry, so that rates mean the same with bundles.
	frames, payload, wireBytes int
	// share is the payload at which the turn ends.
	share int

	path  *path
	link  link.Link
	frame []byte // nil unless one is open
	// length is that of the frame's payload, which for a bundle is its packets.
	length int
	// room is what a bundle may hold, and 0 for a plain frame.
	room, packets int
	newestBTH     int
	// replies is the wire.ReplyWeight of the open frame's fetches.
	replies int
}

func (d *Device) startTurn() *turn {
	d.turn = turn{dev: d, share: quantumBytes}
	return &d.turn
}

// over reports whether the turn has had its share, given what its pacers allow.
func (t *turn) over(allowance int) bool {
	return t.frames >= quantum || t.payload >= t.share || t.wireBytes >= allowance
}

// bundling says how a packet may share a frame with the ones after it.
type bundling struct {
	opcode wire.Opcode
	// room is the most that a bundle may hold, or 0 for none.
	room int
	// more is set if another packet is ready. None is ever waited for.
	more bool
}

// reserve writes a packet's headers and returns where its payload goes. Once that
// is there, commit adds the packet; otherwise the next one takes its place.
func (t *turn) reserve(p *path, h *wire.Header, length int, b bundling) (payload []byte) {
	size := wire.PacketLen(h.Opcode, length)
	if t.frame == nil || t.length+size > min(t.room, b.room) || t.packets == maps.MaxBundlePackets {
		t.close()
		t.path, t.link = p, t.dev.wire
		if p.route.Loopback {
			t.link = t.dev.local
		}
		t.frame, t.length, t.room, t.packets, t.replies = t.link.Frame(), 0, 0, 0, 0
		if !b.more || 2*size > b.room {
			return p.template.Begin(t.frame, h, length)
		}
		t.room = b.room
		outer := wire.Header{Opcode: b.opcode, MigReq: h.MigReq, PKey: h.PKey, DestQPN: h.DestQPN, PSN: wire.BundleVersion}
		p.template.Begin(t.frame, &outer, 0)
	}
	return wire.PutBundled(t.frame[t.nextBTH():], h, length)
}

func (t *turn) nextBTH() int {
	if t.room == 0 {
		return t.path.template.BTHOffset()
	}
	return t.path.template.BTHOffset() + wire.BTHLen + t.length
}

func (t *turn) commit(opcode wire.Opcode, length int) {
	size := wire.PacketLen(opcode, length)
	if t.packets++; t.packets == 1 {
		t.frames++
	}
	t.newestBTH = t.nextBTH()
	if t.room == 0 {
		t.length = length
	} else {
		t.length += size
		t.dev.counters.TxBundled++
	}
	t.payload += length
	t.wireBytes += t.path.overhead() + size
}

// askForAck sets AckReq on the newest packet.
func (t *turn) askForAck() {
	if t.frame != nil && t.packets > 0 {
		wire.AskForAck(t.frame[t.newestBTH:])
	}
}

// close seals and queues the open frame.
func (t *turn) close() {
	d, frame := t.dev, t.frame
	if t.frame = nil; frame == nil || t.packets == 0 {
		return
	}
	n := t.path.template.Seal(frame, t.length)
	// No network sends a frame back to where it came from, so XDP gets a copy for
	// the group's local members, or for a capture.
	if t.link != d.local && (t.path.multicast || atomic.LoadUint32(&d.state.Context.Capturing) != 0) {
		d.local.Queue(copy(d.local.Frame(), frame[:n]))
	}
	t.link.Queue(n)
	d.unflushed = true
	d.batchedFrames++
	d.batchedBytes += n
	d.counters.TxPackets++
	d.counters.TxBytes += uint64(n)
}
