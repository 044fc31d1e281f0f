package roce

import (
	"errors"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// A batch goes to the kernel at whichever of these comes first.
const batchFrames, batchBytes = 32, 48 << 10

// transmitter batches a context's frames onto its links.
type transmitter struct {
	// wire reaches the network, and local the device's own addresses.
	wire, local link.Link
	state       *maps.State
	counters    *maps.Counters

	burst burst
	// alone is made afresh for each packet that has no path.
	alone         path
	frames, bytes int
	unflushed     bool
}

// startBurst returns an empty burst, which is valid until the next.
func (t *transmitter) startBurst() *burst {
	t.burst = burst{out: t}
	return &t.burst
}

// sendAlone sends a packet that has no payload.
func (t *transmitter) sendAlone(e *wire.Envelope, h *wire.Header) {
	t.alone.template = e.Template()
	b := t.startBurst()
	b.reserve(&t.alone, h, 0, bundling{})
	b.commit(h.Opcode, 0)
	b.close()
}

func (t *transmitter) linkFor(p *path) link.Link {
	if p.route.Loopback {
		return t.local
	}
	return t.wire
}

// queue adds the frame that has been built in the buffer of the path's link.
func (t *transmitter) queue(p *path, frame []byte) {
	// No network sends a frame back to where it came from, so the responder gets a copy
	// for the group's local members, or for a capture.
	if !p.route.Loopback && (p.multicast || t.state.Captured()) {
		t.local.Queue(copy(t.local.Frame(), frame))
	}
	t.linkFor(p).Queue(len(frame))
	t.unflushed = true
	t.frames++
	t.bytes += len(frame)
	t.counters.TxPackets++
	t.counters.TxBytes += uint64(len(frame))
}

func (t *transmitter) batchFull() bool { return t.frames >= batchFrames || t.bytes >= batchBytes }

func (t *transmitter) fitsBurst() bool {
	return t.wire.Room() >= burstFrames && t.local.Room() >= burstFrames
}

// flush hands the batch to the kernel, and returns its size and whether all of it went.
func (t *transmitter) flush() (frames int, done bool) {
	frames = t.frames
	t.frames, t.bytes = 0, 0
	if t.unflushed {
		// Local first, so that a capture shows a request before the ACK that it draws.
		localDone, wireDone := t.local.Flush(), t.wire.Flush()
		t.unflushed = !wireDone || !localDone
	}
	return frames, !t.unflushed
}

// drained reports whether every frame that was flushed has left.
func (t *transmitter) drained() bool { return t.wire.Drained() }

func (t *transmitter) close() error { return errors.Join(t.wire.Close(), t.local.Close()) }
