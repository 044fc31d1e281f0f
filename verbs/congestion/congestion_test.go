package congestion_test

import (
	"math"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/xroce/xroce/verbs/congestion"
)

const (
	µs = time.Microsecond
	ms = time.Millisecond
)

var (
	flow       = congestion.Flow{PacketBytes: 4154, MaxWindow: 128}
	full       = congestion.Limits{Window: flow.MaxWindow}
	algorithms = map[string]congestion.Algorithm{
		"delay": congestion.Delay{}.Algorithm(), "compete": congestion.Delay{Compete: true}.Algorithm(), "dcqcn": congestion.DCQCN{}.Algorithm(),
	}
)

// sender keeps its controller's window full.
type sender struct {
	congestion.Controller
	now time.Duration
}

func newSender(algorithm congestion.Algorithm) *sender { return &sender{algorithm(flow), time.Hour} }

// rounds acknowledges so many whole windows, and returns the limits after them.
func (s *sender) rounds(count int, roundTrip time.Duration) congestion.Limits {
	for range count {
		window := max(s.Limits(s.now).Window, 1)
		s.Sent(s.now, window*flow.PacketBytes)
		s.now += roundTrip
		s.Acked(s.now, congestion.Ack{Packets: window, InFlight: window, RoundTrip: roundTrip})
	}
	return s.Limits(s.now)
}

// queued is rounds behind a bottleneck, which spreads the ACKs over the round trip.
func (s *sender) queued(count int, roundTrip time.Duration) congestion.Limits {
	for range count {
		window := max(s.Limits(s.now).Window, 1)
		for range window {
			s.now += roundTrip / time.Duration(window)
			s.Acked(s.now, congestion.Ack{Packets: 1, InFlight: window, RoundTrip: roundTrip})
		}
	}
	return s.Limits(s.now)
}

func uncongested(t testing.TB) *sender {
	s := newSender(algorithms["delay"])
	if got := s.rounds(8, 10*µs); got != full {
		t.Fatalf("after 8 round trips the limits are %+v", got)
	}
	return s
}

// A peer that waits for a CPU answers a whole window at once, however often that happens.
func TestDelayKeepsItsWindowOnABusyHost(t *testing.T) {
	s := uncongested(t)
	if got := s.rounds(200, 4*ms); got != full {
		t.Errorf("rounds of a time slice each left %+v", got)
	}
}

func TestDelayIgnoresHosts(t *testing.T) {
	s, random := uncongested(t), rand.New(rand.NewPCG(1, 1))
	for i := range 1000 {
		roundTrip := 10*µs + time.Duration(random.IntN(390))*µs
		if i%10 == 9 {
			roundTrip = 20 * ms // The peer has lost its CPU.
		}
		if got := s.rounds(1, roundTrip); got.Window != full.Window {
			t.Fatalf("round %d, of %v, left %+v", i, roundTrip, got)
		}
	}
	if got := s.rounds(1, 10*µs); got != full {
		t.Errorf("at the end the limits are %+v", got)
	}
}

func TestDelayYieldsAndRecovers(t *testing.T) {
	for name, congest := range map[string]func(*sender){
		"a queue": func(s *sender) { s.queued(1, 2*ms) },
		"CNPs":    func(s *sender) { s.Notified(s.now); s.rounds(1, 10*µs) },
		"heavy loss": func(s *sender) {
			for range s.Limits(s.now).Window/2 + 1 {
				s.Lost(s.now, false)
			}
			s.rounds(1, 10*µs)
		},
	} {
		s := uncongested(t)
		for range 100 {
			congest(s)
		}
		if got := s.Limits(s.now); got.Window != 1 || name != "heavy loss" && (got.Rate == 0 || got.Rate > 30*congestion.Mbps) {
			t.Errorf("%s left %+v, want a packet at most", name, got)
		}
		if got := s.rounds(100, 100*µs); got != full {
			t.Errorf("after %s it recovered to %+v", name, got)
		}
	}
}

func TestDelayIgnoresLossWithoutAQueue(t *testing.T) {
	s := uncongested(t)
	for range 100 {
		for range 6 {
			s.Lost(s.now, false)
		}
		if got := s.rounds(1, 10*µs); got != full {
			t.Fatalf("5%% loss left %+v", got)
		}
	}
}

// After a timeout, going back N resends a whole window that times nothing.
func TestDelayOutlastsGoingBack(t *testing.T) {
	s := uncongested(t)
	s.rounds(1, ms)
	s.Lost(s.now, true)
	s.rounds(100, 0)
	if got := s.Limits(s.now); got.Window < 4 {
		t.Errorf("the limits are %+v", got)
	}
}

func TestDelayTellsDistanceFromQueue(t *testing.T) {
	for roundTrip, rounds := range map[time.Duration]int{ms: 75, 5 * ms: 50, 40 * ms: 5} {
		if got := newSender(algorithms["delay"]).queued(rounds, roundTrip); got.Window != full.Window {
			t.Errorf("%d rounds of a steady %v left %+v", rounds, roundTrip, got)
		}
	}
	s := newSender(algorithms["delay"])
	for range 100 {
		for _, roundTrip := range []time.Duration{1500 * µs, 2000 * µs, 1900 * µs} {
			if got := s.queued(1, roundTrip); got.Window > 8 {
				t.Fatalf("behind a standing queue the limits are %+v", got)
			}
		}
	}
}

func TestDelayCompetesOnlyWithALongQueue(t *testing.T) {
	for _, c := range []struct {
		compete, want bool
		queue         time.Duration
	}{{false, false, 3 * ms}, {true, true, 3 * ms}, {false, true, 20 * ms}} {
		s := newSender(congestion.Delay{Compete: c.compete}.Algorithm())
		s.rounds(8, 10*µs)
		most := 0
		for start := s.now; s.now < start+750*ms; {
			if got := s.queued(1, c.queue); s.now > start+400*ms {
				most = max(most, got.Window)
			}
		}
		if (most > 16) != c.want {
			t.Errorf("%+v: the window rose to %d", c, most)
		}
	}
}

func TestDCQCNStartsWithASmallWindow(t *testing.T) {
	s := newSender(algorithms["dcqcn"])
	if first, later := s.Limits(s.now), s.rounds(4, 10*µs); first.Window != 8 || later != full {
		t.Errorf("the limits were %+v, and then %+v", first, later)
	}
}

func TestDCQCNFollowsThePaper(t *testing.T) {
	const period = 55 * µs
	s := newSender(congestion.DCQCN{
		LineRate: 40 * congestion.Gbps, Gain: 1.0 / 256, AlphaPeriod: period, CutInterval: 50 * µs,
		IncreasePeriod: period, IncreaseBytes: 10e6, FastRecoverySteps: 5,
		AdditiveIncrease: 40 * congestion.Mbps, HyperIncrease: 400 * congestion.Mbps,
	}.Algorithm())
	expect := func(when string, gbps float64) {
		t.Helper()
		if got := s.Limits(s.now).Rate; math.Abs(float64(got)-gbps*1e9) > 1e3 {
			t.Fatalf("%s the rate is %d, want %v Gbit/s", when, got, gbps)
		}
	}
	s.Sent(s.now, 1e9)
	expect("at first", 0)
	s.Notified(s.now)
	expect("after a CNP", 20)
	s.Notified(s.now)
	expect("after a second within the interval", 20)
	s.now += 50 * µs
	s.Notified(s.now)
	current, target := 10.0, 20.0
	expect("after a third", current)
	for step := 1; step <= 7; step++ {
		if s.now += period; step > 5 {
			target += 0.04
		}
		current = (current + target) / 2
		expect("on the timer", current)
	}
	for step := 1; step <= 6; step++ {
		if s.Sent(s.now, 10e6); step > 5 {
			target += 0.4
		} else {
			target += 0.04
		}
		current = (current + target) / 2
		expect("on the byte counter", current)
	}
	s.Notified(s.now)
	expect("with α decayed", current*(1-math.Pow(255.0/256, 7)/2))
	for range 1000 {
		s.now += period
		s.Sent(s.now, 1e6)
		s.Limits(s.now)
	}
	expect("long after", 0)
}

func TestLimitsStayUsable(t *testing.T) {
	for name, algorithm := range algorithms {
		t.Run(name, rapid.MakeCheck(func(t *rapid.T) {
			s := newSender(algorithm)
			duration := rapid.Map(rapid.Int64Range(0, int64(time.Minute)), func(n int64) time.Duration { return time.Duration(n) })
			packets := rapid.IntRange(1, 512)
			t.Repeat(map[string]func(*rapid.T){
				"wait":   func(t *rapid.T) { s.now += duration.Draw(t, "time") },
				"send":   func(t *rapid.T) { s.Sent(s.now, 4096*packets.Draw(t, "packets")) },
				"notify": func(*rapid.T) { s.Notified(s.now) },
				"lose":   func(t *rapid.T) { s.Lost(s.now, rapid.Bool().Draw(t, "timed out")) },
				"ack": func(t *rapid.T) {
					s.Acked(s.now, congestion.Ack{
						Packets: packets.Draw(t, "packets"), InFlight: packets.Draw(t, "in flight") - 1, RoundTrip: duration.Draw(t, "round trip"),
					})
				},
				"": func(t *rapid.T) {
					if got := s.Limits(s.now); got.Window < 0 || got.Window > flow.MaxWindow || got.Rate > math.MaxInt64 {
						t.Fatalf("limits %+v", got)
					}
				},
			})
		}))
	}
}

func TestControllersAreSmallAndDoNotAllocate(t *testing.T) {
	for name, algorithm := range algorithms {
		s := newSender(algorithm)
		allocations := testing.AllocsPerRun(100, func() {
			s.Notified(s.now)
			s.Lost(s.now, true)
			s.rounds(3, 2*ms)
		})
		if size := reflect.TypeOf(s.Controller).Elem().Size(); allocations > 0 || size > 288 {
			t.Errorf("%s takes %d bytes and makes %v allocations", name, size, allocations)
		}
	}
}

func TestNamed(t *testing.T) {
	for name, want := range map[string]congestion.Algorithm{
		"": algorithms["delay"], "delay": algorithms["delay"], "dcqcn": algorithms["dcqcn"], "none": congestion.None,
		"compete": algorithms["delay"],
	} {
		if got, err := congestion.Named(name); err != nil || reflect.TypeOf(got(flow)) != reflect.TypeOf(want(flow)) {
			t.Errorf("%q gave another algorithm, or %v", name, err)
		}
	}
	if _, err := congestion.Named("swift"); err == nil || !strings.Contains(err.Error(), "delay, compete, dcqcn or none") {
		t.Errorf("an unknown name gave %v", err)
	}
}

// BenchmarkUncongested times all three calls that one message makes.
func BenchmarkUncongested(b *testing.B) {
	for name, algorithm := range algorithms {
		b.Run(name, func(b *testing.B) { newSender(algorithm).rounds(b.N, 5*µs) })
	}
}
