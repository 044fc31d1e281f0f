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
	metric  report.Metric
	subject trial
	// The best of the peers counts, by peerMetric if that is set.
	peers      []trial
	peerMetric report.Metric
	target     report.Target
}

// A table makes the rows of one table.
type table struct{ title, column string }

func (t table) row(work string, metric report.Metric, target report.Target, subject trial, peers ...trial) row {
	place := report.Place{Table: t.title, Work: work, Column: t.column}
	return row{Place: place, metric: metric, subject: subject, peers: peers, target: target}
}

var noTarget report.Target

func atLeast(bound float64) report.Target { return report.Target{AtLeast: bound} }
func atMost(bound float64) report.Target  { return report.Target{AtMost: bound} }

type section struct {
	name string
	rows func() []row
	// A survey has many cases, and runs each once.
	survey bool
	// mtu is the link's, or 0 for jumbo frames.
	mtu int
	// driver and setUp are set for a section that runs in the guest.
	driver, setUp string
}

func (s section) run(ctx context.Context, o options, rows []row) (results report.Section, err error) {
	if s.driver != "" && o.guestResults == "" {
		return s.runInGuest(ctx, o)
	}
	if s.survey {
		o.rounds, o.duration = 1, o.duration/2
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
	trials := trialsOf(rows)
	// Grouped by network, a round attaches and detaches once.
	slices.SortStableFunc(trials, func(a, b trial) int { return cmp.Compare(a.network, b.network) })
	cases := map[string]*report.Case{}
	for _, t := range trials {
		cases[t.name] = &report.Case{Name: t.name, Run: run.Time}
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
	log.Printf("%s: took %v", s.name, time.Since(run.Time).Round(time.Second))

	results.Runs = []report.Run{run}
	for _, t := range trialsOf(rows) {
		results.Cases = append(results.Cases, *cases[t.name])
	}
	for _, r := range rows {
		results.Rows = append(results.Rows, r.result(run, cases))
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

func (r row) result(run report.Run, cases map[string]*report.Case) report.Row {
	result := report.Row{Place: r.Place, Run: run.Time, Subject: report.Figure{Metric: r.metric}, Target: r.target}
	var peers []*report.Case
	for _, t := range r.peers {
		peers = append(peers, cases[t.name])
	}
	result.Fill(cases[r.subject.name], peers, cmp.Or(r.peerMetric, r.metric))
	return result
}

func trialsOf(rows []row) (trials []trial) {
	for _, r := range rows {
		for _, t := range append([]trial{r.subject}, r.peers...) {
			if !slices.Contains(namesOf(trials), t.name) {
				trials = append(trials, t)
			}
		}
	}
	return trials
}

func namesOf(trials []trial) (names []string) {
	for _, t := range trials {
		names = append(names, t.name)
	}
	return names
}

func placesOf(rows []row) (places []report.Place) {
	for _, r := range rows {
		places = append(places, r.Place)
	}
	return places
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

// sizeName spells a size as people do, with no rounding.
func sizeName(size int) string {
	switch {
	case size%(1<<20) == 0:
		return fmt.Sprintf("%d MiB", size>>20)
	case size%(1<<10) == 0:
		return fmt.Sprintf("%d KiB", size>>10)
	}
	return fmt.Sprintf("%d B", size)
}
