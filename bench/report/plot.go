package report

import (
	"bytes"
	"image/color"
	"math"
	"slices"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/plotutil"
	"gonum.org/v1/plot/vg"
	"gonum.org/v1/plot/vg/draw"
)

type ranges struct {
	plotter.XYs
	plotter.XErrors
}

// plotRatios draws the ratios of the section's first table, each with its range
// and its target. It returns nil if there are none.
func (s *Section) plotRatios() ([]byte, error) {
	rows := slices.DeleteFunc(slices.Clone(s.Rows), func(r Row) bool { return r.Table != s.Rows[0].Table || r.Ratio == nil })
	if len(rows) == 0 {
		return nil, nil
	}
	var works []string
	for _, line := range slices.Backward(group(rows, func(r Row) string { return r.Work })) {
		works = append(works, line[0].Work)
	}
	p := plot.New()
	p.Title.Text, p.X.Label.Text = rows[0].Table, "Times better: median and range of the rounds. A cross marks the target"
	p.NominalY(works...)
	p.Legend.Top = true
	top := float64(len(works))
	p.Add(plotter.NewGrid(), &plotter.Line{
		XYs:       plotter.XYs{{X: 1, Y: -0.5}, {X: 1, Y: top}},
		LineStyle: draw.LineStyle{Color: color.Black, Width: 1},
	})
	columns := group(rows, func(r Row) string { return r.Column })
	for i, column := range columns {
		var ratios ranges
		var targets plotter.XYs
		for _, r := range column {
			y := float64(slices.Index(works, r.Work)) + 0.3*(float64(len(columns)-1)/2-float64(i))
			ratios.XYs = append(ratios.XYs, plotter.XY{X: r.Ratio.Median, Y: y})
			ratios.XErrors = append(ratios.XErrors, struct{ Low, High float64 }{r.Ratio.Median - r.Ratio.Min, r.Ratio.Max - r.Ratio.Median})
			if r.Target.AtLeast != 0 {
				targets = append(targets, plotter.XY{X: r.Target.AtLeast, Y: y})
			}
		}
		bars, err := plotter.NewXErrorBars(ratios)
		if err != nil {
			return nil, err
		}
		bars.Color = plotutil.DarkColors[2*i%len(plotutil.DarkColors)]
		dots := &plotter.Scatter{XYs: ratios.XYs, GlyphStyle: draw.GlyphStyle{Color: bars.Color, Radius: 3, Shape: draw.CircleGlyph{}}}
		p.Add(bars, dots, &plotter.Scatter{XYs: targets, GlyphStyle: draw.GlyphStyle{Color: bars.Color, Radius: 3, Shape: draw.CrossGlyph{}}})
		if len(columns) > 1 {
			p.Legend.Add(column[0].Column, dots)
		}
	}
	var ticks plot.ConstantTicks
	low, high := math.Ceil(math.Log2(p.X.Min)-1), math.Floor(math.Log2(p.X.Max)+1)
	for power := low; power <= high; power++ {
		ticks = append(ticks, plot.Tick{Value: math.Exp2(power), Label: number(math.Exp2(power))})
	}
	p.X.Scale, p.X.Tick.Marker, p.X.Min, p.X.Max = plot.LogScale{}, ticks, math.Exp2(low), math.Exp2(high)

	canvas, err := p.WriterTo(24*vg.Centimeter, vg.Length(3+0.4*top*float64(len(columns)))*vg.Centimeter, "svg")
	if err != nil {
		return nil, err
	}
	var svg bytes.Buffer
	_, err = canvas.WriteTo(&svg)
	return svg.Bytes(), err
}
