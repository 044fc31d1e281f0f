package main

import (
	"fmt"
	"strconv"
	"time"

	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

var (
	delay   = congestion.Delay{}.Algorithm()
	compete = congestion.Delay{Compete: true}.Algorithm()
	dcqcn   = congestion.DCQCN{}.Algorithm()
)

// A setting is an algorithm on a link.
type setting struct {
	name      string
	algorithm congestion.Algorithm
	link      scenario.Link
}

var controlled = []setting{
	{"delay", delay, scenario.Bottleneck},
	{"delay, ECN", delay, scenario.Marking},
	{"dcqcn, ECN", dcqcn, scenario.Marking},
}

func incast(l *lab, t *table) error {
	t.heading("Control", "Goodput, of the link", "Fairness", "Queue, 99th percentile", "Of none's", "Dropped", "QP errors")
	var columns []column
	var uncontrolled int
	for i, s := range append([]setting{{"none", congestion.None, scenario.Bottleneck}}, controlled...) {
		r, err := scenario.Incast(l, s.link, senders, verbs.Write, s.algorithm, 3*time.Second)
		failure := "none"
		if err != nil {
			failure = err.Error()
		}
		if i == 0 {
			uncontrolled = r.Queue99
		}
		t.row(s.name, percent(r.Utilization), fmt.Sprintf("%.3f", r.Fairness), fmt.Sprintf("%d kB", r.Queue99/1000),
			percent(float64(r.Queue99)/float64(uncontrolled)), strconv.FormatUint(r.Overflows, 10), failure)
		columns = append(columns, column{s.name, r.Trace})
	}
	return draw(t, "congestion-incast.svg", columns, 500*time.Millisecond)
}

func churn(l *lab, t *table) error {
	const flows = 4
	t.heading("Control", "2nd joins", "3rd joins", "4th joins", "1st leaves", "2nd leaves", "3rd leaves")
	var columns []column
	for _, s := range controlled {
		trace, changes, err := scenario.Churn(l, s.link, flows, s.algorithm)
		if err != nil {
			return err
		}
		row := []string{s.name}
		for _, change := range changes {
			cell := fmt.Sprintf("%d ms", change.Settled.Milliseconds())
			if change.Settled == scenario.Phase {
				cell = "over " + cell
			}
			row = append(row, cell)
		}
		t.row(row...)
		columns = append(columns, column{s.name, trace})
	}
	return draw(t, "congestion-churn.svg", columns, columns[0].trace.Length())
}

func limit(l *lab, t *table) error {
	t.heading("Limit", "Error on average", "In the worst 100 ms")
	for _, rate := range []congestion.Rate{10 * congestion.Mbps, 100 * congestion.Mbps, congestion.Gbps, 4 * congestion.Gbps} {
		average, worst, err := scenario.Limited(l, rate, delay, 2*time.Second)
		if err != nil {
			return err
		}
		t.row(rate.String(), fmt.Sprintf("%+.2f%%", 100*average), fmt.Sprintf("%+.2f%%", 100*worst))
	}
	return nil
}

func loss(l *lab, t *table) error {
	const length = 2500 * time.Millisecond
	type measure func(scenario.Link) (congestion.Rate, error)
	roce := func(op verbs.Op, mtu verbs.MTU, standard bool, algorithm congestion.Algorithm) measure {
		return func(link scenario.Link) (congestion.Rate, error) {
			traffic := scenario.Traffic{Op: op, Size: 64 << 10, MTU: mtu, Standard: standard, Congestion: algorithm}
			return scenario.Goodput(l, link, traffic, length)
		}
	}
	tcp := func(algorithm string) measure {
		return func(link scenario.Link) (congestion.Rate, error) { return l.tcpGoodput(link, algorithm, length) }
	}
	t.heading("Traffic", "No loss", "0.1%", "1%", "5%")
	for _, traffic := range []struct {
		name string
		measure
	}{
		{"WRITE", roce(verbs.Write, 4096, false, delay)},
		{"SEND", roce(verbs.Send, 4096, false, delay)},
		{"READ", roce(verbs.Read, 4096, false, delay)},
		{"WRITE, go-back-N", roce(verbs.Write, 4096, true, delay)},
		{"WRITE, go-back-N, `none`", roce(verbs.Write, 4096, true, congestion.None)},
		{"WRITE, MTU 1024", roce(verbs.Write, 1024, false, delay)},
		{"SEND, MTU 1024", roce(verbs.Send, 1024, false, delay)},
		{"READ, MTU 1024", roce(verbs.Read, 1024, false, delay)},
		{"WRITE, MTU 1024, go-back-N", roce(verbs.Write, 1024, true, delay)},
		{"TCP, CUBIC", tcp("cubic")},
		{"TCP, BBR", tcp("bbr")},
	} {
		row := []string{traffic.name}
		for _, chance := range []float64{0, 0.001, 0.01, 0.05} {
			rate, err := traffic.measure(scenario.Lossy(chance))
			cell := strconv.Itoa(int(rate / congestion.Mbps))
			if err != nil {
				cell = err.Error()
			}
			row = append(row, cell)
		}
		t.row(row...)
	}
	return nil
}

func percent(fraction float64) string { return fmt.Sprintf("%.1f%%", 100*fraction) }
