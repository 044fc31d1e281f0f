// Package shm carries packets between the contexts of one device, through shared memory.
//
// Each pair that exchanges packets has a channel of two rings, which the agent makes and
// gives to no third. There is no wire, and so no ICRC. The receiver's responder checks
// everything else, as it would on one.
package shm

import (
	"math"
	"slices"
	"time"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

const (
	// maxPause is how long packets wait for a peer to make room. It is far more
	// than a busy scheduler takes, so the peer has stopped. They are then lost, as on a wire.
	maxPause = 250 * time.Millisecond
	// meetAgain follows a meeting that has failed.
	meetAgain = 10 * time.Millisecond
)

// Link is a driver.SharedLink. Only Invited, Left, Forget and the doorbell's methods may
// run beside the rest.
type Link struct {
	lobby lobby
	peers [maps.MaxContexts]peer
	// channels is in the order of their making, and so of their packets.
	channels, unflushed []*channel
	// open is the channel that has the buffer from Next, or nil if that is lost.
	open *channel
	lost [link.MaxFrame]byte
}

// peer is what the link knows of another context.
type peer struct {
	channel *channel
	// since is when a channel was asked for or, if refused, when that was heard.
	since   mono.Time
	refused bool
}

// New returns the link of a context.
func New(own maps.Slot, meet Meet) (*Link, error) {
	l := &Link{}
	if err := l.lobby.open(own, meet); err != nil {
		return nil, err
	}
	return l, nil
}

// Invited says that a peer is waiting to meet.
func (l *Link) Invited(peer maps.Slot) { l.lobby.start(peer, true) }

// Left says that a context has closed. Its process may be holding on to the channel,
// which must not serve the next context in that slot.
func (l *Link) Left(peer maps.Slot) { l.lobby.end(func(s maps.Slot) bool { return s == peer }) }

// Forget is Left for any peer, since news of some may have been missed.
func (l *Link) Forget() { l.lobby.end(func(s maps.Slot) bool { return s != l.lobby.own }) }

func (l *Link) peerOf(dest wire.QPN) *peer { return &l.peers[maps.SlotOf(dest)] }

// Reaches implements driver.SharedLink.
func (l *Link) Reaches(dest wire.QPN, reliable bool) bool {
	c := l.peerOf(dest).channel
	if c != nil && c.suspect {
		c.suspect = !c.out.drained()
	}
	return c != nil && (!c.suspect || !reliable)
}

// Suspect implements driver.SharedLink.
func (l *Link) Suspect(dest wire.QPN) {
	if c := l.peerOf(dest).channel; c != nil {
		c.suspect = true
	}
}

// PausedUntil implements driver.SharedLink. The longer a peer has taken, the later it looks again.
func (l *Link) PausedUntil(dest wire.QPN, now mono.Time) mono.Time {
	var waited time.Duration
	var waiting bool
	if p := l.peerOf(dest); p.channel != nil {
		waited, waiting = p.channel.out.stalledFor(now)
	} else {
		waited, waiting = l.await(p, maps.SlotOf(dest), now)
	}
	if !waiting || waited >= maxPause {
		return 0
	}
	return now.Add(waited/4 + 1)
}

// await asks for a channel if it is time to, and returns for how long one has been awaited.
func (l *Link) await(p *peer, slot maps.Slot, now mono.Time) (_ time.Duration, waiting bool) {
	if (p.since == 0 || p.refused && now.Sub(p.since) >= meetAgain) && l.lobby.want(slot) {
		*p = peer{since: now}
	}
	return now.Sub(p.since), !p.refused
}

// Room implements driver.Sender. PausedUntil tells of each peer's.
func (l *Link) Room() int { return math.MaxInt }

// Burst implements driver.Sender.
func (l *Link) Burst() int { return burstPackets }

// Window implements driver.Sender.
func (l *Link) Window(int) int { return math.MaxInt }

// Next implements driver.Sender.
func (l *Link) Next(t *wire.Template, dest wire.QPN) []byte {
	if l.open = l.peerOf(dest).channel; l.open != nil {
		if buffer := l.open.out.next(t); buffer != nil {
			return buffer
		}
	}
	l.open = nil
	return l.lost[:]
}

// Uncouple implements driver.Sender.
func (l *Link) Uncouple() {}

// Queue implements driver.Sender.
func (l *Link) Queue(n int) {
	c := l.open
	if c == nil {
		return
	}
	c.out.queue(n)
	if !c.unflushed {
		c.unflushed = true
		l.unflushed = append(l.unflushed, c)
	}
}

// Flush implements driver.Sender.
func (l *Link) Flush() bool {
	for _, c := range l.unflushed {
		c.unflushed = false
		c.flush()
	}
	l.unflushed = l.unflushed[:0]
	return true
}

// Drained implements driver.Sender.
func (l *Link) Drained() bool {
	return !slices.ContainsFunc(l.channels, func(c *channel) bool { return !c.out.drained() })
}

// Receive implements driver.PacketLink.
func (l *Link) Receive(to driver.Receiver) (arrived bool) {
	if l.lobby.news.Load() {
		l.update(to)
	}
	for _, c := range l.channels {
		if c.in.pending() {
			arrived = true
			c.in.receive(to, burstPayload)
		}
	}
	return arrived
}

// update takes up new channels, and closes those that have ended once they are read.
func (l *Link) update(to driver.Receiver) {
	for _, a := range l.lobby.collect() {
		l.adopt(a)
	}
	l.channels = slices.DeleteFunc(l.channels, func(c *channel) bool {
		if !c.ended.Load() {
			return false
		}
		if p := &l.peers[c.peer]; p.channel == c {
			*p = peer{}
		}
		c.in.receive(to, ringSize)
		l.Flush()              // so that nothing refers to it
		_ = l.lobby.dismiss(c) // nothing is left to do with it
		return true
	})
	l.unflushed = slices.Grow(l.unflushed, len(l.channels))
}

func (l *Link) adopt(a arrival) {
	if a.channel != nil {
		l.channels = append(l.channels, a.channel)
	}
	switch p := &l.peers[a.peer]; {
	case a.listenOnly:
	case a.channel != nil:
		if p.channel != nil {
			p.channel.ended.Store(true)
		}
		*p = peer{channel: a.channel}
	case p.channel == nil:
		*p = peer{since: mono.Now(), refused: true}
	}
}

// Pending implements driver.PacketLink.
func (l *Link) Pending() bool {
	return l.lobby.news.Load() || slices.ContainsFunc(l.channels, func(c *channel) bool { return c.in.pending() })
}

// Arm implements driver.PacketLink.
func (l *Link) Arm(on bool) (changed bool) {
	for _, c := range l.channels {
		changed = c.in.arm(on) || changed
	}
	return changed
}

// FD implements engine.Doorbell.
func (l *Link) FD() int { return l.lobby.epoll }

// Answer implements engine.Doorbell.
func (l *Link) Answer() { l.lobby.answer() }

// SetMulticast implements driver.PacketLink. Groups are the network's.
func (l *Link) SetMulticast(bool) error { return nil }

// Close implements driver.Sender.
func (l *Link) Close() error { return l.lobby.close() }
