package perf

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"net/netip"
	"regexp"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// rig is two hosts with a device each. A is the client.
type rig struct {
	*testenv.Pair
	client, server *verbs.Device
	serverAgent    *agent.Agent
}

func newRig(t *testing.T) rig {
	t.Helper()
	pair := testenv.StartPair(t, testenv.Options{})
	_, serverAgent := xrocetest.AttachPair(t, pair)
	return rig{pair, xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B), serverAgent}
}

type outcome struct {
	results []Result
	err     error
}

func runOn(ctx context.Context, host *testenv.Host, dev *verbs.Device, o Options) (out outcome) {
	o.Timeout = cmp.Or(o.Timeout, new(18)) // a second: the machine may be busy
	out.err = host.Do(func() (err error) {
		out.results, err = Run(ctx, dev, o, Output{Results: io.Discard, Notes: io.Discard})
		return err
	})
	return out
}

// runApart runs two ends whose options may differ.
func (r rig) runApart(t *testing.T, clientOptions, serverOptions Options) (client, server outcome) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
	defer cancel()
	if serverOptions.Server = ""; clientOptions.Server == "" {
		clientOptions.Server = r.B.IPv4.String()
	}
	var group sync.WaitGroup
	group.Go(func() { server = runOn(ctx, r.B, r.server, serverOptions) })
	client = runOn(ctx, r.A, r.client, clientOptions)
	group.Wait()
	return client, server
}

// run requires that both ends succeed with sound figures, and returns the client's.
func (r rig) run(t *testing.T, o Options) []Result {
	t.Helper()
	client, server := r.runApart(t, o, o)
	if client.err != nil || server.err != nil {
		t.Fatalf("client: %v\nserver: %v", client.err, server.err)
	}
	if len(client.results) == 0 {
		t.Fatal("no result")
	}
	for _, result := range client.results {
		if want := uint64(o.Iterations * max(1, o.QPCount)); result.Iterations == 0 || want > 0 && result.Iterations != want {
			t.Errorf("%d iterations, want %d", result.Iterations, want)
		}
		if result.Verified != o.Verify {
			t.Errorf("verified is %v", result.Verified)
		}
		if l := result.Latency; o.Test.Latency && (l.Min <= 0 || l.Min > l.P50 || l.P50 > l.P99 || l.P99 > l.Max) {
			t.Errorf("latency %+v", *l)
		}
		if b := result.Bandwidth; !o.Test.Latency && (b.Messages <= 0 || b.PeakGbits < b.Gbits || (b.Gbits > 0) != (result.Size > 0)) {
			t.Errorf("bandwidth %+v", *b)
		}
	}
	return client.results
}

// oddSize takes three packets, the last one padded.
func oddSize(test Test) *int {
	if test.Verb == Atomic {
		return nil
	}
	return new(2*4096 + 5)
}

func TestEveryTest(t *testing.T) {
	r := newRig(t)
	for _, test := range Tests() {
		for _, memory := range []Memory{DeviceMemory, HeapMemory} {
			for _, verify := range []bool{true, false} {
				t.Run(fmt.Sprintf("%s/%s/verify=%v", test, memory, verify), func(t *testing.T) {
					r.run(t, Options{Test: test, Size: oddSize(test), Iterations: 300, Memory: memory, Verify: verify})
				})
			}
		}
	}
}

func TestServices(t *testing.T) {
	r := newRig(t)
	variants := map[string]Options{
		"UC": {Connection: UC}, "UD": {Connection: UD}, "XRC": {Connection: XRC},
		"RC+SRQ": {SRQ: true}, "UD+SRQ": {Connection: UD, SRQ: true}, "multicast": {Multicast: true},
		"CM+SRQ": {CM: true, SRQ: true},
	}
	for name, o := range variants {
		for _, o.Test = range Tests() {
			if o.Check() != nil {
				continue // the service lacks the verb
			}
			for _, server := range []netip.Addr{r.B.IPv4, r.B.IPv6} {
				for _, o.Memory = range []Memory{DeviceMemory, HeapMemory} {
					o.Server, o.Iterations, o.Verify, o.Size = server.String(), 20, true, oddSize(o.Test)
					if o.Connection == UD || o.Multicast {
						o.Size = new(1001)
					}
					t.Run(fmt.Sprintf("%s/%s/%s/%s", name, o.Test, server, o.Memory), func(t *testing.T) {
						if lost := r.run(t, o)[0].Lost; lost != nil && *lost > 0 {
							t.Errorf("%d messages were lost on a link that loses none", *lost)
						}
					})
				}
			}
		}
	}
}

func TestFlags(t *testing.T) {
	r := newRig(t)
	variants := map[string]Options{
		"-b":             {Bidirectional: true},
		"-q 3":           {QPCount: 3},
		"-b -q 3 XRC":    {Bidirectional: true, QPCount: 3, Connection: XRC},
		"-q 3 --use-srq": {QPCount: 3, SRQ: true},
		"-D":             {Duration: 30 * time.Millisecond, Size: new(8)},
		"-D -b":          {Duration: 30 * time.Millisecond, Bidirectional: true},
		"-e":             {Events: true},
		"-e heap":        {Events: true, Memory: HeapMemory},
		"-I":             {Inline: 64, Size: new(33)},
		"-l 7 -t 10":     {PostList: 7, SendDepth: 10},
		"-Q 7 -t 10":     {CQModeration: 7, SendDepth: 10},
		"-t 1 -r 1 -o 1": {SendDepth: 1, RecvDepth: 1, MaxReads: 1},
		"-m 256":         {MTU: 256},
		"-s 0":           {Size: new(0)},
		"-s 1":           {Size: new(1)},
		"-n 1":           {Iterations: 1},
		"several rounds": {Size: new(3 << 20), Iterations: 5},
		"-A":             {Atomic: CompareSwap, Size: new(8), Iterations: roundMessages + 5},
		"-R":             {CM: true},
		"-R -b -q 3 -e":  {CM: true, Bidirectional: true, QPCount: 3, Events: true},
		"--standard":     {Standard: true},
		"--cc none":      {Congestion: "none"},
		"--ipv6":         {IPv6: true},
	}
	for name, variant := range variants {
		for _, test := range Tests() {
			for _, verify := range []bool{true, false} {
				o := variant
				if o.Test, o.Verify = test, verify; o.Size == nil {
					o.Size = oddSize(test)
				}
				if o.Duration == 0 && o.Iterations == 0 {
					o.Iterations = 45
				}
				if o.Check() == nil && (o.Atomic == "" || test.Verb == Atomic) {
					t.Run(fmt.Sprintf("%s/%s/verify=%v", name, test, verify), func(t *testing.T) { r.run(t, o) })
				}
			}
		}
	}
}

func TestSweep(t *testing.T) {
	r := newRig(t)
	for _, c := range []struct {
		Options
		last int
	}{
		{Options{Test: Test{Write, true}}, 8 << 20},
		{Options{Test: Test{Verb: Read}, Verify: true, Bidirectional: true}, 8 << 20},
		{Options{Test: Test{Verb: Send}, Verify: true, Memory: HeapMemory}, 8 << 20},
		{Options{Test: Test{Verb: Send}, Verify: true, Connection: UD, MTU: 1024}, 1024},
	} {
		c.AllSizes, c.Iterations = true, 3
		size := 1
		for _, result := range r.run(t, c.Options) {
			if size *= 2; result.Size != size {
				t.Errorf("%s: size %d, want %d", c.Test, result.Size, size)
			}
		}
		if size != c.last {
			t.Errorf("%s stopped at %d, want %d", c.Test, size, c.last)
		}
	}
}

func TestEitherEndKeepsTheWireStandard(t *testing.T) {
	r := newRig(t)
	for _, throughCM := range []bool{false, true} {
		plain := Options{Test: Test{Verb: Write}, Iterations: 10, CM: throughCM, Verify: true}
		standard := plain
		standard.Standard = true
		for _, ends := range [][2]Options{{plain, plain}, {standard, plain}, {plain, standard}} {
			client, server := r.runApart(t, ends[0], ends[1])
			if client.err != nil || server.err != nil {
				t.Fatalf("client: %v\nserver: %v", client.err, server.err)
			}
			if want := ends[0].Standard == ends[1].Standard; client.results[0].Extensions != want || server.results[0].Extensions != want {
				t.Errorf("-R %v, --standard %v and %v: extensions are not %v", throughCM, ends[0].Standard, ends[1].Standard, want)
			}
		}
	}
}

// Only the upper bound holds on a busy machine.
func TestRateLimit(t *testing.T) {
	const limit = 0.02
	r := newRig(t)
	for _, verb := range []Verb{Write, Read, Send} {
		o := Options{Test: Test{Verb: verb}, Size: new(1000), Iterations: 500, RateLimit: limit}
		if got := r.run(t, o)[0].Gbits; got > limit*1.1 {
			t.Errorf("%s ran at %.4f Gbit/s", verb, got)
		}
	}
}

func TestProgress(t *testing.T) {
	r := newRig(t)
	// The limit makes this last for a second at least.
	o := Options{Test: Test{Verb: Write}, Size: new(1000), Iterations: 1250, RateLimit: 0.01}
	served := make(chan outcome, 1)
	go func(o Options) { served <- runOn(t.Context(), r.B, r.server, o) }(o)
	var terminal strings.Builder
	o.Server = r.B.IPv4.String()
	xrocetest.Do(t, r.A.Namespace, func() error {
		_, err := Run(t.Context(), r.client, o, Output{Results: io.Discard, Notes: io.Discard, Progress: &terminal})
		return err
	})
	if err := (<-served).err; err != nil {
		t.Error(err)
	}
	if drawn := terminal.String(); !regexp.MustCompile(`1000 bytes +[1-9]\d?%`).MatchString(drawn) || !strings.HasSuffix(drawn, " \r") {
		t.Errorf("no bar was drawn and erased: %q", drawn)
	}
}

func TestLoopsDoNotAllocate(t *testing.T) {
	r := newRig(t)
	const iterations = 20000
	for _, test := range Tests() {
		var before, after runtime.MemStats
		runtime.ReadMemStats(&before)
		r.run(t, Options{Test: test, Size: new(8), Iterations: iterations})
		runtime.ReadMemStats(&after)
		// Setting up allocates a few thousand times.
		if n := after.Mallocs - before.Mallocs; n > iterations/2 {
			t.Errorf("%s allocated %d times for %d messages", test, n, iterations)
		}
	}
}

func wantError(t *testing.T, end string, err error, want string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), want) {
		t.Errorf("%s: got %v, want an error with %q", end, err, want)
	}
}
