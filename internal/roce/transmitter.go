package roce

import (
	"cmp"
	"errors"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// A batch goes to the kernel at whichever of these comes first.
const batchFrames, batchBytes = 32, 48 << 10

// outlet is one of a context's links.
type outlet struct {
	driver.Sender
	burst int
	// trains is set if packets that leave together cost little more than one.
	trains bool
	// tap is nil if a hook sees the link's frames.
	tap *tap
}

// transmitter batches a context's frames onto its links.
type transmitter struct {
	// links has each once, those that stay within the host first.
	links []*outlet
	// local reaches the device's own addresses. It is network if the kernel loops them back.
	network, local *outlet
	// shared, if not nil, is the link of local. hook is then the way round it, if there is one.
	shared   driver.SharedLink
	hook     *outlet
	state    *maps.State
	counters *maps.Counters

	burst burst
	// alone is made afresh for each packet that has no path.
	alone         path
	frames, bytes int
	unflushed     bool
}

func newTransmitter(c *driver.Context) transmitter {
	t := transmitter{shared: c.Shared, state: c.State, counters: &c.State.Context.Counters}
	add := func(link driver.Sender, tap *tap) *outlet {
		out := &outlet{Sender: link, burst: link.Burst(), tap: tap}
		t.links = append(t.links, out)
		return out
	}
	if c.Local != nil {
		t.hook = add(&framer{Link: c.Local}, nil)
	}
	if c.Shared != nil {
		t.local = add(c.Shared, newTap(c))
		t.local.trains = true
	}
	switch frames := (&framer{Link: c.Wire, mirror: c.Local, state: c.State}); {
	case c.Sockets != nil:
		t.network = add(c.Sockets, newTap(c))
	case c.Trains != nil:
		t.network = add(newCoupler(frames, c.Trains), nil)
	default:
		t.network = add(frames, nil)
	}
	t.network.trains = c.Sockets != nil || c.Trains != nil && !c.Trains.Refused()
	t.local = cmp.Or(t.local, t.hook, t.network)
	return t
}

// startBurst returns an empty burst, which is valid until the next.
func (t *transmitter) startBurst() *burst {
	t.burst = burst{out: t}
	return &t.burst
}

// sendAlone sends a packet that has no payload.
func (t *transmitter) sendAlone(e *wire.Envelope, h *wire.Header, lane wire.Lane) {
	t.alone.template = e.Template()
	b := t.startBurst()
	b.reserve(&t.alone, h, 0, bundling{lane: lane})
	b.commit(h.Opcode, 0)
	b.close()
}

func (t *transmitter) linkFor(p *path) *outlet {
	if p.route.Loopback {
		return t.local
	}
	return t.network
}

// linkTo is linkFor one packet. The hook serves a context whose process has stopped or
// has yet to take up its channel, and shows a capture what would else be hidden.
func (t *transmitter) linkTo(p *path, dest wire.QPN, reliable bool) *outlet {
	if !p.route.Loopback || t.shared == nil || t.hook == nil {
		return t.linkFor(p)
	}
	if !t.shared.Reaches(dest, reliable) || t.state.Captured() && (reliable || t.shared.Drained()) {
		return t.hook
	}
	return t.local
}

// pausedUntil returns until when a burst must wait for a context of this device, or 0.
// What is never resent waits for the channel too, since the hook cannot pause its sender.
func (t *transmitter) pausedUntil(p *path, dest wire.QPN, reliable bool, now mono.Time) mono.Time {
	if !p.route.Loopback || t.shared == nil {
		return 0
	}
	until := t.shared.PausedUntil(dest, now)
	if until == 0 || t.linkTo(p, dest, reliable) == t.local || !reliable && !t.shared.Reaches(dest, reliable) {
		return until
	}
	return 0
}

// suspect follows an ACK timeout.
func (t *transmitter) suspect(p *path, dest wire.QPN) {
	if p.route.Loopback && t.shared != nil {
		t.shared.Suspect(dest)
	}
}

// mtuFor returns the payload of packets on a path, which both its ends work out alike.
func (t *transmitter) mtuFor(p *path, pathMTU wire.MTU) wire.MTU {
	if p != nil && p.route.Loopback && t.shared != nil {
		return wire.MaxMTU
	}
	return pathMTU
}

// gathers reports whether posts for a path should wait for company. That of a UD QP is nil.
func (t *transmitter) gathers(p *path) bool {
	if p == nil {
		return t.network.trains
	}
	return t.linkFor(p).trains
}

// bypassesNetwork reports whether the path's packets arrive as local ones.
func (t *transmitter) bypassesNetwork(p *path) bool { return t.linkFor(p) != t.network }

// queue adds the packet that has been built in the link's buffer, unless the firewall would drop it.
func (t *transmitter) queue(out *outlet, p *path, packet []byte) {
	if p.route.Blocked {
		return
	}
	if out.tap.open() {
		out.tap.show(&p.template, packet, true)
	}
	out.Queue(len(packet))
	length := max(p.overhead()+len(packet), wire.MinFrame)
	t.unflushed = true
	t.frames++
	t.bytes += length
	t.counters.TxPackets++
	t.counters.TxBytes += uint64(length)
}

func (t *transmitter) batchFull() bool { return t.frames >= batchFrames || t.bytes >= batchBytes }

func (t *transmitter) fitsBurst() bool {
	for _, l := range t.links {
		if l.Room() < l.burst {
			return false
		}
	}
	return true
}

// flush hands the batch to the kernel, and returns its size and whether all of it went.
func (t *transmitter) flush() (frames int, done bool) {
	frames = t.frames
	t.frames, t.bytes = 0, 0
	if t.unflushed {
		t.unflushed = false
		// Local first, so that a capture shows a request before the ACK that it draws.
		for _, l := range t.links {
			t.unflushed = !l.Flush() || t.unflushed
		}
	}
	return frames, !t.unflushed
}

// drained reports whether every frame that was flushed has left.
func (t *transmitter) drained() bool { return t.network.Drained() }

func (t *transmitter) close() (err error) {
	for _, l := range t.links {
		err = errors.Join(err, l.Close())
	}
	return err
}
