package main

import (
	"context"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/xroce/xroce/bench/report"
)

// The programs in the folders beside this file run over TCP or over RDMA. make bench
// builds them beside the benchmark.
const (
	echoProgram, echoPort, echoSize = "bench-echo", 7472, 64
	connProgram, connPort           = "bench-netconn", 7471
)

func (l *lab) program(name string) string { return filepath.Join(l.programs, name) }

// countAndRate runs one of those programs, whose client prints these two figures.
func (l *lab) countAndRate(ctx context.Context, x exchange) (count uint64, rate float64, err error) {
	text, _, err := l.converse(ctx, x)
	if err != nil {
		return 0, 0, err
	}
	v, err := lastRow(text, 2, 0, 1)
	if err != nil {
		return 0, 0, err
	}
	return uint64(v[0]), v[1], nil
}

// epollEcho counts round trips, over all its connections.
func epollEcho(n network, transport string, connections int) trial {
	run := func(ctx context.Context, l *lab) (report.Sample, error) {
		x := exchange{port: echoPort, server: words("%s %s %d", l.program(echoProgram), transport, connections)}
		if transport != "tcp" {
			x = exchange{tooEarly: "RDMA_CM_EVENT_", server: slices.Concat([]string{l.xroce, "run"}, x.server)}
		}
		x.client = slices.Concat(x.server, words("%s %g", l.B.IPv4, l.duration.Seconds()))
		count, rate, err := l.countAndRate(ctx, x)
		return streamSample(count, echoSize, rate), err
	}
	return trial{name: fmt.Sprintf("echo %s %d%s", transport, connections, labels[n]), network: n, run: run, checks: true}
}

// netConn is one of netconn's styles. All but a stream are timed as whole round trips.
func netConn(n network, style string, size int, flags string) trial {
	args := words("-style %s -size %d %s", style, size, flags)
	run := func(ctx context.Context, l *lab) (report.Sample, error) {
		x := exchange{tooEarly: "connect to", server: append([]string{l.program(connProgram)}, args...)}
		if slices.Contains(args, "-tcp") {
			x.port = connPort
		}
		x.client = slices.Concat(x.server, words("-time %v %s", l.duration, l.B.IPv4))
		count, rate, err := l.countAndRate(ctx, x)
		if style == "stream" {
			return streamSample(count, size, rate), err
		}
		return latencySample(count, size, 1e6/rate), err
	}
	return trial{name: "netconn " + shellWords(args...) + labels[n], network: n, run: run, checks: true}
}
