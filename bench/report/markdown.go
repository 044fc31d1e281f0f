package report

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
)

// GapsTable is the table whose lowest ratios are listed again, as the worst gaps.
const GapsTable = "Against xroce perf at its defaults"

const worstGaps = 8

// Markdown returns the section's tables.
func (s *Section) Markdown() string {
	var b strings.Builder
	for _, r := range s.Runs {
		fmt.Fprintf(&b, "- `%s`, %s: %s; %s; %s. Rounds: %d, of %g s a case.\n",
			r.Command, r.Time.Format(time.DateOnly), r.Hardware, r.Kernel, r.Software, r.Rounds, r.Seconds)
	}
	for _, rows := range group(s.Rows, func(r Row) string { return r.Table }) {
		writeRows(&b, rows[0].Table, rows)
		if rows[0].Table == GapsTable {
			rows = slices.DeleteFunc(rows, func(r Row) bool { return r.Ratio == nil })
			slices.SortFunc(rows, func(a, b Row) int { return cmp.Compare(a.Ratio.Median, b.Ratio.Median) })
			writeRows(&b, "The worst gaps", rows[:min(len(rows), worstGaps)])
		}
	}
	b.WriteString("\n<details><summary>Every case: CPU time and interface counters</summary>\n\n")
	writeHeader(&b, "Case", "Figure", "Cores busy", "CPU µs per message", "CPU ns per byte",
		"Link bytes per payload byte", "Frames per message", "Data checked")
	for _, c := range s.Cases {
		if c.Failure != "" {
			writeLine(&b, c.Name, "**failed**: "+c.Failure, "", "", "", "", "", "")
		} else if c.Samples[0].Figures[Rate] > 0 && c.Samples[0].Size > 0 {
			writeLine(&b, c.costs()...)
		}
	}
	b.WriteString("\n</details>\n")
	return b.String()
}

func writeRows(b *strings.Builder, title string, rows []Row) {
	fmt.Fprintf(b, "\n### %s\n\n", title)
	header := []string{"Work", "Against"}
	var columns []string
	for _, column := range group(rows, func(r Row) string { return r.Column }) {
		columns = append(columns, column[0].Column)
		header = append(header, column[0].Column, "Ratio", "Target")
	}
	writeHeader(b, header...)
	for _, line := range group(rows, func(r Row) string { return r.Work }) {
		var peers []string
		cells := make([]string, len(header))
		for _, r := range line {
			copy(cells[2+3*slices.Index(columns, r.Column):], r.cells())
			if r.Peer != nil {
				peers = append(peers, r.against())
			}
		}
		cells[0], cells[1] = line[0].Work, strings.Join(slices.Compact(peers), "; ")
		writeLine(b, cells...)
	}
}

func (r *Row) against() string {
	figure := r.Peer.Metric.format(r.Peer.Median)
	if r.Peer.Case == r.Subject.Case {
		return figure
	}
	return fmt.Sprintf("%s (`%s`)", figure, r.Peer.Case)
}

func (r *Row) cells() []string {
	if r.Failed != "" {
		return []string{"**failed**: `" + r.Failed + "`"}
	}
	figure, ratio, target, bound := r.Subject.Metric.format(r.Subject.Median), "", "", number
	if r.Ratio != nil {
		ratio = number(r.Ratio.Median) + r.Ratio.extent(number)
	} else {
		bound = r.Subject.Metric.format
		figure += r.Subject.extent(bound)
	}
	if r.Met != nil {
		if target = "≥ " + bound(r.Target.AtLeast); r.Target.AtMost != 0 {
			target = "≤ " + bound(r.Target.AtMost)
		}
		target += map[bool]string{true: ", met", false: ", **missed**"}[*r.Met]
	}
	return []string{figure, ratio, target}
}

func (s Spread) extent(format func(float64) string) string {
	if s.Min == s.Max {
		return ""
	}
	return " (" + format(s.Min) + " to " + format(s.Max) + ")"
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
		return number(spreadOf(values).Median)
	}
	metric := Bandwidth
	if first := c.Samples[0]; first.Figures[Mean] > 0 {
		metric = Mean
	} else if first.Size < 1024 {
		metric = Rate
	}
	figure := spreadOf(c.values(metric))
	return []string{
		"`" + c.Name + "`",
		metric.format(figure.Median) + figure.extent(metric.format),
		median(func(s Sample) float64 { return s.Cores }),
		median(func(s Sample) float64 { return 1e6 * s.Cores / s.Figures[Rate] }),
		median(func(s Sample) float64 { return 1e9 * s.Cores / s.Figures[Rate] / float64(s.Size) }),
		median(func(s Sample) float64 { return float64(s.LinkBytes) / float64(s.Messages) / float64(s.Size) }),
		median(func(s Sample) float64 { return float64(s.LinkFrames) / float64(s.Messages) }),
		map[bool]string{true: "yes", false: "no"}[c.Verified],
	}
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
	case m == Count:
		return number(v)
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

func writeHeader(b *strings.Builder, names ...string) {
	writeLine(b, names...)
	b.WriteString(strings.Repeat("|---", len(names)) + "|\n")
}

// cellText keeps a failed program's words inside their cell.
var cellText = strings.NewReplacer("|", `\|`, "\n", " ", "<", "&lt;")

func writeLine(b *strings.Builder, cells ...string) {
	for _, cell := range cells {
		b.WriteString("| " + cellText.Replace(cell) + " ")
	}
	b.WriteString("|\n")
}

// group splits rows by key, in the order in which the keys first appear.
func group(rows []Row, key func(Row) string) (groups [][]Row) {
	for _, r := range rows {
		i := slices.IndexFunc(groups, func(g []Row) bool { return key(g[0]) == key(r) })
		if i < 0 {
			i, groups = len(groups), append(groups, nil)
		}
		groups[i] = append(groups[i], r)
	}
	return groups
}
