package chart

import (
	"encoding/xml"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/xroce/xroce/cmd/xroce/perf"
)

func TestSave(t *testing.T) {
	var latencies, bandwidths []perf.Result
	for size := 2; size <= 8<<20; size *= 2 {
		micros := 2 + float64(size)/1000
		latencies = append(latencies, perf.Result{Size: size, Latency: &perf.Latency{P50: micros, P99: 2 * micros}})
		bandwidths = append(bandwidths, perf.Result{Size: size, Bandwidth: &perf.Bandwidth{Gbits: float64(size) / micros / 125}})
	}
	for axis, results := range map[string][]perf.Result{"Latency, µs": latencies, "Bandwidth, Gbit/s": bandwidths} {
		path := filepath.Join(t.TempDir(), "sweep.svg")
		if err := Save(path, results); err != nil {
			t.Fatal(err)
		}
		file, err := os.ReadFile(path)
		if err != nil {
			t.Fatal(err)
		}
		var svg struct {
			Labels  []string `xml:"g>text"`
			Rotated []string `xml:"g>g>text"`
		}
		if err := xml.Unmarshal(file, &svg); err != nil || !slices.Contains(svg.Rotated, axis) || !slices.Contains(svg.Labels, "4 KiB") {
			t.Errorf("labels %q, %v", svg, err)
		}
	}
}

func TestCheckPath(t *testing.T) {
	dir := t.TempDir()
	for name, good := range map[string]bool{"a.svg": true, "a.SVG": true, "a.txt": false, "missing/a.svg": false} {
		if err := CheckPath(filepath.Join(dir, name)); (err == nil) != good {
			t.Errorf("%s: %v", name, err)
		}
	}
}
