package main

import (
	"slices"
	"strings"

	"github.com/xroce/xroce/bench/report"
)

const (
	kib = 1 << 10
	mib = 1 << 20

	standard = "--standard"
	heap     = "--memory heap"
)

// A contest is one kind of work, with its targets on the standard wire and
// between two xroce ends.
type contest struct {
	work, test string
	size       int
	metric     report.Metric
	targets    [2]float64
	peers      []trial
}

func contests() []contest {
	// UCX cuts a message into 8 KiB segments unless it is told otherwise.
	const largeSegments = "TCP_TX_SEG_SIZE=256K TCP_RX_SEG_SIZE=256K"
	pingPongs := []trial{ucx("tag_lat", 8), ucx("ucp_put_lat", 8), fiPingpong("tcp", 8), fiPingpong("net", 8)}
	fetchAdd := []trial{ucx("ucp_fadd", 8, "-O 1")}
	rates := []trial{ucx("ucp_put_bw", 64), ucx("tag_bw", 64)}
	puts := []trial{ucx("ucp_put_bw", 64*kib), ucx("ucp_put_bw", 64*kib, largeSegments)}
	tagged := []trial{ucx("tag_bw", mib), ucx("tag_bw", mib, largeSegments)}
	streams := []trial{iperf(bare, "-A 1,0"), iperf(bare, "-A 1,0 -Z")}
	return []contest{
		{"8 B WRITE latency", "write_lat", 8, report.Mean, [2]float64{2.5, 2.5}, pingPongs},
		{"8 B SEND latency", "send_lat", 8, report.Mean, [2]float64{2.5, 2.5}, pingPongs},
		{"8 B READ round trip", "read_lat", 8, report.Mean, [2]float64{3, 3}, fetchAdd},
		{"Atomic round trip", "atomic_lat", 8, report.Mean, [2]float64{3, 3}, fetchAdd},
		{"64 B WRITE rate", "write_bw", 64, report.Rate, [2]float64{6, 20}, rates},
		{"64 B SEND rate", "send_bw", 64, report.Rate, [2]float64{4, 15}, rates},
		{"64 KiB WRITE", "write_bw", 64 * kib, report.Bandwidth, [2]float64{1.7, 2.2}, puts},
		{"64 KiB READ", "read_bw", 64 * kib, report.Bandwidth, [2]float64{1.2, 1.5}, puts},
		{"1 MiB WRITE, against iperf3", "write_bw", mib, report.Bandwidth, [2]float64{0.75, 1}, streams},
		{"1 MiB WRITE, against tag_bw", "write_bw", mib, report.Bandwidth, [2]float64{}, tagged},
	}
}

func peersRows() (rows []row) {
	for i, wire := range []struct {
		column, flag string
		framePayload int
	}{{"Standard wire", standard, 4 * kib}, {"Two xroce ends", "", 8 * kib}} {
		in := func(title string) table { return table{title, wire.column} }
		for _, c := range contests() {
			ours := xrocePerf(c.test, c.size, wire.flag)
			rows = append(rows, in("Against the best peer over TCP").row(c.work, c.metric, atLeast(c.targets[i]), ours, c.peers...))
			switch {
			case isLatency(c.test):
				withMedians := slices.DeleteFunc(slices.Clone(c.peers), func(t trial) bool { return !strings.HasPrefix(t.name, "UCX") })
				tail := in("99th percentile over the median").row(c.work, report.P99, atMost(3), ours, ours)
				tail.peerMetric = report.Median
				rows = append(rows, in("Median latency against UCX's").row(c.work, report.Median, noTarget, ours, withMedians...), tail)
			case c.targets[i] != 0:
				work, _, _ := strings.Cut(c.work, ",")
				ordinary := xrocePerf(c.test, c.size, wire.flag, heap)
				rows = append(rows, in("Ordinary against device memory").row(work, c.metric, atLeast(0.6), ordinary, ours))
			}
		}
		limit := in("Against the bare link on one core")
		rows = append(rows,
			limit.row("8 B WRITE latency", report.Mean, noTarget, xrocePerf("write_lat", 8, wire.flag), bareLink(8, 1)),
			limit.row("64 B WRITE rate", report.Rate, noTarget, xrocePerf("write_bw", 64, wire.flag), bareLink(64, linkBatch)),
			limit.row("1 MiB WRITE", report.Bandwidth, noTarget, xrocePerf("write_bw", mib, wire.flag), bareLink(wire.framePayload, linkBatch)))
		defaults := in("Against UCX at its defaults")
		rows = append(rows,
			defaults.row("8 B WRITE latency", report.Mean, atLeast(2), xrocePerf("write_lat", 8, wire.flag), ucx("tag_lat", 8)),
			defaults.row("64 KiB WRITE", report.Bandwidth, atLeast(0.8), xrocePerf("write_bw", 64*kib, wire.flag), ucx("ucp_put_bw", 64*kib)))
	}
	return rows
}

func runRows() []row {
	const column = "Stock perftest"
	speed, delay := table{"Rate and bandwidth against xroce perf", column}, table{"Median latency over that of xroce perf", column}
	beside := func(t table, work string, metric report.Metric, target report.Target, test string, size int, flags ...string) row {
		ours := xrocePerf(test, size, append([]string{standard, heap}, flags...)...)
		return t.row(work, metric, target, stockPerftest(attached, test, size), ours)
	}
	return []row{
		beside(speed, "64 B WRITE rate", report.Rate, atLeast(0.8), "write_bw", 64),
		beside(speed, "64 B WRITE rate, one request a post", report.Rate, atLeast(0.8), "write_bw", 64, "-l 1 -Q 100"),
		beside(speed, "64 B SEND rate", report.Rate, atLeast(0.8), "send_bw", 64),
		beside(speed, "64 B SEND rate, one request a post", report.Rate, atLeast(0.8), "send_bw", 64, "-l 1 -Q 100"),
		beside(speed, "64 KiB WRITE", report.Bandwidth, atLeast(0.8), "write_bw", 64*kib),
		beside(speed, "64 KiB READ", report.Bandwidth, atLeast(0.8), "read_bw", 64*kib),
		beside(delay, "8 B SEND latency", report.Median, atMost(1.3), "send_lat", 8),
		beside(delay, "8 B SEND latency, each signalled", report.Median, atMost(1.3), "send_lat", 8, "-Q 1"),
		beside(delay, "8 B READ round trip", report.Median, atMost(1.3), "read_lat", 8),
		beside(delay, "Atomic round trip", report.Median, atMost(1.3), "atomic_lat", 8),
		table{"A program that never polls", column}.row("8 B WRITE latency", report.Median, atMost(35), stockPerftest(attached, "write_lat", 8)),
	}
}
