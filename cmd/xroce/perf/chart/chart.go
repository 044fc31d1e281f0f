// Package chart draws the results of a size sweep.
package chart

import (
	"fmt"
	"path/filepath"
	"strings"

	"github.com/dustin/go-humanize"
	"golang.org/x/sys/unix"
	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"

	"github.com/xroce/xroce/cmd/xroce/perf"
)

// CheckPath says why Save could not write a file, before a sweep is run for it.
func CheckPath(path string) error {
	if !strings.EqualFold(filepath.Ext(path), ".svg") {
		return fmt.Errorf("%q does not end in .svg", path)
	}
	if err := unix.Access(filepath.Dir(path), unix.W_OK); err != nil {
		return fmt.Errorf("cannot write in %q: %w", filepath.Dir(path), err)
	}
	return nil
}

type curve struct {
	name  string
	value func(perf.Result) float64
}

// Save writes an SVG file of latency or bandwidth against message size, from
// the results of two sizes or more.
func Save(path string, results []perf.Result) error {
	first, p := results[0], plot.New()
	p.Title.Text = fmt.Sprintf("xroce perf %s: %s, %s memory, path MTU %d", first.Test, first.Connection, first.Memory, first.MTU)
	p.X.Label.Text, p.X.Scale, p.X.Tick.Marker = "Message size", plot.LogScale{}, sizeTicks(results)
	p.Legend.Top, p.Legend.Left = true, true
	p.Add(plotter.NewGrid())

	curves := []curve{{"average", func(r perf.Result) float64 { return r.Gbits }}}
	p.Y.Label.Text, p.Y.Min = "Bandwidth, Gbit/s", 0
	if first.Latency != nil {
		curves = []curve{
			{"median", func(r perf.Result) float64 { return r.P50 }},
			{"99th percentile", func(r perf.Result) float64 { return r.P99 }},
		}
		p.Y.Label.Text, p.Y.Min = "Latency, µs", 1
		p.Y.Scale, p.Y.Tick.Marker = plot.LogScale{}, plot.LogTicks{Prec: -1}
	}
	for i, c := range curves {
		points := make(plotter.XYs, len(results))
		for j, r := range results {
			points[j] = plotter.XY{X: float64(r.Size), Y: c.value(r)}
		}
		line, dots, err := plotter.NewLinePoints(points)
		if err != nil {
			return err
		}
		line.Color, dots.Color, dots.Shape = plotutil.DarkColors[2*i], plotutil.DarkColors[2*i], plotutil.Shape(i)
		p.Add(line, dots)
		p.Legend.Add(c.name, line, dots)
	}
	return p.Save(20*vg.Centimeter, 12*vg.Centimeter, path)
}

// sizeTicks marks every size, and labels every other.
func sizeTicks(results []perf.Result) plot.ConstantTicks {
	ticks := make(plot.ConstantTicks, len(results))
	for i, r := range results {
		if ticks[i].Value = float64(r.Size); i%2 == 1 {
			ticks[i].Label = strings.Replace(humanize.IBytes(uint64(r.Size)), ".0", "", 1)
		}
	}
	return ticks
}
