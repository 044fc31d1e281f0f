package main

import (
	"cmp"
	"slices"
	"strings"

	"github.com/xroce/xroce/bench/report"
	"github.com/xroce/xroce/verbs"
)

// An oddSize is one byte past a full 64 KiB.
const oddSize = 64*kib + 1

// widthRows is a covering sample: every value of every dimension occurs, and
// each interface meets most of them, but not every combination runs.
func widthRows() []row { return slices.Concat(perfGaps(), goGaps(), connGaps(), stockGaps()) }

// gap sets a case against the test of xroce perf that does the nearest thing.
func gap(subject trial, test string, size int) row {
	metric := report.Bandwidth
	if isLatency(test) {
		metric = report.Mean
	} else if size < kib {
		metric = report.Rate
	}
	return table{report.GapsTable, "Figure"}.row(subject.name, metric, noTarget, subject, xrocePerf(test, size))
}

func perfGaps() (rows []row) {
	for _, size := range []int{1, 63, 1025, 4097, oddSize, mib + 1, 64 * mib} {
		depth := ""
		if size > mib {
			depth = "-t 2" // A timed run ends by draining its queue.
		}
		sizes := table{"WRITE by size, through xroce perf", "Device memory"}
		device, ordinary := xrocePerf("write_bw", size, depth), xrocePerf("write_bw", size, depth, heap)
		rows = append(rows, sizes.row(sizeName(size), report.Bandwidth, noTarget, device))
		sizes.column = "Ordinary memory"
		rows = append(rows, sizes.row(sizeName(size), report.Bandwidth, atLeast(0.6), ordinary, device))
	}
	for _, c := range []struct {
		test  string
		size  int
		flags []string
	}{
		{"write_lat", 1, []string{heap, "-c UC", "--ipv6"}},
		{"send_lat", 1, []string{heap, "-c UD", "-c XRC", "-e"}},
		{"read_lat", 1, []string{heap, "-e"}},
		{"atomic_lat", 8, []string{heap, "-A CMP_AND_SWAP"}},
		{"atomic_bw", 8, []string{heap, "-c XRC"}},
		{"send_bw", 63, []string{heap, "-c UD", "--use-srq", "-e"}},
		{"send_bw", oddSize, []string{heap, "-c UC", "-m 1024"}},
		{"write_bw", oddSize, []string{"-m 1024", "-m 1024 " + standard, "--ipv6", "-e", "-R"}},
		{"read_bw", 63, []string{heap}},
		{"read_bw", oddSize, []string{heap, "-m 1024 --ipv6", "-e"}},
	} {
		for _, flags := range c.flags {
			rows = append(rows, gap(xrocePerf(c.test, c.size, flags), c.test, c.size))
		}
	}
	return rows
}

func goGaps() (rows []row) {
	nearest := map[verbs.Op]string{
		verbs.Send: "send", verbs.SendImm: "send", verbs.Write: "write", verbs.WriteImm: "write", verbs.Read: "read",
	}
	for _, c := range []goCase{
		{op: verbs.Send, size: 63},
		{op: verbs.Send, size: oddSize, ordinary: true, blocking: true},
		{op: verbs.Send, size: 63, service: verbs.UD},
		{op: verbs.Send, size: 63, service: verbs.XRCInitiator},
		{op: verbs.SendImm, size: 63, service: verbs.UC, ipv6: true},
		{op: verbs.Write, size: 1},
		{op: verbs.Write, size: oddSize, mtu: 1024},
		{op: verbs.Write, size: oddSize, ordinary: true, ipv6: true},
		{op: verbs.WriteImm, size: 63},
		{op: verbs.WriteImm, size: oddSize, service: verbs.UC},
		{op: verbs.Read, size: oddSize},
		{op: verbs.Read, size: 1, serial: true},
		{op: verbs.Read, size: 1, serial: true, ordinary: true, blocking: true},
		{op: verbs.FetchAdd, size: 8},
		{op: verbs.CompareSwap, size: 8, serial: true, ordinary: true},
		{op: verbs.AtomicWrite, size: 8},
		{op: verbs.Flush, size: 8, serial: true},
	} {
		test := cmp.Or(nearest[c.op], "atomic") + "_bw"
		if c.serial {
			test = strings.Replace(test, "_bw", "_lat", 1)
		}
		rows = append(rows, gap(c.trial(), test, c.size))
	}
	largest := goCase{op: verbs.Read, size: 64 * mib, ordinary: true}
	return append(rows, gap(largest.trial(), "read_bw", oddSize))
}

func connGaps() (rows []row) {
	for _, c := range []connCase{{size: 1, pingPong: true}, {size: 63}, {size: oddSize}, {size: 64 * mib, ipv6: true}} {
		test := "send_bw"
		if c.pingPong {
			test = "send_lat"
		}
		r, tcp := gap(c.trial(), test, min(c.size, oddSize)), c
		tcp.tcp, tcp.network = true, bare
		rows = append(rows, r, table{"net.Conn against TCP", "Figure"}.row(r.Work, r.metric, noTarget, c.trial(), tcp.trial()))
	}
	return rows
}

func stockGaps() (rows []row) {
	// GID 1 is the lab's IPv6 address.
	for _, c := range []struct {
		test  string
		size  int
		flags string
	}{
		{"write_lat", 1, "-c UC"},
		{"send_lat", 1, "-c UD"},
		{"read_lat", 1, "-e"},
		{"send_lat", 1, ""},
		{"atomic_bw", 8, ""},
		{"send_bw", 63, "-c XRC"},
		{"write_bw", oddSize, "-m 1024"},
		{"write_bw", oddSize, "-R"},
		{"read_bw", oddSize, "-x 1"},
	} {
		rows = append(rows, gap(stockPerftest(attached, c.test, c.size, c.flags), c.test, c.size))
	}
	return append(rows, gap(stockPerftest(attached, "write_bw", 64*mib, "-t 2"), "write_bw", oddSize))
}
