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
echo 0 >/proc/sys/kernel/randomize_va_space # The emulator then translates each program once.
`

// An iwarpStack is xroce's or the kernel's, by the prefix of its devices.
type iwarpStack string

const xroceIWARP, siw iwarpStack = "xiwarp_", "siw_"

// perftestTries allows for a server that listens again only after it has told its client
// to go ahead. On siw, that ends the client.
const perftestTries = 5

// iwarpPerftest is one of the ib_ tools over iWARP.
func iwarpPerftest(n network, stack iwarpStack, w work) trial {
	test, size := w.test, w.size
	args := words("ib_%s -R -s %d", test, size)
	t := trial{name: "xroce run --iwarp " + strings.Join(args, " "), network: n}
	if stack == siw {
		t.name = "siw " + strings.Join(args, " ")
	}
	return counted(t, size, func(ctx context.Context, l *lab, count uint64) (report.Sample, error) {
		command := slices.Concat(args, countFlags(test, count))
		if stack == xroceIWARP {
			command = slices.Concat(words("%s run --iwarp", l.xroce), command)
		}
		x := exchange{network: n, port: perftestPort, server: command, client: slices.Concat(command, words("%s", l.B.IPv4))}
		if n == softRoCE {
			x.server = slices.Concat(command, words("-d %sv1", stack))
			x.client = slices.Concat(command, words("-d %sv0 %s", stack, softRoCEServer))
		}
		text, _, err := l.converse(ctx, x)
		for try := 1; stack == siw && try < perftestTries && err != nil && strings.Contains(err.Error(), "Connection refused"); try++ {
			text, _, err = l.converse(ctx, x)
		}
		if err != nil {
			return report.Sample{}, err
		}
		return parsePerftest(text, test, size)
	})
}

func iwarpRows() []row {
	beside := func(w work, peer trial, wanted report.Target) row {
		return setting("iWARP").row(w.name, w.metric, iwarpPerftest(bare, xroceIWARP, w), peer, wanted)
	}
	return []row{
		beside(sendLatency, tagLatency, target(1, 1.3)),
		beside(readLatency, fetchAdd, noTarget),
		beside(writeRate, tagRate, target(6, 20)),
		beside(bulkWrite, bulkTCP, target(0.7, 0.95)),
		beside(bulkRead, bulkTCP, noTarget),
	}
}

// siwRows has both on the same pair in the guest, at their defaults: only xroce has the CRC.
func siwRows() (rows []row) {
	for _, w := range []work{byMedian(sendLatency), writeRate, bulkWrite} {
		ours, theirs := iwarpPerftest(softRoCE, xroceIWARP, w), iwarpPerftest(softRoCE, siw, w)
		rows = append(rows, setting("Guest, iWARP").row(w.name, w.metric, ours, theirs, report.Target{Floor: 1}))
	}
	return rows
}
