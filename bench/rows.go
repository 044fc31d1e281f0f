package main

import (
	"fmt"

	"github.com/xroce/xroce/bench/report"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

var sections = []section{
	{name: "stock", rows: stockRows, mtu: 1500},
	{name: "jumbo", rows: jumboRows, mtu: 9000},
	{name: "run", rows: echoRows, mtu: 1500},
	{name: "conn", rows: connRows, mtu: 1500},
	{name: "peers", rows: nativeRows, mtu: 9000},
	{name: "iwarp", rows: iwarpRows, mtu: 1500},
	{name: "width", rows: widthRows, mtu: 1500},
	{name: "scale", rows: scaleRows, mtu: 9000},
	{name: "guest", rows: guestRows, mtu: 9000, driver: "rxe", setUp: guestSetUp},
	{name: "siw", rows: siwRows, mtu: 1500, driver: "siw", setUp: siwSetUp},
}

// The peers, each at its best settings.
var (
	tagLatency = ucx(bare, "tag_lat", 8)
	fetchAdd   = ucx(bare, "ucp_fadd", 8, "-O 1")
	tagRate    = ucx(bare, "tag_bw", 64)
	bulkTCP    = iperf(bare)
)

// A work is one of perftest's tests, at one size.
type work struct {
	name, test string
	size       int
	metric     report.Metric
}

var (
	sendLatency   = work{"8 B SEND latency", "send_lat", 8, report.Mean}
	writeLatency  = work{"8 B WRITE latency", "write_lat", 8, report.Mean}
	readLatency   = work{"8 B READ round trip", "read_lat", 8, report.Mean}
	atomicLatency = work{"Atomic round trip", "atomic_lat", 8, report.Mean}
	writeRate     = work{"64 B WRITE rate", "write_bw", 64, report.Rate}
	sendRate      = work{"64 B SEND rate", "send_bw", 64, report.Rate}
	bulkWrite     = work{"64 KiB WRITE", "write_bw", 64 * kib, report.Bandwidth}
	bulkRead      = work{"64 KiB READ", "read_bw", 64 * kib, report.Bandwidth}
)

func (s setting) stock(n network, w work, peer trial, target report.Target) row {
	return s.row(w.name, w.metric, stockPerftest(n, w), peer, target)
}

// stockRows is what a stranger gets: Debian's perftest, at default settings.
func stockRows() []row {
	const noRoot, hooked, local setting = "No root", "Attached", "One device"
	return []row{
		noRoot.stock(bare, sendLatency, tagLatency, target(0.85, 1.2)),
		noRoot.stock(bare, readLatency, fetchAdd, noTarget),
		noRoot.stock(bare, writeRate, tagRate, target(8, 25)),
		noRoot.stock(bare, bulkWrite, bulkTCP, target(0.5, 0.8)),
		hooked.stock(byDefault, sendLatency, tagLatency, target(2, 3)),
		hooked.stock(byDefault, readLatency, fetchAdd, target(2, 3)),
		hooked.stock(byDefault, writeLatency, tagLatency, target(1, 2)),
		hooked.stock(byDefault, writeRate, tagRate, target(8, 25)),
		hooked.stock(byDefault, sendRate, tagRate, target(6, 25)),
		hooked.stock(byDefault, bulkWrite, bulkTCP, target(0.5, 0.8)),
		hooked.stock(byDefault, bulkRead, bulkTCP, target(0.4, 0.8)),
		hooked.row("Other traffic: iperf3", report.Bandwidth, iperf(byDefault), bulkTCP, target(0.9, 1)),
		local.stock(oneDevice, sendLatency, tagLatency, target(5, 12)),
		local.stock(oneDevice, readLatency, fetchAdd, noTarget),
		local.stock(oneDevice, writeRate, tagRate, target(10, 30)),
		local.stock(oneDevice, bulkWrite, ucx(oneDevice, "tag_bw", 64*kib), target(1, 2)),
	}
}

func jumboRows() []row {
	const s setting = "Attached, MTU 9000"
	return []row{
		s.stock(byDefault, bulkWrite, bulkTCP, target(0.7, 1)),
		s.stock(byDefault, bulkRead, bulkTCP, target(0.6, 1)),
		s.row("Other traffic: iperf3", report.Bandwidth, iperf(byDefault), bulkTCP, target(0.9, 1)),
	}
}

func echoRows() []row {
	echo := func(s setting, n network, name string, connections int, target report.Target) row {
		ours, tcp := epollEcho(n, "rdma", connections), epollEcho(bare, "tcp", connections)
		return s.row("64 B echo in epoll, "+name, report.Rate, ours, tcp, target)
	}
	return []row{
		echo("No root", bare, "1 connection", 1, noTarget),
		echo("No root", bare, "8 connections", 8, noTarget),
		echo("Attached", byDefault, "1 connection", 1, target(0.9, 2)),
		echo("Attached", byDefault, "8 connections", 8, target(0.9, 2)),
	}
}

func connRows() []row {
	both := func(name string, metric report.Metric, style string, size int, target report.Target) []row {
		tcp := netConn(bare, style, size, "-tcp")
		return []row{
			setting("No root").row("net.Conn, "+name, metric, netConn(bare, style, size, ""), tcp, noTarget),
			setting("Attached").row("net.Conn, "+name, metric, netConn(byDefault, style, size, ""), tcp, target),
		}
	}
	return append(both("1 MiB writes", report.Bandwidth, "stream", mib, target(0.5, 0.8)),
		both("128 B call as in gRPC", report.Mean, "call", 128, target(0.9, 2))...)
}

func nativeRows() []row {
	const s setting = "xroce perf, native XDP, MTU 9000"
	beside := func(w work, peer trial, target report.Target) row {
		return s.row(w.name, w.metric, xrocePerf(native, w), peer, target)
	}
	return []row{
		beside(writeLatency, tagLatency, target(2.3, 3)),
		beside(atomicLatency, fetchAdd, target(3, 4)),
		beside(writeRate, tagRate, noTarget),
		beside(bulkWrite, bulkTCP, noTarget),
		s.row("Other traffic: iperf3", report.Bandwidth, iperf(native), bulkTCP, noTarget),
	}
}

// widthRows sets less usual work against the usual work that is nearest to it.
func widthRows() []row {
	const s setting = "Attached, xroce perf"
	vary := func(name string, usual work, size int, flags string) row {
		const heap = "--memory heap"
		w := usual
		w.size = size
		return s.row(name, w.metric, xrocePerf(byDefault, w, heap, flags), xrocePerf(byDefault, usual, heap), noTarget)
	}
	rows := []row{
		vary("1 B WRITE rate", writeRate, 1, ""),
		vary("65,537 B WRITE", bulkWrite, 64*kib+1, ""),
		vary("64 MiB WRITE", bulkWrite, 64*mib, "-t 2"), // A timed run ends by draining its queue.
		vary("64 KiB WRITE, IPv6", bulkWrite, bulkWrite.size, "--ipv6"),
		vary("64 KiB WRITE, both ways", bulkWrite, bulkWrite.size, "-b"),
	}
	for _, service := range []string{"UC", "UD", "XRC"} {
		rows = append(rows, vary(sendRate.name+", "+service, sendRate, sendRate.size, "-c "+service))
	}
	for _, count := range []int{2, 8, 32} {
		name := fmt.Sprintf("%s, %d threads on one context", writeRate.name, count)
		rows = append(rows, setting("Attached, Go API").row(name, report.Rate, threads(count), threads(1), noTarget))
	}
	return rows
}
