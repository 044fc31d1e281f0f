package scenario

import (
	"cmp"
	"time"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

// Ordinary is bulk WRITEs with the path MTU of a 1500-byte link.
var Ordinary = Traffic{Op: verbs.Write, Size: 64 << 10, MTU: 1024}

// LongPath returns a link with a round trip.
func LongPath(rate congestion.Rate, roundTrip time.Duration) Link {
	return Link{Rate: rate, Delay: roundTrip / 2}
}

// FromTheStart runs QPs between two hosts, and returns their goodput over the whole
// time as a share of the link.
func FromTheStart(n Network, link Link, qps int, traffic Traffic, length time.Duration) (float64, error) {
	Prepare(n, link)
	traffic.Depth = max(16<<20/traffic.Size/qps, 2)
	var flows Flows
	for range qps {
		flows = append(flows, NewFlow(n.Hosts()[1], n.Hosts()[0], traffic))
	}
	t := Record(n, flows, length, nil)
	return float64(t.Goodput(0, length)) / float64(link.Rate), flows.Close()
}

// BesideBulk has the second host make round trips to the third, first alone and then while
// it sends in bulk to the first, over the link. It returns how many it then makes, as a share.
func BesideBulk(n Network, link Link, length time.Duration) (float64, error) {
	Prepare(n, Link{})
	hosts := n.Hosts()
	hosts[0].SetPort(link)
	flows := Flows{NewFlow(hosts[1], hosts[2], Traffic{Op: verbs.Write, Size: 8, Depth: 1})}
	alone := Record(n, flows, length, nil).Goodputs(0, length)[0]
	for range 4 {
		flows = append(flows, NewFlow(hosts[1], hosts[0], Ordinary))
	}
	beside := Record(n, flows, length, nil).Goodputs(0, length)[0]
	err := cmp.Or(flows[0].Close(), flows[1:].Close())
	return float64(beside) / float64(alone), err
}
