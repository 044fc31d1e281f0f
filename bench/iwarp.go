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
func iwarpPerftest(n network, how string, w work) trial {
	test, size := w.test, w.size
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

func iwarpRows() []row {
	beside := func(w work, peer trial, target report.Target) row {
		return setting("iWARP").row(w.name, w.metric, iwarpPerftest(bare, withCRC, w), peer, target)
	}
	return []row{
		beside(sendLatency, tagLatency, report.Target{Floor: 1}),
		beside(readLatency, fetchAdd, noTarget),
		beside(writeRate, tagRate, report.Target{Floor: 6}),
		beside(bulkWrite, bulkTCP, report.Target{Floor: 0.7}),
		beside(bulkRead, bulkTCP, noTarget),
	}
}

// siwRows has both on the same pair in the guest. Two siw ends use no CRC.
func siwRows() (rows []row) {
	for _, w := range []work{byMedian(sendLatency), writeRate, bulkWrite} {
		ours, siw := iwarpPerftest(softRoCE, withoutCRC, w), iwarpPerftest(softRoCE, "", w)
		rows = append(rows, setting("Guest, iWARP with no CRC").row(w.name, w.metric, ours, siw, report.Target{Floor: 1}))
	}
	return rows
}
