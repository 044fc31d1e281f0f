package main

import (
	"errors"
	"fmt"
	"math"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/internal/perf"
	"github.com/xroce/xroce/verbs"
)

func perfCommand() *cli.Command {
	return newPerfCommand(func(c *cli.Context, iface string, options perf.Options) error {
		dev, err := verbs.Open(iface, verbs.Options{})
		if err != nil {
			return err
		}
		defer dev.Close()
		_, err = perf.Run(c.Context, dev, options, perf.Output{Results: c.App.Writer, Notes: c.App.ErrWriter})
		return err
	})
}

// newPerfCommand returns a command that hands its parsed line to run.
func newPerfCommand(run func(c *cli.Context, iface string, options perf.Options) error) *cli.Command {
	var iface string
	var o perf.Options
	return &cli.Command{
		Name:      "perf",
		Usage:     "measure latency or bandwidth, against xroce or stock perftest",
		ArgsUsage: "TEST [SERVER]",
		Description: "TEST is write_lat, write_bw, read_lat, read_bw, send_lat, send_bw, atomic_lat or atomic_bw.\n" +
			"Start the server, which has no SERVER, and then the client with the same flags.",
		Flags: perfFlags(&iface, &o),
		Action: func(c *cli.Context) error {
			err := perfOperands(c.Args(), &o)
			if err == nil {
				err = o.Check()
			}
			if err != nil {
				return usageError(c, err, false)
			}
			return run(c, iface, o)
		},
	}
}

func perfOperands(args cli.Args, o *perf.Options) (err error) {
	switch {
	case !args.Present():
		return errors.New("name a test, such as write_bw")
	case args.Len() > 2:
		return fmt.Errorf("expected a test and at most one server, but got %q", args.Slice())
	case args.Len() == 2 && args.Get(1) == "":
		return errors.New("the server's name is empty")
	}
	o.Server = args.Get(1)
	if o.Test, err = perf.ParseTest(args.First()); err != nil {
		return fmt.Errorf("the test %w", err)
	}
	return nil
}

func perfFlags(iface *string, o *perf.Options) []cli.Flag {
	text := func(s string) (string, error) { return s, nil }
	return []cli.Flag{
		valueFlag("ib-dev d", iface, text, "use the device on `IFACE` (default: the only one)"),
		valueFlag("port p", &o.Port, between(1, math.MaxUint16), "listen on or connect to `PORT` (default: 18515)"),
		valueFlag("size s", &o.Size, optional(perf.ParseSize), "message `SIZE`, such as 8, 64K or 1MiB (default: 2 for latency, 64K for bandwidth)"),
		switchFlag("all a", &o.AllSizes, "run every power of two from 2 B to 8 MiB"),
		valueFlag("iters n", &o.Iterations, between(1, math.MaxInt32), "send `N` messages on each QP (default: 1000; 5000 for write_bw)"),
		valueFlag("duration D", &o.Duration, perf.ParseDuration, "run for `SECONDS` in place of a count"),
		valueFlag("mtu m", &o.MTU, perf.ParseMTU, "path `MTU`, from 256 to 4096 (default: the largest that fits both ends)"),
		valueFlag("connection c", &o.Connection, perf.ParseConnection, "`SERVICE`: RC, UC, UD or XRC (default: RC)"),
		valueFlag("qp q", &o.QPCount, between(1, verbs.MaxQPs), "use `N` QPs (default: 1)"),
		switchFlag("bidirectional b", &o.Bidirectional, "send both ways at once"),
		valueFlag("atomic_type atomic-type A", &o.Atomic, perf.ParseAtomicType, "`TYPE`: FETCH_AND_ADD or CMP_AND_SWAP (default: FETCH_AND_ADD)"),
		valueFlag("tx-depth t", &o.SendDepth, between(1, verbs.MaxQueueDepth), "send queue `DEPTH` (default: 128)"),
		valueFlag("rx-depth r", &o.RecvDepth, between(1, verbs.MaxQueueDepth), "receive queue `DEPTH` (default: 512; more for UC and UD)"),
		valueFlag("post_list post-list l", &o.PostList, between(1, verbs.MaxQueueDepth), "post `N` requests in each call (default: all that fit)"),
		valueFlag("cq-mod Q", &o.CQModeration, between(1, verbs.MaxQueueDepth), "signal one request in `N` (default: 100; 1 above 8K)"),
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
		valueFlag("memory", &o.Memory, perf.ParseMemory, "`KIND` of buffers: device or heap (default: device)"),
		switchFlag("verify", &o.Verify, "check every byte and every atomic's result"),
		switchFlag("report_gbits report-gbits report_gbit", &o.Gbits, "print Gbit/s in place of MiB/s"),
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

func inlineSize(text string) (int, error) {
	size, err := perf.ParseSize(text)
	if err == nil && size > verbs.MaxInline {
		return 0, fmt.Errorf("the device sends at most %d bytes inline", verbs.MaxInline)
	}
	return size, err
}
