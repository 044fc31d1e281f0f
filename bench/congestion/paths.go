package main

import (
	"time"

	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/verbs/congestion"
)

func paths(l *lab, t *table) error {
	const ms, rate = time.Millisecond, 400 * congestion.Mbps
	long := func(qps int, roundTrip time.Duration) func() (float64, error) {
		return func() (float64, error) {
			return scenario.FromTheStart(l, scenario.LongPath(rate, roundTrip), qps, scenario.Ordinary, 5*time.Second)
		}
	}
	beside := func(link scenario.Link) func() (float64, error) {
		return func() (float64, error) { return scenario.BesideBulk(l, link, 500*ms) }
	}
	t.heading("Case", "Share")
	for _, c := range []struct {
		name    string
		measure func() (float64, error)
	}{
		{"One QP, 8 ms", long(1, 8*ms)},
		{"One QP, 40 ms", long(1, 40*ms)},
		{"64 QPs, 10 ms", long(64, 10*ms)},
		{"A near QP's round trips, beside bulk to a peer 10 ms away", beside(scenario.Link{Rate: rate, Delay: 10 * ms})},
		{"The same, beside a dead peer", beside(scenario.Link{Faults: fabric.Faults{Loss: 1}})},
	} {
		share, err := c.measure()
		if err != nil {
			return err
		}
		t.row(c.name, percent(share))
	}
	return nil
}
