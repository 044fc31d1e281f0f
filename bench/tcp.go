package main

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"

	"github.com/xroce/xroce/bench/report"
)

// pinned gives each end of a peer that spins a core of its own.
func pinned(port uint64, server, client []string) exchange {
	return exchange{
		port:   port,
		server: slices.Concat(words("taskset -c 0"), server),
		client: slices.Concat(words("taskset -c 1"), client),
	}
}

// ucx is a test of ucx_perftest over TCP or, on oneDevice, shared memory.
func ucx(n network, test string, size int, flags ...string) trial {
	const port = 13337
	args := words("%s -s %d %s", test, size, strings.Join(flags, " "))
	t, transports := trial{name: "UCX " + shellWords(args...), network: n}, "tcp"
	if n == oneDevice {
		t.name += ", shared memory"
		transports = "sm"
	}
	return counted(t, size, func(ctx context.Context, l *lab, count uint64) (report.Sample, error) {
		server := words("env UCX_TLS=%s UCX_NET_DEVICES=%s ucx_perftest -p %d", transports, l.A.Interface, port)
		client := slices.Concat(server, words("%s -f -v -n %d -w %d -t", l.B.IPv4, count/legs(test), count/40+1), args)
		x := pinned(port, server, client)
		x.network = n
		text, _, err := l.converse(ctx, x)
		if err != nil {
			return report.Sample{}, err
		}
		return parseUCX(text, test, size)
	})
}

// parseUCX takes the overall columns, which alone cover the whole run. The average
// ones cover the time since the last report, and the percentile 2,048 messages.
func parseUCX(text, test string, size int) (report.Sample, error) {
	const columns, iterations, overallLatency = 8, 0, 3
	v, err := lastRow(text, columns, iterations, overallLatency)
	if err != nil {
		return report.Sample{}, err
	}
	if strings.HasSuffix(test, "_bw") {
		return streamSample(uint64(v[0]), size, 1e6/v[1]), nil
	}
	return latencySample(legs(test)*uint64(v[0]), size, v[1]), nil
}

// iperf is iperf3 with writes of 1 MiB and a core for each end. Its figure is the receiver's.
func iperf(n network) trial {
	const port, size = 5201, 1 << 20
	t := trial{name: "iperf3" + labels[n], network: n}
	return counted(t, size, func(ctx context.Context, l *lab, count uint64) (report.Sample, error) {
		text, _, err := l.converse(ctx, exchange{
			port:   port,
			server: words("iperf3 -s -1 -p %d", port),
			client: words("iperf3 -c %s -p %d -J -l %d -k %d -A 1,0", l.B.IPv4, port, size, count),
		})
		if err != nil {
			return report.Sample{}, err
		}
		var result struct {
			Error string
			End   struct {
				Received struct{ Bytes, Seconds float64 } `json:"sum_received"`
			}
		}
		if err := json.Unmarshal([]byte(text), &result); err != nil {
			return report.Sample{}, err
		}
		got := result.End.Received
		if got.Bytes == 0 {
			return report.Sample{}, fmt.Errorf("iperf3 received nothing: %q", result.Error)
		}
		return streamSample(uint64(got.Bytes/size), size, got.Bytes/size/got.Seconds), nil
	})
}
