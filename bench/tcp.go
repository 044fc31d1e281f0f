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

// ucx is a test of ucx_perftest over TCP. A setting is a flag, or NAME=VALUE for
// the environment.
func ucx(test string, size int, settings ...string) trial {
	return ucxOn(bare, test, size, settings...)
}

// ucxOn is ucx that uses shared memory if the network is oneDevice.
func ucxOn(n network, test string, size int, settings ...string) trial {
	const port = 13337
	t := trial{name: strings.Join(append(words("UCX %s -s %d", test, size), settings...), " "), network: n}
	transports := "tcp"
	if n == oneDevice {
		t.name += ", shared memory"
		transports = "sm"
	}
	var environment, flags []string
	for _, s := range words("%s", strings.Join(settings, " ")) {
		if strings.Contains(s, "=") {
			environment = append(environment, "UCX_"+s)
		} else {
			flags = append(flags, s)
		}
	}
	return counted(t, size, func(ctx context.Context, l *lab, count uint64) (report.Sample, error) {
		server := slices.Concat(words("env UCX_TLS=%s UCX_NET_DEVICES=%s", transports, l.A.Interface), environment, words("ucx_perftest -p %d", port))
		client := slices.Concat(server, words("%s -f -v -t %s -s %d -n %d -w %d", l.B.IPv4, test, size, count/legs(test), count/40+1), flags)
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
	const columns, iterations, percentile, overallLatency = 8, 0, 1, 3
	v, err := lastRow(text, columns, iterations, overallLatency, percentile)
	if err != nil {
		return report.Sample{}, err
	}
	if strings.HasSuffix(test, "_bw") {
		return streamSample(uint64(v[0]), size, 1e6/v[1]), nil
	}
	sample := latencySample(legs(test)*uint64(v[0]), size, v[1])
	sample.Figures[report.Median] = v[2]
	return sample, nil
}

// fiPingpong is libfabric's ping-pong, on a connected endpoint of a TCP provider.
func fiPingpong(provider string, size int) trial {
	const port, columns, microsPerTransfer = 47592, 8, 6
	args := words("fi_pingpong -p %s -e msg -S %d", provider, size)
	t := trial{name: strings.Join(args, " "), network: bare}
	return counted(t, size, func(ctx context.Context, l *lab, count uint64) (report.Sample, error) {
		server := slices.Concat(args, words("-d %s -I %d", l.A.Interface, count/2))
		text, _, err := l.converse(ctx, pinned(port, server, slices.Concat(server, words("%s", l.B.IPv4))))
		if err != nil {
			return report.Sample{}, err
		}
		v, err := lastRow(text, columns, microsPerTransfer)
		if err != nil {
			return report.Sample{}, err
		}
		return latencySample(count/2*2, size, v[0]), nil
	})
}

// iperf is iperf3 with writes of 1 MiB. Its figure is the receiver's.
func iperf(n network, flags string) trial {
	const port, size = 5201, 1 << 20
	t := trial{name: strings.TrimSpace("iperf3 -l 1M " + flags), network: n}
	if n != bare {
		t.name += ", xroce attached" + labels[n]
	}
	return counted(t, size, func(ctx context.Context, l *lab, count uint64) (report.Sample, error) {
		text, _, err := l.converse(ctx, exchange{
			port:   port,
			server: words("iperf3 -s -1 -p %d", port),
			client: words("iperf3 -c %s -p %d -J -l %d -k %d %s", l.B.IPv4, port, size, count, flags),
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
