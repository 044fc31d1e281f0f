package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
)

// repeats is how often each figure is taken. The algorithms take turns, so that a
// machine that drifts treats them alike.
const repeats = 7

// overhead runs xroce perf on a plain veth pair, where nothing is congested.
func overhead(l *lab, t *table) error {
	pair, err := testenv.NewPair(testenv.Options{})
	if err != nil {
		return err
	}
	l.owner = append(l.owner, pair)
	native := agent.Config{Mode: loader.Native}
	if err := errors.Join(l.attach(pair.A, native), l.attach(pair.B, native)); err != nil {
		return err
	}
	t.heading("Test", "none", "Its quartiles", "delay", "dcqcn")
	for _, test := range []struct {
		args, figure, unit string
		scale              float64
	}{
		{"write_lat -s 8 -n 40000", "lat_p50_us", "µs", 1},
		{"read_lat -s 8 -n 40000", "lat_p50_us", "µs", 1},
		{"write_bw -s 64 -n 1000000", "msg_per_s", "M/s", 1e-6},
		{"write_bw -s 65536 -n 10000", "gbit_per_s", "Gbit/s", 1},
		{"read_bw -s 65536 -n 10000", "gbit_per_s", "Gbit/s", 1},
	} {
		var figures [3][]float64
		for range repeats {
			for i, algorithm := range []string{"none", "delay", "dcqcn"} {
				figure, err := runPerf(pair, strings.Fields(test.args+" --cc "+algorithm), test.figure)
				if err != nil {
					return fmt.Errorf("xroce perf %s: %w", test.args, err)
				}
				figures[i] = append(figures[i], figure*test.scale)
			}
		}
		for _, taken := range figures {
			slices.Sort(taken)
		}
		base := figures[0][repeats/2]
		change := func(figure float64) string { return fmt.Sprintf("%+.1f%%", 100*(figure/base-1)) }
		t.row("`"+test.args+"`", fmt.Sprintf("%.2f %s", base, test.unit),
			change(figures[0][repeats/4])+", "+change(figures[0][repeats-1-repeats/4]),
			change(figures[1][repeats/2]), change(figures[2][repeats/2]))
	}
	return nil
}

func runPerf(pair *testenv.Pair, args []string, figure string) (float64, error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	args = append([]string{"perf", "--json"}, args...)
	server := pair.A.Command(ctx, *program, args...)
	// The server writes to standard error once it listens.
	announcement, err := server.StderrPipe()
	if err == nil {
		err = server.Start()
	}
	if err != nil {
		return 0, err
	}
	_, _ = announcement.Read(make([]byte, 1)) // If it fails instead, so does the client.
	output, err := pair.B.Command(ctx, *program, append(args, pair.A.IPv4.String())...).CombinedOutput()
	if err != nil {
		cancel()
	}
	if err = errors.Join(err, server.Wait()); err != nil {
		return 0, fmt.Errorf("%w: %q", err, output)
	}
	var result map[string]json.RawMessage
	var value float64
	if err := errors.Join(json.Unmarshal(output, &result), json.Unmarshal(result[figure], &value)); err != nil {
		return 0, fmt.Errorf("find %s in %q: %w", figure, output, err)
	}
	return value, nil
}
