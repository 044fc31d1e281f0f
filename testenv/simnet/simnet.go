// Package simnet joins real verbs Devices and real responders by a simulated
// switch, on a clock that the test moves. The switch queues, marks, drops,
// duplicates, reorders and corrupts frames from a seed, so that a run can be
// repeated exactly.
//
// It needs no privilege and no interface: the responder is the XDP program,
// translated to Go. Nothing happens between calls, and a Network is not safe for concurrent use.
package simnet

import (
	"slices"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/testenv/internal/agenda"
)

// Faults are the chances, from 0 to 1, of each thing befalling a frame.
type Faults = fabric.Faults

// Network is hosts on one Ethernet.
type Network struct {
	// Delay is how long a frame takes to a host that has not had SetPort. It starts at 5 µs.
	Delay time.Duration
	// Tap, if set, sees each frame as it is sent, and may change it or, by
	// returning false, drop it.
	Tap func(from *Host, frame []byte) bool
	// LinkMTU is what the processes that start from now on take their links' to be. It starts at 9000.
	LinkMTU int
	// InKernel makes the hosts added from now on load the XDP program itself, and give
	// it frames by test runs. That needs root.
	InKernel bool
	// Sockets makes the hosts added from now on work as if nothing were attached. Each
	// process then runs its own responder, on trains.
	Sockets bool

	tb     testing.TB
	now    mono.Time
	hosts  []*Host // by port
	macs   map[wire.MAC]bool
	fabric *fabric.Switch
	// common is what the ports have that have no settings of their own.
	common fabric.Port
	events agenda.Agenda[func()]
}

// New returns a network with no hosts and no faults, which ends with the test.
func New(tb testing.TB) *Network {
	return &Network{
		Delay: 5 * time.Microsecond, LinkMTU: 9000, tb: tb, now: mono.Time(time.Second),
		macs: map[wire.MAC]bool{}, fabric: fabric.New(0),
	}
}

// SetFaults changes what befalls the frames to hosts that have not had SetPort,
// and restarts the switch's random numbers.
func (n *Network) SetFaults(seed uint64, faults Faults) {
	n.fabric.Seed(seed)
	n.common.Faults = faults
	n.configurePorts()
}

func (n *Network) configurePorts() {
	n.common.Delay = n.Delay
	for _, h := range n.hosts {
		if !h.ownPort {
			n.check(n.fabric.Configure(n.Now(), h.port, n.common))
		}
	}
}

// Now returns the simulated time, as it appears in completions.
func (n *Network) Now() time.Duration { return time.Duration(n.now) }

// After calls f once delay has passed.
func (n *Network) After(delay time.Duration, f func()) { n.events.Add(n.Now()+delay, f) }

// RunUntil moves the clock from event to event until done reports true, and
// reports false if limit passes first.
func (n *Network) RunUntil(limit time.Duration, done func() bool) bool {
	end := n.Now() + limit
	for !done() {
		arrival := n.fabric.Deadline()
		next := min(arrival, n.events.Due())
		if next > end {
			n.now = mono.Time(end)
			return done()
		}
		n.now = max(n.now, mono.Time(next))
		if next < arrival {
			_, event := n.events.Take()
			event()
		} else if delivery, ok := n.fabric.Next(n.Now()); ok {
			n.hosts[delivery.To].receive(delivery.Frame)
		}
	}
	return true
}

// Run lets d pass.
func (n *Network) Run(d time.Duration) { n.RunUntil(d, func() bool { return false }) }

// carry hands a frame to the switch.
func (n *Network) carry(from *Host, frame []byte) {
	if n.Tap != nil {
		// A tap may keep the frame, or inject another meanwhile.
		if frame = slices.Clone(frame); !n.Tap(from, frame) {
			return
		}
	}
	if n.common.Delay != n.Delay {
		n.configurePorts()
	}
	// A frame for nobody would be flooded, and the hosts have no address filter.
	if multicast := frame[0]&1 != 0; multicast || n.macs[wire.MAC(frame)] {
		n.fabric.Receive(n.Now(), from.port, frame)
	}
}
