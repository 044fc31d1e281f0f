package main

import "github.com/xroce/xroce/bench/report"

// The peers of unmodified programs, each at its best settings.
var (
	tagLatency = ucx("tag_lat", 8)
	tagRate    = ucx("tag_bw", 64)
	bulkTCP    = iperf(bare, "-A 1,0")
)

// stockRows is what a stranger gets: Debian's perftest, default settings and MTU 1500.
func stockRows() (rows []row) {
	add := func(column string, n network, bulkPeer trial, floors [7]float64) {
		t := table{"Stock perftest against its peer", column}
		for i, c := range []contest{
			{work: "8 B SEND latency", test: "send_lat", size: 8, metric: report.Mean, peers: []trial{tagLatency}},
			{work: "8 B WRITE latency", test: "write_lat", size: 8, metric: report.Mean, peers: []trial{tagLatency}},
			{work: "8 B READ round trip", test: "read_lat", size: 8, metric: report.Mean, peers: []trial{ucx("ucp_fadd", 8, "-O 1")}},
			{work: "64 B WRITE rate", test: "write_bw", size: 64, metric: report.Rate, peers: []trial{tagRate}},
			{work: "64 B SEND rate", test: "send_bw", size: 64, metric: report.Rate, peers: []trial{tagRate}},
			{work: "64 KiB WRITE", test: "write_bw", size: 64 * kib, metric: report.Bandwidth, peers: []trial{bulkPeer}},
			{work: "64 KiB READ", test: "read_bw", size: 64 * kib, metric: report.Bandwidth, peers: []trial{bulkPeer}},
		} {
			rows = append(rows, t.row(c.work, c.metric, atLeast(floors[i]), stockPerftest(n, c.test, c.size), c.peers...))
		}
	}
	add("Attached", byDefault, bulkTCP, [...]float64{2, 1, 2, 8, 6, 0.5, 0.4})
	add("No root", bare, bulkTCP, [...]float64{0.85, 0, 0, 8, 0, 0.5, 0})
	add("One device", oneDevice, ucxOn(oneDevice, "tag_bw", 64*kib), [...]float64{5, 0, 0, 10, 0, 1, 0})

	conn := table{"net.Conn against Go's TCP", "Attached"}
	beside := func(work string, metric report.Metric, floor float64, c connCase) row {
		ours, tcp := c, c
		ours.network = byDefault
		tcp.network, tcp.tcp = bare, true
		return conn.row(work, metric, atLeast(floor), ours.trial(), tcp.trial())
	}
	return append(rows,
		beside("1 MiB writes", report.Bandwidth, 0.5, connCase{size: mib}),
		beside("128 B ping-pong", report.Mean, 0.9, connCase{size: 128, pingPong: true}),
		neighbourRow())
}

// jumboRows are the rows of stockRows that the MTU changes.
func jumboRows() []row {
	t := table{"Stock perftest against iperf3", "Attached"}
	return []row{
		t.row("64 KiB WRITE", report.Bandwidth, atLeast(0.7), stockPerftest(byDefault, "write_bw", 64*kib), bulkTCP),
		t.row("64 KiB READ", report.Bandwidth, atLeast(0.6), stockPerftest(byDefault, "read_bw", 64*kib), bulkTCP),
		neighbourRow(),
	}
}

func neighbourRow() row {
	return table{"What TCP keeps of its speed", "Attached"}.row("iperf3", report.Bandwidth, atLeast(0.9), iperf(byDefault, "-A 1,0"), bulkTCP)
}
