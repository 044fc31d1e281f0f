// Package congestion_test checks congestion control, pacing and recovery from
// loss, with the real library and XDP program on a simulated switch and clock.
package congestion_test

import (
	"testing"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

const (
	µs = time.Microsecond
	ms = time.Millisecond
)

// world is a scenario.Network with one process on each host.
type world struct {
	*simnet.Network
	t     *testing.T
	hosts []host
	// pollEvery is how often the applications look at their CQs.
	pollEvery time.Duration
}

type host struct {
	*simnet.Host
	process *simnet.Process
}

func (h host) Device() *verbs.Device { return h.process.Device }

// newWorld has a receiver, and senders that share their counters and pauses.
func newWorld(t *testing.T, senders int) *world { return newWorldAt(t, senders, 9000) }

func newWorldAt(t *testing.T, senders, linkMTU int) *world {
	w := &world{Network: simnet.New(t), t: t, pollEvery: 100 * µs}
	w.LinkMTU = linkMTU
	w.add(1)
	if senders > 0 {
		w.add(senders)
	}
	return w
}

func (w *world) add(count int) {
	for _, h := range w.AddHosts(count) {
		w.hosts = append(w.hosts, host{h, h.Start()})
	}
}

func (w *world) Hosts() (hosts []scenario.Host) {
	for _, h := range w.hosts {
		hosts = append(hosts, h)
	}
	return hosts
}

func (w *world) Run(d time.Duration, step func()) {
	for end := w.Now() + d; w.Now() < end; {
		step()
		w.Network.Run(min(w.pollEvery, end-w.Now()))
	}
}

// flow goes from the first sender to the receiver, and must not fail.
func (w *world) flow(t *testing.T, traffic scenario.Traffic) *scenario.Flow {
	if traffic.Congestion == nil {
		traffic.Congestion = named("")
	}
	f := scenario.NewFlow(w.hosts[1], w.hosts[0], traffic)
	check(t, f.Err)
	t.Cleanup(func() { check(t, f.Close()) })
	return f
}

// tap shows each frame to visit, which may drop it, for the rest of the test.
func (w *world) tap(t *testing.T, visit func(from *simnet.Host, p *wire.Packet) bool) {
	w.Tap = func(from *simnet.Host, frame []byte) bool {
		var p wire.Packet
		if err := p.Parse(frame); err != nil || !p.ICRCOK {
			t.Errorf("frame %x: %v, ICRC valid %t", frame, err, p.ICRCOK)
		}
		return visit(from, &p)
	}
	t.Cleanup(func() { w.Tap = nil })
}

func named(name string) congestion.Algorithm { return must(congestion.Named(name)) }

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
