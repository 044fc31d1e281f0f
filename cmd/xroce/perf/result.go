package perf

import (
	"math"
	"time"

	"github.com/HdrHistogram/hdrhistogram-go"

	"github.com/xroce/xroce/internal/mono"
)

// Result is what a test measured at one size. It has a Latency or a Bandwidth.
type Result struct {
	Test       string     `json:"test"`
	Connection Connection `json:"connection"`
	Memory     Memory     `json:"memory"`
	MTU        int        `json:"mtu"`
	// Extensions says whether the QPs used xroce's additions to the wire.
	Extensions bool `json:"extensions"`
	Size       int  `json:"size"`
	// Iterations counts the messages of all QPs in one direction.
	Iterations uint64 `json:"iterations"`
	*Latency
	*Bandwidth
	// Lost counts the UC or UD messages that did not arrive, where that is known.
	Lost     *uint64 `json:"lost,omitempty"`
	Verified bool    `json:"verified"`
}

// Latency is in microseconds: half a round trip for WRITE and SEND, and a whole
// one for READ and atomics.
type Latency struct {
	Min   float64 `json:"lat_min_us"`
	Max   float64 `json:"lat_max_us"`
	Mean  float64 `json:"lat_avg_us"`
	Stdev float64 `json:"lat_stdev_us"`
	P50   float64 `json:"lat_p50_us"`
	P99   float64 `json:"lat_p99_us"`
	P999  float64 `json:"lat_p999_us"`
	// Histogram is there only if Options.Histogram asks for it.
	Histogram []Bin `json:"histogram,omitempty"`
}

// Bandwidth counts payload only. In a bidirectional test it sums both directions.
type Bandwidth struct {
	Gbits     float64 `json:"gbit_per_s"`
	PeakGbits float64 `json:"peak_gbit_per_s"`
	Messages  float64 `json:"msg_per_s"`
}

func (b *Bandwidth) add(other *Bandwidth) {
	b.Gbits += other.Gbits
	b.PeakGbits += other.PeakGbits
	b.Messages += other.Messages
}

// samples keeps round trips to three digits, in memory that does not grow.
type samples struct{ *hdrhistogram.Histogram }

const longestSample = time.Hour

func newSamples() samples { return samples{hdrhistogram.New(1, int64(longestSample), 3)} }

func (s samples) add(roundTrip time.Duration) {
	_ = s.RecordValue(int64(min(roundTrip, longestSample))) // fails only out of range
}

// latency summarises the samples, each of which was made of so many legs.
func (s samples) latency(legs float64) *Latency {
	percentile := func(p float64) float64 { return micros(float64(s.ValueAtPercentile(p)), legs) }
	return &Latency{
		Min: micros(float64(s.Min()), legs), Max: micros(float64(s.Max()), legs),
		Mean: micros(s.Mean(), legs), Stdev: micros(s.StdDev(), legs),
		P50: percentile(50), P99: percentile(99), P999: percentile(99.9),
	}
}

func micros(nanos, legs float64) float64 { return math.Round(nanos/legs) / 1e3 }

// peakSpan is the shortest time over which a rate counts as a peak.
const peakSpan = 10 * time.Millisecond

// meter counts messages over the time that rounds were running.
type meter struct {
	messages uint64
	elapsed  time.Duration
	last     mono.Time

	peak         float64 // messages a second
	spanMessages uint64
	spanStart    time.Duration
}

func (m *meter) resume(now mono.Time) { m.last = now }

func (m *meter) add(messages uint64, now mono.Time) {
	if messages == 0 {
		return
	}
	m.messages += messages
	m.elapsed += now.Sub(m.last)
	m.last = now
	if span := m.elapsed - m.spanStart; span >= peakSpan {
		m.peak = max(m.peak, float64(m.messages-m.spanMessages)/span.Seconds())
		m.spanMessages, m.spanStart = m.messages, m.elapsed
	}
}

func (m *meter) bandwidth(size int) *Bandwidth {
	if m.elapsed == 0 {
		return &Bandwidth{}
	}
	rate, gbits := float64(m.messages)/m.elapsed.Seconds(), float64(size)*8/1e9
	return &Bandwidth{Gbits: rate * gbits, PeakGbits: max(m.peak, rate) * gbits, Messages: rate}
}
