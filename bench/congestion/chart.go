package main

import (
	"bytes"
	"image/color"
	"os"
	"path/filepath"
	"slices"
	"time"

	"gonum.org/v1/plot"
	"gonum.org/v1/plot/font"
	"gonum.org/v1/plot/plotter"
	"gonum.org/v1/plot/vg"
	vgdraw "gonum.org/v1/plot/vg/draw"
	"gonum.org/v1/plot/vg/vgsvg"

	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/verbs/congestion"
)

// queuePoints is how many a chart of the queue has, each the peak of its stretch.
const queuePoints = 250

// Okabe and Ito's colours, which colour-blind readers can tell apart.
var palette = []color.RGBA{
	{0x00, 0x72, 0xb2, 0xff}, {0xe6, 0x9f, 0x00, 0xff}, {0x00, 0x9e, 0x73, 0xff}, {0xd5, 0x5e, 0x00, 0xff},
	{0x56, 0xb4, 0xe9, 0xff}, {0xcc, 0x79, 0xa7, 0xff}, {0xf0, 0xe4, 0x42, 0xff}, {0x99, 0x99, 0x99, 0xff},
}

type column struct {
	title string
	trace *scenario.Trace
}

// draw writes the first part of each trace side by side, rates above queue depths.
func draw(t *table, name string, columns []column, length time.Duration) error {
	plot.DefaultFont = font.Font{Typeface: "Liberation", Variant: "Sans"}
	rows := make([][]*plot.Plot, 2)
	for _, c := range columns {
		rates, queue := plot.New(), plot.New()
		rates.Title.Text, queue.X.Label.Text = c.title, "ms"
		for i, line := range rateLines(c.trace, length) {
			addLine(rates, line, palette[i%len(palette)])
		}
		addLine(queue, queueLine(c.trace, length), color.Black)
		rows[0], rows[1] = append(rows[0], rates), append(rows[1], queue)
	}
	rows[0][0].Y.Label.Text, rows[1][0].Y.Label.Text = "each flow, Mbit/s", "queue, kB"
	for _, row := range rows {
		var top float64
		for _, p := range row {
			top = max(top, p.Y.Max)
		}
		for _, p := range row {
			p.X.Min, p.X.Max, p.Y.Min, p.Y.Max = 0, milliseconds(length), 0, top
		}
	}

	svg := vgsvg.New(12*vg.Inch, 5*vg.Inch)
	page := vgdraw.New(svg)
	page.SetColor(color.White)
	page.Fill(page.Path())
	const pad = 10
	tiles := vgdraw.Tiles{Rows: len(rows), Cols: len(columns), PadX: pad, PadY: pad, PadTop: pad, PadBottom: pad, PadLeft: pad, PadRight: pad}
	for i, canvases := range plot.Align(rows, tiles, page) {
		for j, canvas := range canvases {
			rows[i][j].Draw(canvas)
		}
	}
	var text bytes.Buffer
	if _, err := svg.WriteTo(&text); err != nil {
		return err
	}
	t.line("\n![Each flow's rate, and the depth of the queue](" + name + ")")
	return os.WriteFile(filepath.Join(*docs, name), text.Bytes(), 0o644)
}

func addLine(p *plot.Plot, points plotter.XYs, colour color.Color) {
	p.Add(&plotter.Line{XYs: points, LineStyle: vgdraw.LineStyle{Color: colour, Width: 1}})
}

func rateLines(t *scenario.Trace, length time.Duration) []plotter.XYs {
	const window = 2 * scenario.Tick
	lines := make([]plotter.XYs, len(t.Goodputs(0, window)))
	for end := window; end <= length; end += window {
		for i, rate := range t.Goodputs(end-window, end) {
			lines[i] = append(lines[i], plotter.XY{X: milliseconds(end - window/2), Y: float64(rate) / float64(congestion.Mbps)})
		}
	}
	return lines
}

func queueLine(t *scenario.Trace, length time.Duration) (line plotter.XYs) {
	samples := t.Queue[:length/scenario.QueueTick]
	var at time.Duration
	for stretch := range slices.Chunk(samples, len(samples)/queuePoints) {
		line = append(line, plotter.XY{X: milliseconds(at), Y: float64(slices.Max(stretch)) / 1000})
		at += time.Duration(len(stretch)) * scenario.QueueTick
	}
	return line
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }
