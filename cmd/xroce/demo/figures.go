package demo

import (
	"context"
	"fmt"
	"io"
	"time"

	"github.com/xroce/xroce/cmd/xroce/perf"
)

// figureTime is how long each measurement runs.
const figureTime = 300 * time.Millisecond

func showFigures(ctx context.Context, out io.Writer, client, server *end) error {
	latency := func(r perf.Result) string { return fmt.Sprintf("%10.2f µs median", r.P50) }
	rate := func(r perf.Result) string { return fmt.Sprintf("%10.3f M msg/s", r.Messages/1e6) }
	bandwidth := func(r perf.Result) string { return fmt.Sprintf("%10.2f Gbit/s", r.Gbits) }
	fmt.Fprintf(out, "\nFigures on device memory, %v each (`xroce perf` measures more)\n", figureTime)
	for _, figure := range []struct {
		name   string
		test   perf.Test
		size   int
		format func(perf.Result) string
	}{
		{"8 B WRITE, one way", perf.Test{Verb: perf.Write, Latency: true}, 8, latency},
		{"8 B READ, round trip", perf.Test{Verb: perf.Read, Latency: true}, 8, latency},
		{"64 B WRITE", perf.Test{Verb: perf.Write}, 64, rate},
		{"64 KiB WRITE", perf.Test{Verb: perf.Write}, 64 << 10, bandwidth},
	} {
		result, err := measure(ctx, client, server, perf.Options{Test: figure.test, Size: &figure.size, Duration: figureTime, SendDepth: 64})
		if err != nil {
			return fmt.Errorf("%s: %w", figure.test, err)
		}
		fmt.Fprintf(out, "  %-26s %s\n", figure.name, figure.format(result))
	}
	return nil
}

// measure runs both ends of a test, and returns the client's result.
func measure(ctx context.Context, client, server *end, options perf.Options) (perf.Result, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	run := func(e *end, options perf.Options) (results []perf.Result) {
		if err := e.do(func() (err error) {
			results, err = perf.Run(ctx, e.dev, options, perf.Output{Results: io.Discard, Notes: io.Discard})
			return err
		}); err != nil {
			cancel(err)
		}
		return results
	}
	served := make(chan []perf.Result)
	go func(options perf.Options) { served <- run(server, options) }(options)
	options.Server = server.addr.String()
	results := run(client, options)
	<-served
	if ctx.Err() != nil {
		return perf.Result{}, context.Cause(ctx)
	}
	if len(results) == 0 {
		return perf.Result{}, fmt.Errorf("not one round trip completed in %v", options.Duration)
	}
	return results[0], nil
}
