package main

import (
	"context"
	"math"
	"strings"
	"testing"
	"time"

	"github.com/xroce/xroce/bench/report"
)

func TestThePageHasABlockAndRowsAreDistinct(t *testing.T) {
	if _, err := report.OpenPage("../docs"); err != nil {
		t.Error(err)
	}
	seen := map[report.Place]bool{}
	for _, place := range allPlaces() {
		if seen[place] {
			t.Errorf("there are two rows %q", place)
		}
		seen[place] = true
	}
}

func TestColumns(t *testing.T) {
	for _, c := range []struct {
		parse      func(text, test string, size int) (report.Sample, error)
		test, text string
		size       int
		messages   uint64
		metric     report.Metric
		want       float64
	}{
		{parseUCX, "tag_lat", "2000,3.9,5.5,6.5,0.57,0.57,74437,74437\n", 8, 4000, report.Mean, 6.5},
		{parseUCX, "tag_bw", "2000,0.5,2.0,4.0,30.5,15.3,500000,250000\n", 64, 2000, report.Rate, 250e3},
		{parsePerftest, "read_lat", " 8 1000 2.1 90.0 3.5 4.5 1.0 9.0 20.0\n-----\n", 8, 1000, report.Median, 3.5},
		{parsePerftest, "write_bw", " 64 1000 0.00 30.52 0.500000\n-----\n", 64, 1000, report.Rate, 500e3},
		{parsePerftest, "write_bw", " 1048576 10 0.00 1000.00 0.001000\n", mib, 10, report.Bandwidth, 8.388608},
	} {
		s, err := c.parse(c.text, c.test, c.size)
		if err != nil || s.Messages != c.messages || math.Abs(s.Figures[c.metric]/c.want-1) > 1e-9 {
			t.Errorf("%s: got %+v, %v; want %s = %v", c.test, s, err, c.metric, c.want)
		}
		if _, err := c.parse("no results\n", c.test, c.size); err == nil {
			t.Errorf("%s: found a figure where there is none", c.test)
		}
	}
}

func TestBusyCoresLeavesOutStartAndEnd(t *testing.T) {
	var readings []reading
	unused := []float64{0, 2, 4, 4.5, 5, 7, 9}
	for second, bytes := range []uint64{0, 1, 200, 500, 800, 999, 1000} {
		readings = append(readings, reading{at: time.Unix(int64(second), 0), bytes: bytes, cpus: 2, unused: unused[second]})
	}
	if got := busyCores(readings); got != 1.5 {
		t.Errorf("got %v cores, want 1.5", got)
	}
}

func TestACaseThatMissesTheLinkFails(t *testing.T) {
	l, err := newLab(options{}, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer l.close()
	_, err = l.measure(t.Context(), trial{network: bare, run: func(context.Context, *lab) (report.Sample, error) {
		return streamSample(1000, mib, 1), nil
	}})
	if err == nil || !strings.Contains(err.Error(), "crossed the link") {
		t.Errorf("got %v", err)
	}
}
