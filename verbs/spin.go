package verbs

import (
	"runtime"
	"time"

	"github.com/xroce/xroce/internal/mono"
)

const (
	// shortSpin is about what going to sleep and waking would cost. longSpin outlasts
	// the wake-up of a peer, or two that answer each other would both keep falling asleep.
	shortSpin, longSpin = 20 * time.Microsecond, 200 * time.Microsecond
	// After a long spin in vain, up to so many waits make do with a short one.
	maxSpinBackoff = 256
)

// spinner sets how long the callers of a device poll before they block.
type spinner struct {
	// spinning counts those that are at it now.
	spinning      int
	skip, backoff int
}

// spin does the device's work for a while, and reports whether ready came true. It
// is called with the lock, which it lets go of between passes.
func (d *Device) spin(ready func() bool) (found bool) {
	s, limit := &d.spinner, longSpin
	if s.skip > 0 {
		s.skip--
		limit = shortSpin
	}
	if d.clock != nil || runtime.NumCPU() == 1 {
		limit = 0 // nothing can happen meanwhile
	}
	s.spinning++
	for now, until := d.now(), d.latest.Add(limit); ; now = d.now() {
		d.pollOnce(now)
		if found = ready(); found || now >= until {
			break
		}
		d.mu.Unlock()
		if d.enter() != nil {
			d.mu.Lock()
			break
		}
	}
	s.spinning--
	switch {
	case limit != longSpin:
	case found:
		s.backoff /= 2
	default:
		s.backoff = min(2*s.backoff+1, maxSpinBackoff)
		s.skip = s.backoff
	}
	return found
}

// pollOnce is a pass for a caller that will come back.
func (d *Device) pollOnce(now mono.Time) {
	d.pull()
	d.pass(now)
	d.notePoll(now, true)
	d.rest(now)
}

// Spin does the device's work for up to 200 µs, or until the channel has an event.
// Before a wait on the channel, it saves two wake-ups if the event comes that soon.
func (d *Device) Spin(channel *Channel) {
	if d.enter() == nil {
		d.spin(channel.queue.Ready)
		d.expecting = false
		if !d.closed {
			d.rest(d.latest)
		}
		d.mu.Unlock()
	}
}
