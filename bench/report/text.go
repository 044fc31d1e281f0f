package report

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"text/tabwriter"
)

var columns = []string{"Setting", "Work", "xroce", "Peer", "Times better"}

// cells returns the row's part of the columns.
func (r *Row) cells() []string {
	switch {
	case r.Failed():
		return []string{r.Setting, r.Work, "failed", "", ""}
	case r.Peer == nil:
		return []string{r.Setting, r.Work, r.Subject.figure(r.Metric), "", ""}
	}
	peer := r.Peer.figure(r.Metric) + ", `" + r.Peer.Name + "`"
	return []string{r.Setting, r.Work, r.Subject.figure(r.Metric), peer, r.ratio().format(number)}
}

func (c *Case) figure(m Metric) string { return m.format(spreadOf(c.values(m)).median) }

// Table returns the rows with their targets, for a terminal.
func (r *Results) Table() string {
	lines := [][]string{append(columns[:len(columns):len(columns)], "Floor", "Goal")}
	for _, row := range r.Rows {
		floor, goal := "", ""
		if row.Target != (Target{}) && !row.Failed() {
			floor, goal = verdict(row.ratio(), row.Target.Floor), verdict(row.ratio(), row.Target.Goal)
		}
		lines = append(lines, append(row.cells(), floor, goal))
	}
	return aligned(lines) + "\n" + strings.Join(r.Runs, "\n") + "\n"
}

func verdict(ratio spread, bound float64) string {
	if bound == 0 {
		return ""
	}
	if ratio.median < bound {
		return fmt.Sprintf("%g missed", bound)
	}
	return fmt.Sprintf("%g met", bound)
}

// Detail returns each case's range, CPU time and interface counters, for a terminal.
func (r *Results) Detail() string {
	lines := [][]string{{"Case", "Figure", "99% µs", "Cores", "CPU µs/message", "CPU ns/B", "Link B/B", "Frames/message", "Data checked"}}
	for _, c := range r.Cases {
		if c.Failure == "" && c.Samples[0].Size > 0 && c.Samples[0].Figures[Rate] > 0 {
			lines = append(lines, c.costs())
		}
	}
	if len(lines) == 1 {
		return ""
	}
	return aligned(lines)
}

func (c *Case) costs() []string {
	median := func(value func(Sample) float64) string {
		var values []float64
		for _, s := range c.Samples {
			if v := value(s); v > 0 {
				values = append(values, v)
			}
		}
		if values == nil {
			return ""
		}
		return number(spreadOf(values).median)
	}
	metric := Bandwidth
	if first := c.Samples[0]; first.Figures[Mean] > 0 {
		metric = Mean
	} else if first.Size < 1024 {
		metric = Rate
	}
	return []string{
		c.Name,
		spreadOf(c.values(metric)).format(metric.format),
		median(func(s Sample) float64 { return s.Figures[P99] }),
		median(func(s Sample) float64 { return s.Cores }),
		median(func(s Sample) float64 { return 1e6 * s.Cores / s.Figures[Rate] }),
		median(func(s Sample) float64 { return 1e9 * s.Cores / s.Figures[Rate] / float64(s.Size) }),
		median(func(s Sample) float64 { return float64(s.LinkBytes) / float64(s.Messages) / float64(s.Size) }),
		median(func(s Sample) float64 { return float64(s.LinkFrames) / float64(s.Messages) }),
		map[bool]string{true: "yes", false: "no"}[c.Verified],
	}
}

func aligned(lines [][]string) string {
	var b strings.Builder
	w := tabwriter.NewWriter(&b, 0, 0, 2, ' ', 0)
	for _, cells := range lines {
		fmt.Fprintln(w, strings.Join(cells, "\t"))
	}
	_ = w.Flush() // A Builder takes everything.
	return b.String()
}

func (s spread) format(format func(float64) string) string {
	if s.least == s.most {
		return format(s.median)
	}
	return format(s.median) + " (" + format(s.least) + " to " + format(s.most) + ")"
}

func (m Metric) format(v float64) string {
	switch {
	case m == Rate && v >= 1e6:
		return number(v/1e6) + " M/s"
	case m == Rate && v >= 1e3:
		return number(v/1e3) + " k/s"
	case m == Rate:
		return number(v) + "/s"
	case m == Bandwidth:
		return number(v) + " Gbit/s"
	case m == Memory:
		return number(v) + " KiB"
	case m == Load:
		return number(v) + "%"
	case v >= 1e3:
		return number(v/1e3) + " ms"
	}
	return number(v) + " µs"
}

// number keeps three digits, or all that come before the point.
func number(v float64) string {
	if v <= 0 {
		return "0"
	}
	return strconv.FormatFloat(v, 'f', max(0, 2-int(math.Floor(math.Log10(v)))), 64)
}
