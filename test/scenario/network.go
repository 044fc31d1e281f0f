// Package scenario puts load on a switched network and measures what comes of it.
// The tests run these scenarios on the simulated clock, and the benchmark runs the
// same ones across the real switch.
package scenario

import (
	"time"

	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/verbs"
)

// A Network is hosts on one switch. The scenarios send data towards the first.
type Network interface {
	Hosts() []Host
	Now() time.Duration
	// Run lets d pass, and calls step often meanwhile.
	Run(d time.Duration, step func())
}

// A Host is an open device, and the switch's port towards it.
type Host interface {
	Device() *verbs.Device
	SetPort(fabric.Port)
	PortStats() fabric.Stats
	SampleQueue(every time.Duration)
	QueueSamples() []int
}

// Link is the port towards the first host. The others have only its delay and its faults.
type Link = fabric.Port

// Prepare sets the ports, and waits until what earlier scenarios left in the switch has gone.
func Prepare(n Network, link Link) {
	n.Run(30*time.Millisecond, func() {})
	hosts := n.Hosts()
	hosts[0].SetPort(link)
	for _, host := range hosts[1:] {
		host.SetPort(fabric.Port{Delay: link.Delay, Faults: link.Faults, PFC: link.PFC})
	}
}
