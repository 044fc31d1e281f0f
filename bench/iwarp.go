package main

import (
	"context"
	"slices"
	"strings"

	"github.com/xroce/xroce/bench/report"
)

// siwSetUp makes the guest's other pair as guestSetUp does, with SoftiWARP and MTU 1500.
const siwSetUp = `set -e
source scripts/softroce-veth
veth_up
for link in v0 v1; do
	ip link set $link mtu 1500
	rdma link add siw_$link type siw netdev $link
done
veth_force
`

// iwarpPerftest is one of the ib_ tools over iWARP. how is xroce's command for that, or ""
// for the kernel's siw.
func iwarpPerftest(n network, how, test string, size int) trial {
	args := words("ib_%s -R -s %d", test, size)
	t, devices := trial{name: "xroce " + how + " " + strings.Join(args, " "), network: n}, "xiwarp_"
	if how == "" {
		t.name, devices = "siw "+strings.Join(args, " "), "siw_"
	}
	return counted(t, size, func(ctx context.Context, l *lab, count uint64) (report.Sample, error) {
		command := slices.Concat(args, countFlags(test, count))
		if how != "" {
			command = slices.Concat(words("%s %s", l.xroce, how), command)
		}
		x := exchange{network: n, port: perftestPort, server: command, client: slices.Concat(command, words("%s", l.B.IPv4))}
		if n == softRoCE {
			x.server = slices.Concat(command, words("-d %sv1", devices))
			x.client = slices.Concat(command, words("-d %sv0 %s", devices, softRoCEServer))
		}
		text, _, err := l.converse(ctx, x)
		if err != nil {
			return report.Sample{}, err
		}
		return parsePerftest(text, test, size)
	})
}

const withCRC, withoutCRC = "run --iwarp", "run --iwarp --no-crc"

// iwarpRows is stock perftest over iWARP at MTU 1500, beside TCP's best.
func iwarpRows() []row {
	t := table{"Stock perftest over iWARP against its peer", "With the CRC"}
	beside := func(work string, metric report.Metric, target report.Target, test string, size int, peer trial) row {
		return t.row(work, metric, target, iwarpPerftest(bare, withCRC, test, size), peer)
	}
	return []row{
		beside("8 B SEND latency", report.Mean, atLeast(1), "send_lat", 8, tagLatency),
		beside("8 B READ round trip", report.Mean, noTarget, "read_lat", 8, ucx("ucp_fadd", 8, "-O 1")),
		beside("64 B WRITE rate", report.Rate, atLeast(6), "write_bw", 64, tagRate),
		beside("64 KiB WRITE", report.Bandwidth, atLeast(0.7), "write_bw", 64*kib, bulkTCP),
		beside("64 KiB READ", report.Bandwidth, noTarget, "read_bw", 64*kib, bulkTCP),
		table{t.title, "Without"}.row("64 KiB WRITE", report.Bandwidth, noTarget, iwarpPerftest(bare, withoutCRC, "write_bw", 64*kib), bulkTCP),
	}
}

// siwRows has both on the same pair in the guest. Two siw ends use no CRC.
func siwRows() (rows []row) {
	for _, c := range []contest{
		{work: "8 B SEND latency", test: "send_lat", size: 8, metric: report.Median},
		{work: "64 B WRITE rate", test: "write_bw", size: 64, metric: report.Rate},
		{work: "64 KiB WRITE", test: "write_bw", size: 64 * kib, metric: report.Bandwidth},
	} {
		beside := func(column, how string) row {
			t := table{"Against SoftiWARP, under emulation", column}
			return t.row(c.work, c.metric, atLeast(1), iwarpPerftest(softRoCE, how, c.test, c.size), iwarpPerftest(softRoCE, "", c.test, c.size))
		}
		rows = append(rows, beside("With the CRC", withCRC), beside("Without, like siw", withoutCRC))
	}
	return rows
}
