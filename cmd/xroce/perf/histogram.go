package perf

import (
	"fmt"
	"io"
	"math"
	"strings"
)

const (
	histogramBins  = 16
	histogramWidth = 50
)

// Bin counts the latencies above those of the bin before it.
type Bin struct {
	UpTo  float64 `json:"up_to_us"`
	Count int64   `json:"count"`
}

// histogram sorts the samples into bins that widen by a constant factor up to the
// 99th percentile. A last bin takes the rest, so that outliers squash nothing.
func (s samples) histogram(legs float64) []Bin {
	least, most := float64(max(1, s.Min())), float64(s.ValueAtPercentile(99))
	bins := make([]Bin, 0, histogramBins)
	addBin := func(nanos float64) {
		if limit := micros(nanos, legs); len(bins) == 0 || limit > bins[len(bins)-1].UpTo {
			bins = append(bins, Bin{UpTo: limit})
		}
	}
	for i := 1; i < histogramBins; i++ {
		addBin(least * math.Pow(most/least, float64(i)/(histogramBins-1)))
	}
	addBin(float64(s.Max()))
	bin := 0
	for _, bar := range s.Distribution() {
		for bin+1 < len(bins) && micros(float64(bar.From), legs) > bins[bin].UpTo {
			bin++
		}
		bins[bin].Count += bar.Count
	}
	return bins
}

func printHistogram(w io.Writer, bins []Bin) {
	var tallest int64 = 1
	for _, bin := range bins {
		tallest = max(tallest, bin.Count)
	}
	fmt.Fprintf(w, "\n %14s %12s\n", "up to [usec]", "samples")
	for _, bin := range bins {
		bar := strings.Repeat("#", int((bin.Count*histogramWidth+tallest-1)/tallest))
		fmt.Fprintln(w, strings.TrimRight(fmt.Sprintf(" %14.3f %12d  %s", bin.UpTo, bin.Count, bar), " "))
	}
	fmt.Fprintln(w)
}
