// Package report holds the benchmark's results, prints them, and keeps the table
// of docs/performance.md.
package report

import "slices"

// Metric names a figure.
type Metric string

// The metrics. Each name ends in its unit.
const (
	Mean      Metric = "mean_us"
	Median    Metric = "median_us"
	P99       Metric = "p99_us"
	Rate      Metric = "per_s"
	Bandwidth Metric = "gbit_per_s"
	Elapsed   Metric = "elapsed_us"
	Memory    Metric = "memory_kib"
	Load      Metric = "core_percent"
)

// A Sample is one run of one case.
type Sample struct {
	Figures map[Metric]float64
	// Messages of Size bytes are what the program says it moved.
	Messages uint64
	Size     int
	// LinkBytes and LinkFrames are what the interface counted, both ways.
	LinkBytes, LinkFrames uint64
	// Cores is how many of the machine's cores were busy while traffic flowed, or
	// 0 if the run was too short to tell.
	Cores float64
}

// A Case is one program with one set of options, and a Sample from each round.
type Case struct {
	Name    string
	Samples []Sample
	// Verified is set if the data was checked, in the timed runs or in one more.
	Verified bool
	Failure  string
}

func (c *Case) values(m Metric) (values []float64) {
	for _, s := range c.Samples {
		values = append(values, s.Figures[m])
	}
	return values
}

// A spread sums up the rounds.
type spread struct{ median, least, most float64 }

func spreadOf(values []float64) spread {
	v, n := slices.Sorted(slices.Values(values)), len(values)
	return spread{median: (v[(n-1)/2] + v[n/2]) / 2, least: v[0], most: v[n-1]}
}

// A Target is the ratios that a row should reach. The zero value is no target.
type Target struct{ Floor, Goal float64 }

// A Place names a row.
type Place struct{ Setting, Work string }

func (p Place) String() string { return p.Setting + ": " + p.Work }

// A Row sets one figure of a case against its peer's, if it has one.
type Row struct {
	Place
	Metric  Metric
	Subject *Case
	Peer    *Case
	Target  Target
}

// Failed reports whether either case failed. There are then no figures.
func (r *Row) Failed() bool { return r.Subject.Failure != "" || r.Peer != nil && r.Peer.Failure != "" }

// ratio is how many times better the subject is, taken round by round.
func (r *Row) ratio() spread {
	ratios := r.Subject.values(r.Metric)
	for i, theirs := range r.Peer.values(r.Metric) {
		ratios[i] /= theirs
		if r.Metric != Rate && r.Metric != Bandwidth {
			ratios[i] = 1 / ratios[i]
		}
	}
	return spreadOf(ratios)
}

// Results are those of one or more sections.
type Results struct {
	// Runs say where and how the figures were taken.
	Runs  []string
	Rows  []Row
	Cases []Case
}

// Add appends another section's results.
func (r *Results) Add(more Results) {
	r.Runs = union(r.Runs, more.Runs)
	r.Rows = append(r.Rows, more.Rows...)
	r.Cases = append(r.Cases, more.Cases...)
}

func union(lines, more []string) []string {
	for _, line := range more {
		if !slices.Contains(lines, line) {
			lines = append(lines, line)
		}
	}
	return lines
}
