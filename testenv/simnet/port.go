package simnet

import (
	"time"

	"github.com/xroce/xroce/testenv/fabric"
)

// SetPort gives the switch's port towards the host settings of its own, in place
// of the network's Delay and faults.
func (h *Host) SetPort(port fabric.Port) {
	h.net.tb.Helper()
	h.ownPort = true
	h.net.check(h.net.fabric.Configure(h.net.Now(), h.port, port))
}

// PortStats returns the counts of the port towards the host.
func (h *Host) PortStats() fabric.Stats { return h.net.fabric.Stats(h.net.Now(), h.port) }

// SampleQueue starts to record the depth of the queue towards the host, or with 0 stops.
func (h *Host) SampleQueue(every time.Duration) { h.net.fabric.Sample(h.net.Now(), h.port, every) }

// QueueSamples hands over the depths, in bytes, recorded since it was last called.
func (h *Host) QueueSamples() []int { return h.net.fabric.Samples(h.net.Now(), h.port) }
