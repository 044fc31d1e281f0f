package perf

import (
	"encoding/json"
	"fmt"
	"io"
	"math"
	"strings"

	"github.com/xroce/xroce/cmd/xroce/perf/handshake"
)

// Output is where a test writes. Results gets the table or the JSON objects,
// and Notes whatever a program that reads those would not expect. Progress, unless
// it is nil, is a terminal to draw a bar on.
type Output struct{ Results, Notes, Progress io.Writer }

var rule = strings.Repeat("-", 87)

// printer writes perftest's table, with its headings and order of columns.
type printer struct {
	Output
	json bool
	unit unit
	rows int
}

// unit is a unit of bandwidth. As in perftest, MB/sec means MiB/s.
type unit struct {
	name    string
	perGbit float64
}

var (
	gigabits  = unit{"Gb/sec", 1}
	mebibytes = unit{"MB/sec", 1e9 / 8 / (1 << 20)}
)

func (u unit) report(r Result) handshake.Report {
	return handshake.Report{
		Size: uint64(r.Size), Iterations: r.Iterations,
		Peak: r.PeakGbits * u.perGbit, Average: r.Gbits * u.perGbit, Mpps: r.Messages / 1e6,
	}
}

func (u unit) bandwidth(r handshake.Report) *Bandwidth {
	// JSON has no way to write what a peer gets by dividing by zero.
	finite := func(x float64) float64 {
		if math.IsNaN(x) || math.IsInf(x, 0) {
			return 0
		}
		return x
	}
	return &Bandwidth{Gbits: finite(r.Average / u.perGbit), PeakGbits: finite(r.Peak / u.perGbit), Messages: finite(r.Mpps * 1e6)}
}

func (p *printer) note(format string, args ...any) { fmt.Fprintf(p.Notes, format+"\n", args...) }

// heading prints the test's name and pairs of a label and a value.
func (p *printer) heading(test Test, facts [][2]string) {
	if p.json {
		return
	}
	fmt.Fprintf(p.Results, "%s\n xroce perf %s\n", rule, test)
	for _, fact := range facts {
		fmt.Fprintf(p.Results, " %-16s: %s\n", fact[0], fact[1])
	}
	fmt.Fprintln(p.Results, rule)
}

func (p *printer) row(r Result) error {
	if r.Lost != nil && *r.Lost > 0 {
		defer p.note("%d messages of %d bytes were lost: %s does not resend", *r.Lost, r.Size, r.Connection)
	}
	if p.json {
		return json.NewEncoder(p.Results).Encode(r)
	}
	var columns, row string
	if l := r.Latency; l != nil {
		columns = " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]    t_avg[usec]    t_stdev[usec]" +
			"   99% percentile[usec]   99.9% percentile[usec]"
		row = fmt.Sprintf(" %-7d %-13d %-14.2f %-12.2f %-18.2f %-14.2f %-15.2f %-22.2f %.2f",
			r.Size, r.Iterations, l.Min, l.Max, l.P50, l.Mean, l.Stdev, l.P99, l.P999)
	} else {
		report, digits := p.unit.report(r), 2
		if report.Average < 0.1 {
			digits = 6
		}
		columns = fmt.Sprintf(" #bytes     #iterations    BW peak[%s]    BW average[%[1]s]   MsgRate[Mpps]", p.unit.name)
		row = fmt.Sprintf(" %-10d %-14d %-18.*f %-20.*f %.6f", r.Size, r.Iterations, digits, report.Peak, digits, report.Average, report.Mpps)
	}
	if p.rows++; p.rows == 1 {
		row = columns + "\n" + row
	}
	_, err := fmt.Fprintln(p.Results, row)
	if r.Latency != nil && r.Histogram != nil {
		printHistogram(p.Results, r.Histogram)
	}
	return err
}

func (p *printer) end(verified bool) {
	if p.json {
		return
	}
	if p.rows > 0 {
		fmt.Fprintln(p.Results, rule)
	}
	if verified {
		fmt.Fprintln(p.Results, " Verified: every byte that arrived was right.")
	}
}
