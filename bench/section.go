package main

import (
	"cmp"
	"context"
	"fmt"
	"log"
	"math"
	"slices"
	"time"

	"github.com/xroce/xroce/bench/report"
)

// A trial is how to run one case. Trials with the same name are the same, and
// run once a round however many rows use them.
type trial struct {
	name    string
	network network
	run     func(context.Context, *lab) (report.Sample, error)
	// pace, if set, comes before each run, outside its measurements.
	pace func(context.Context, *lab) error
	// verify, if set, is one more run that checks the data. checks says that run does.
	verify func(context.Context, *lab) error
	checks bool
	// unmetered trials time something other than traffic.
	unmetered bool
}

// A row is how to work out a report.Row.
type row struct {
	report.Place
	metric        report.Metric
	subject, peer trial
	target        report.Target
}

// A setting is what several rows have in common.
type setting string

func (s setting) row(work string, metric report.Metric, subject, peer trial, target report.Target) row {
	return row{Place: report.Place{Setting: string(s), Work: work}, metric: metric, subject: subject, peer: peer, target: target}
}

var (
	noPeer   trial
	noTarget report.Target
)

func target(floor, goal float64) report.Target { return report.Target{Floor: floor, Goal: goal} }

// A section is rows that share a link, and take turns on it.
type section struct {
	name string
	rows func() []row
	mtu  int
	// driver and setUp are set for a section that runs in the guest.
	driver, setUp string
}

func (s section) run(ctx context.Context, o options, rows []row) (results report.Results, err error) {
	if s.driver != "" && o.guestResults == "" {
		return s.runInGuest(ctx)
	}
	if s.driver != "" {
		o.duration *= guestStretch
	}
	l, err := newLab(o, s.mtu)
	if err != nil {
		return results, err
	}
	defer l.close()
	run, err := describeRun(ctx, o)
	if err != nil {
		return results, err
	}
	start, trials := time.Now(), trialsOf(rows)
	// Grouped by network, a round attaches and detaches once.
	slices.SortStableFunc(trials, func(a, b trial) int { return cmp.Compare(a.network, b.network) })
	cases := map[string]*report.Case{}
	for _, t := range trials {
		cases[t.name] = &report.Case{Name: t.name}
	}
	for round := range o.rounds {
		log.Printf("%s: round %d of %d, %d cases", s.name, round+1, o.rounds, len(trials))
		for _, t := range trials {
			if t.takeTurn(ctx, l, cases[t.name]); ctx.Err() != nil {
				return results, context.Cause(ctx)
			}
		}
		// A drift in the machine's speed then favours neither side.
		slices.Reverse(trials)
	}
	log.Printf("%s: took %v", s.name, time.Since(start).Round(time.Second))

	results.Runs = []string{run}
	for _, t := range trialsOf(rows) {
		results.Cases = append(results.Cases, *cases[t.name])
	}
	for _, r := range rows {
		results.Rows = append(results.Rows, report.Row{
			Place: r.Place, Metric: r.metric, Subject: cases[r.subject.name], Peer: cases[r.peer.name], Target: r.target,
		})
	}
	return results, nil
}

// takeTurn adds a sample to a case, unless it fails or has failed. A failure is
// a result, and the other cases go on.
func (t trial) takeTurn(ctx context.Context, l *lab, c *report.Case) {
	if c.Failure != "" {
		return
	}
	sample, err := l.measure(ctx, t)
	for metric, value := range sample.Figures {
		if err == nil && (math.IsNaN(value) || math.IsInf(value, 0)) {
			err = fmt.Errorf("its %s is %v; give it more -time", metric, value)
		}
	}
	if err == nil && t.verify != nil && !c.Verified {
		ctx, cancel := l.withStepTimeout(ctx)
		defer cancel()
		if err = t.verify(ctx, l); err != nil {
			err = fmt.Errorf("with --verify: %w", err)
		}
	}
	if err != nil {
		log.Printf("%s failed: %v", t.name, err)
		c.Failure = err.Error()
		return
	}
	c.Samples, c.Verified = append(c.Samples, sample), t.checks || t.verify != nil
}

func trialsOf(rows []row) (trials []trial) {
	for _, r := range rows {
		for _, t := range []trial{r.subject, r.peer} {
			if t.run != nil && !slices.ContainsFunc(trials, func(other trial) bool { return other.name == t.name }) {
				trials = append(trials, t)
			}
		}
	}
	return trials
}

// streamSample is a run of messages at a rate, per second.
func streamSample(messages uint64, size int, rate float64) report.Sample {
	figures := map[report.Metric]float64{report.Rate: rate, report.Bandwidth: rate * float64(size) * 8 / 1e9}
	return report.Sample{Messages: messages, Size: size, Figures: figures}
}

// latencySample is a run of messages of which each followed the last after so many µs.
func latencySample(messages uint64, size int, mean float64) report.Sample {
	s := streamSample(messages, size, 1e6/mean)
	s.Figures[report.Mean] = mean
	return s
}

func figure(metric report.Metric, value float64) report.Sample {
	return report.Sample{Figures: map[report.Metric]float64{metric: value}}
}

func micros(d time.Duration) float64 { return d.Seconds() * 1e6 }
