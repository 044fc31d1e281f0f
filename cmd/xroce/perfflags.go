package main

import (
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/cmd/xroce/perf"
	"github.com/xroce/xroce/cmd/xroce/perf/chart"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

func (line *perfLine) flags() []cli.Flag {
	o := &line.Options
	text := func(s string) (string, error) { return s, nil }
	return []cli.Flag{
		valueFlag("ib-dev d", &line.Interface, text, "use the device on `IFACE` (default: the one that is attached, or else the first)"),
		valueFlag("port p", &o.Port, between(1, math.MaxUint16), "listen on or connect to `PORT` (default: 18515)"),
		switchFlag("rdma_cm rdma-cm R", &o.CM, "connect through the connection manager, with no TCP"),
		switchFlag("iwarp", &o.IWARP, "use iWARP, over TCP; implies -R"),
		switchFlag("no-crc", &o.NoCRC, "with --iwarp, do not ask for MPA's CRC"),
		valueFlag("size s", &o.Size, optional(perf.ParseSize), "message `SIZE`, such as 8, 64K or 1MiB (default: 2 for latency, 64K for bandwidth)"),
		switchFlag("all a", &o.AllSizes, "run every power of two from 2 B to 8 MiB"),
		valueFlag("iters n", &o.Iterations, between(1, math.MaxInt32), "send `N` messages on each QP (default: 1000; 5000 for write_bw)"),
		valueFlag("duration D", &o.Duration, perf.ParseDuration, "run for `SECONDS` in place of a count"),
		valueFlag("mtu m", &o.MTU, perf.ParseMTU, "path `MTU`, from 256 to 4096 (default: the largest that fits the path)"),
		valueFlag("connection c", &o.Connection, perf.ParseConnection, "`SERVICE`: RC, UC, UD or XRC (default: RC)"),
		valueFlag("qp q", &o.QPCount, between(1, verbs.MaxQPs), "use `N` QPs (default: 1)"),
		switchFlag("bidirectional b", &o.Bidirectional, "send both ways at once"),
		valueFlag("atomic_type atomic-type A", &o.Atomic, perf.ParseAtomicType, "`TYPE`: FETCH_AND_ADD or CMP_AND_SWAP (default: FETCH_AND_ADD)"),
		valueFlag("tx-depth t", &o.SendDepth, between(1, verbs.MaxQueueDepth), "send queue `DEPTH` (default: 128)"),
		valueFlag("rx-depth r", &o.RecvDepth, between(1, verbs.MaxQueueDepth), "receive queue `DEPTH` (default: 512; more for UC and UD)"),
		valueFlag("post_list post-list l", &o.PostList, between(1, verbs.MaxQueueDepth), "post `N` requests in each call (default: all that fit)"),
		valueFlag("cq-mod Q", &o.CQModeration, between(1, verbs.MaxQueueDepth), "signal one request in `N` (default: 32; 1 above 8K; 16 for write_lat and send_lat)"),
		valueFlag("outs o", &o.MaxReads, between(1, verbs.MaxReads), "allow `N` outstanding READs and atomics (default: 16)"),
		valueFlag("inline_size inline-size I", &o.Inline, inlineSize, "post messages of up to `SIZE` inline (default: none)"),
		switchFlag("events e", &o.Events, "sleep on the CQ in place of polling"),
		switchFlag("use-srq use_srq", &o.SRQ, "receive through a shared receive queue"),
		switchFlag("mcg g", &o.Multicast, "send to a multicast group, over UD"),
		valueFlag("MGID M", &o.Group, perf.ParseGroup, "use the multicast group `ADDRESS`"),
		valueFlag("gid-index x", &o.GIDIndex, optional(between(0, math.MaxUint8)), "send from GID `INDEX` (default: the address that reaches the peer)"),
		switchFlag("ipv6", &o.IPv6, "use IPv6 for RoCE even if the handshake uses IPv4"),
		valueFlag("sl S", &o.ServiceLevel, between(0, 7), "service `LEVEL`, which becomes the VLAN priority"),
		valueFlag("tclass", &o.TrafficClass, between(0, math.MaxUint8), "IP traffic `CLASS`"),
		valueFlag("qp-timeout u", &o.Timeout, optional(between(0, 31)), "ACK timeout of 4.096 µs × 2^`N`"),
		switchFlag("standard", &o.Standard, "keep xroce's extensions off the wire"),
		valueFlag("cc", &o.Congestion, congestionName, "congestion control `ALGORITHM`: delay, compete, dcqcn or none (default: the interface's)"),
		valueFlag("paths", &o.Paths, parsePaths, pathsUsage+" (default: the interface's)"),
		valueFlag("rate_limit rate-limit", &o.RateLimit, perf.ParseRate, "limit the payload of each QP to `GBITS` a second"),
		valueFlag("memory", &o.Memory, perf.ParseMemory, "`KIND` of buffers: device or heap (default: device)"),
		switchFlag("verify", &o.Verify, "check every byte and every atomic's result"),
		switchFlag("report_gbits report-gbits report_gbit", &o.Gbits, "print Gbit/s in place of MiB/s"),
		switchFlag("report-histogram H", &o.Histogram, "print the distribution of latencies (default: on a terminal, for one size)"),
		valueFlag("plot", &line.Plot, plotPath, "draw the results of -a in `FILE.svg`"),
		switchFlag("json", &o.JSON, "print one JSON object for each size"),
		valueFlag("ib-port i", new(int), between(1, 1), "accepted as in perftest: a device has one `PORT`"),
		switchFlag("CPU-freq F", new(bool), "accepted as in perftest: the clock does not depend on the CPU's frequency"),
	}
}

func switchFlag(names string, into *bool, usage string) cli.Flag {
	all := strings.Fields(names)
	return &cli.BoolFlag{Name: all[0], Aliases: all[1:], Usage: usage, Destination: into, DisableDefaultText: true}
}

func valueFlag[T any](names string, into *T, parse func(string) (T, error), usage string) cli.Flag {
	all := strings.Fields(names)
	return &cli.GenericFlag{Name: all[0], Aliases: all[1:], Usage: usage, Value: &parsedValue[T]{into: into, parse: parse}}
}

// parsedValue is a flag's value that is parsed as it is set.
type parsedValue[T any] struct {
	into  *T
	parse func(string) (T, error)
	// text is kept because the parser sets each alias of a flag from String.
	text string
}

func (v *parsedValue[T]) String() string { return v.text }

func (v *parsedValue[T]) Set(text string) (err error) {
	v.text = text
	*v.into, err = v.parse(text)
	return err
}

func optional(parse func(string) (int, error)) func(string) (*int, error) {
	return func(text string) (*int, error) {
		n, err := parse(text)
		return &n, err
	}
}

func between(least, most int) func(string) (int, error) {
	return func(text string) (int, error) {
		n, err := strconv.ParseInt(strings.TrimSpace(text), 0, 64)
		if err != nil || n < int64(least) || n > int64(most) {
			return 0, fmt.Errorf("give a whole number from %d to %d", least, most)
		}
		return int(n), nil
	}
}

const pathsUsage = "spray each QP to another xroce over `N` source ports"

var parsePaths = between(1, verbs.MaxPaths)

func congestionName(name string) (string, error) {
	_, err := congestion.Named(name)
	return name, err
}

func plotPath(path string) (string, error) { return path, chart.CheckPath(path) }

func inlineSize(text string) (int, error) {
	size, err := perf.ParseSize(text)
	if err == nil && size > verbs.MaxInline {
		return 0, fmt.Errorf("the device sends at most %d bytes inline", verbs.MaxInline)
	}
	return size, err
}
