package perf

import (
	"math"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/xroce/xroce/internal/mono"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int{
		"0": 0, "8": 8, "010": 10, "64B": 64, "64K": 65536, "64k": 65536, "64 KB": 65536, "4KiB": 4096,
		"1MiB": 1 << 20, "1.5m": 3 << 19, "2G": 1 << 31, "0x1000": 4096, "0x1b": 27,
	} {
		if got, err := ParseSize(text); got != want || err != nil {
			t.Errorf("%q: got %d, %v; want %d", text, got, err, want)
		}
	}
	for _, text := range []string{"", "-1", "K", "1.5", "3G", "2147483649", "1T", "8iB", "NaN", strings.Repeat("9", 400)} {
		if got, err := ParseSize(text); err == nil {
			t.Errorf("%q was taken for %d", text, got)
		}
	}
}

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{"10": 10 * time.Second, "0.5": time.Second / 2, "20ms": 20 * time.Millisecond, "1m": time.Minute} {
		if got, err := ParseDuration(text); got != want || err != nil {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "0", "-1s", "soon", "99999999999"} {
		if got, err := ParseDuration(text); err == nil {
			t.Errorf("%q was taken for %v", text, got)
		}
	}
}

func TestParseGroup(t *testing.T) {
	for text, want := range map[string]string{
		"239.1.2.3": "239.1.2.3", "ff05::7": "ff05::7",
		"255:5:0:0:0:0:0:0:0:0:0:0:0:0:0:0x10": "ff05::10", "0:0:0:0:0:0:0:0:0:0:255:255:239:1:2:3": "239.1.2.3",
	} {
		if got, err := ParseGroup(text); got != netip.MustParseAddr(want) || err != nil {
			t.Errorf("%q: got %v, %v", text, got, err)
		}
	}
	for _, text := range []string{"", "192.0.2.1", "255:5:0:0:0:0:0:0:0:0:0:0:0:0:0:256"} {
		if got, err := ParseGroup(text); err == nil {
			t.Errorf("%q was taken for %v", text, got)
		}
	}
}

func TestLatencyOfKnownSamples(t *testing.T) {
	s := newSamples()
	for i := range 1000 {
		s.add(time.Duration(i+1) * 2 * time.Nanosecond)
	}
	want := Latency{Min: 0.001, Max: 1, Mean: 0.501, Stdev: 0.289, P50: 0.5, P99: 0.99, P999: 0.999}
	if got := *s.latency(2); !cmp.Equal(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
	var below int64
	for _, bin := range s.histogram(2) {
		if below += bin.Count; below != int64(math.Round(bin.UpTo*1000)) {
			t.Errorf("%d samples up to %v µs", below, bin.UpTo)
		}
	}
	if below != 1000 {
		t.Errorf("the histogram has %d samples", below)
	}
}

func TestMeterLeavesOutTheTimeBetweenRounds(t *testing.T) {
	var m meter
	at := func(seconds int) mono.Time { return mono.Time(0).Add(time.Duration(seconds) * time.Second) }
	m.resume(at(1))
	m.add(1000, at(2))
	m.resume(at(50))
	m.add(3000, at(51))
	if got, want := *m.bandwidth(125_000_000), (Bandwidth{Gbits: 2000, PeakGbits: 3000, Messages: 2000}); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
