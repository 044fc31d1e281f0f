package main

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/xroce/xroce/bench/report"
	"github.com/xroce/xroce/cmd/xroce/perf"
)

const perftestPort, fewestIterations = 18515, 5

func perftestFlags(size int, test string, flags []string) []string {
	if strings.HasPrefix(test, "atomic") { // The stock tools refuse a size.
		return words("%s", strings.Join(flags, " "))
	}
	return words("-s %d %s", size, strings.Join(flags, " "))
}

func isLatency(test string) bool { return strings.HasSuffix(test, "_lat") }

// legs returns the messages in one iteration of a test, which is 2 in a ping-pong.
func legs(test string) uint64 {
	if isLatency(test) && test != "read_lat" && test != "atomic_lat" {
		return 2
	}
	return 1
}

// xrocePerf is one of the tests of xroce perf.
func xrocePerf(n network, w work, flags ...string) trial {
	test, size := w.test, w.size
	args := append([]string{"perf", test}, perftestFlags(size, test, flags)...)
	run := func(ctx context.Context, l *lab, more []string) (result perf.Result, err error) {
		command := slices.Concat([]string{l.xroce}, args, more, []string{"--json"})
		x := exchange{server: command, client: slices.Concat(command, words("%s", l.B.IPv4)), port: perftestPort}
		client, server, err := l.converse(ctx, x)
		if err != nil {
			return result, err
		}
		if test == "send_bw" && (slices.Contains(args, "UC") || slices.Contains(args, "UD")) {
			client = server // Only what arrived counts.
		}
		err = json.Unmarshal([]byte(client), &result)
		return result, withLastWords(err, client+server)
	}
	return trial{
		name: "xroce " + strings.Join(args, " ") + labels[n], network: n,
		run: func(ctx context.Context, l *lab) (sample report.Sample, err error) {
			switch r, err := run(ctx, l, words("-D %dms", max(1, l.duration.Milliseconds()))); {
			case err != nil:
				return sample, err
			case r.Latency != nil:
				return withPercentiles(latencySample(legs(test)*r.Iterations, size, r.Mean), r.P50, r.P99), nil
			case r.Bandwidth != nil:
				return streamSample(r.Iterations, size, r.Messages), nil
			}
			return sample, fmt.Errorf("%s printed no figures", test)
		},
		verify: func(ctx context.Context, l *lab) error {
			// The time bounds it whatever the size and the number of QPs.
			r, err := run(ctx, l, words("--verify -D 50ms"))
			if err == nil && !r.Verified {
				err = fmt.Errorf("%s checked nothing", test)
			}
			return err
		},
	}
}

func withPercentiles(s report.Sample, median, p99 float64) report.Sample {
	s.Figures[report.Median], s.Figures[report.P99] = median, p99
	return s
}

// countFlags has one of the ib_ tools send so many messages.
func countFlags(test string, count uint64) []string {
	flags := words("-F -n %d", max(count/legs(test), fewestIterations))
	if !isLatency(test) {
		flags = append(flags, "-N") // Finding the peak takes quadratic time.
	}
	return flags
}

// stockPerftest is one of the ib_ tools, under xroce run or on Soft-RoCE.
func stockPerftest(n network, w work, flags ...string) trial {
	test, size := w.test, w.size
	args := append([]string{"ib_" + test}, perftestFlags(size, test, flags)...)
	t := trial{name: "xroce run " + strings.Join(args, " ") + labels[n], network: n}
	if n == softRoCE {
		t.name = "Soft-RoCE " + strings.Join(args, " ")
	}
	return counted(t, size, func(ctx context.Context, l *lab, count uint64) (report.Sample, error) {
		command := slices.Concat(args, countFlags(test, count))
		x := exchange{network: n, port: perftestPort}
		if n == softRoCE {
			x.server = slices.Concat(command, words("-d %s", softRoCEServerDevice))
			x.client = slices.Concat(command, words("-d %s %s", softRoCEClientDevice, softRoCEServer))
		} else {
			x.server = slices.Concat([]string{l.xroce, "run"}, command)
			x.client = slices.Concat(x.server, words("%s", l.B.IPv4))
		}
		text, _, err := l.converse(ctx, x)
		if err != nil {
			return report.Sample{}, err
		}
		return parsePerftest(text, test, size)
	})
}

func parsePerftest(text, test string, size int) (report.Sample, error) {
	if isLatency(test) {
		const columns, iterations, typical, average, p99 = 9, 1, 4, 5, 7
		v, err := lastRow(text, columns, iterations, average, typical, p99)
		if err != nil {
			return report.Sample{}, err
		}
		return withPercentiles(latencySample(legs(test)*uint64(v[0]), size, v[1]), v[2], v[3]), nil
	}
	// Each column has a fixed number of decimals, so the larger figure is the more exact.
	const columns, iterations, mebibytes, millions = 5, 1, 3, 4
	column, scale := millions, 1e6
	if size > 1<<14 {
		column, scale = mebibytes, 1<<20/float64(size)
	}
	v, err := lastRow(text, columns, iterations, column)
	if err != nil {
		return report.Sample{}, err
	}
	return streamSample(uint64(v[0]), size, v[1]*scale), nil
}
