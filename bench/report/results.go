// Package report holds the benchmark's results, and turns them into the tables
// and plots of docs/performance.md.
package report

import (
	"slices"
	"time"
)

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
	Count     Metric = "count"
)

// HigherIsBetter tells a speed from a cost.
func (m Metric) HigherIsBetter() bool { return m == Rate || m == Bandwidth || m == Count }

// A Sample is one run of one case.
type Sample struct {
	Figures map[Metric]float64 `json:"figures"`
	// Messages of Size bytes are what the program says it moved.
	Messages uint64 `json:"messages,omitempty"`
	Size     int    `json:"size,omitempty"`
	// LinkBytes and LinkFrames are what the interface counted, both ways.
	LinkBytes  uint64 `json:"link_bytes,omitempty"`
	LinkFrames uint64 `json:"link_frames,omitempty"`
	// Cores is how many of the machine's cores were busy while traffic flowed, or
	// 0 if the run was too short to tell.
	Cores float64 `json:"cores,omitempty"`
}

// A Case is one program with one set of options, and a Sample from each round.
type Case struct {
	Name    string    `json:"name"`
	Run     time.Time `json:"run"`
	Samples []Sample  `json:"samples"`
	// Verified is set if the data was checked, in the timed runs or in one more.
	Verified bool   `json:"verified"`
	Failure  string `json:"failure,omitempty"`
}

func (c *Case) values(m Metric) (values []float64) {
	for _, s := range c.Samples {
		values = append(values, s.Figures[m])
	}
	return values
}

// A Spread sums up the rounds.
type Spread struct {
	Median float64 `json:"median"`
	Min    float64 `json:"min"`
	Max    float64 `json:"max"`
}

func spreadOf(values []float64) Spread {
	v, n := slices.Sorted(slices.Values(values)), len(values)
	return Spread{Median: (v[(n-1)/2] + v[n/2]) / 2, Min: v[0], Max: v[n-1]}
}

// A Figure is one metric of one case.
type Figure struct {
	Case   string `json:"case"`
	Metric Metric `json:"metric"`
	Spread
}

// A Target bounds a row's ratio or, if it has no peer, its figure. The zero
// value is no target.
type Target struct {
	AtLeast float64 `json:"at_least,omitempty"`
	AtMost  float64 `json:"at_most,omitempty"`
}

// A Place is where a row is printed. Rows that differ only in Column share a line.
type Place struct {
	Table  string `json:"table"`
	Work   string `json:"work"`
	Column string `json:"column"`
}

func (p Place) String() string { return p.Table + ": " + p.Work + ": " + p.Column }

// A Row sets a figure against a peer's, against a target, or both.
type Row struct {
	Place
	Run     time.Time `json:"run"`
	Subject Figure    `json:"subject"`
	Peer    *Figure   `json:"peer,omitempty"`
	// Ratio is how many times better the subject is. With Target.AtMost it is the
	// subject's figure divided by the peer's.
	Ratio  *Spread `json:"ratio,omitempty"`
	Target Target  `json:"target,omitzero"`
	Met    *bool   `json:"met,omitempty"`
	// Failed names a case of the row that failed. There are then no figures.
	Failed string `json:"failed,omitempty"`
}

// Fill works out a row whose Target and Subject.Metric are set. The peer is the
// one with the best median, and ratios are taken round by round.
func (r *Row) Fill(subject *Case, peers []*Case, peerMetric Metric) {
	r.Subject.Case = subject.Name
	for _, c := range append([]*Case{subject}, peers...) {
		if c.Failure != "" {
			r.Failed = c.Name
			return
		}
	}
	ours := subject.values(r.Subject.Metric)
	r.Subject.Spread = spreadOf(ours)
	judged := r.Subject.Median
	var theirs []float64
	for _, c := range peers {
		values := c.values(peerMetric)
		if s := spreadOf(values); r.Peer == nil || (s.Median > r.Peer.Median) == peerMetric.HigherIsBetter() {
			r.Peer, theirs = &Figure{c.Name, peerMetric, s}, values
		}
	}
	if r.Peer != nil {
		ratios := make([]float64, len(ours))
		for i := range ours {
			if ratios[i] = ours[i] / theirs[i]; !peerMetric.HigherIsBetter() && r.Target.AtMost == 0 {
				ratios[i] = theirs[i] / ours[i]
			}
		}
		r.Ratio = new(spreadOf(ratios))
		judged = r.Ratio.Median
	}
	if t := r.Target; t != (Target{}) {
		r.Met = new(judged >= t.AtLeast && (t.AtMost == 0 || judged <= t.AtMost))
	}
}

// A Run says where and how figures were taken. Rows and cases name it by its Time.
type Run struct {
	Time     time.Time `json:"time"`
	Command  string    `json:"command"`
	Hardware string    `json:"hardware"`
	Kernel   string    `json:"kernel"`
	Software string    `json:"software"`
	Rounds   int       `json:"rounds"`
	Seconds  float64   `json:"seconds_per_case"`
}

// A Section is the results of one part of the benchmark.
type Section struct {
	Runs  []Run  `json:"runs"`
	Rows  []Row  `json:"rows"`
	Cases []Case `json:"cases"`
}

// Merge adds the older results that s has not replaced. Only the given places
// and cases are kept, in the order given, so that none outlives its definition.
func (s *Section) Merge(older Section, places []Place, cases []string) {
	s.Rows = pick(append(s.Rows, older.Rows...), places, func(r Row) Place { return r.Place })
	s.Cases = pick(append(s.Cases, older.Cases...), cases, func(c Case) string { return c.Name })
	s.Runs = slices.DeleteFunc(append(older.Runs, s.Runs...), func(run Run) bool {
		return !slices.ContainsFunc(s.Rows, func(r Row) bool { return r.Run.Equal(run.Time) })
	})
}

// pick returns the first item with each of the keys.
func pick[T any, K comparable](items []T, keys []K, key func(T) K) (picked []T) {
	for _, k := range keys {
		if i := slices.IndexFunc(items, func(item T) bool { return key(item) == k }); i >= 0 {
			picked = append(picked, items[i])
		}
	}
	return picked
}
