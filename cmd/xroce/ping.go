package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"os/signal"
	"strings"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/cmd/xroce/perf"
	"github.com/xroce/xroce/cmd/xroce/ping"
	"github.com/xroce/xroce/cmd/xroce/rawport"
)

func pingCommand() *cli.Command {
	var local netip.Addr
	options := ping.Options{Count: 3, Interval: 200 * time.Millisecond}
	return &cli.Command{
		Name:      "ping",
		Usage:     "say whether RoCE gets to a host and back, with the round trip and the path MTU",
		ArgsUsage: "PEER",
		Flags: []cli.Flag{
			valueFlag("count c", &options.Count, between(1, math.MaxInt32), "send `N` probes (default: 3)"),
			valueFlag("interval i", &options.Interval, perf.ParseDuration, "send one every `SECONDS` (default: 0.2)"),
			valueFlag("mtu m", &options.MTU, perf.ParseMTU, "the path `MTU` that must get through (default: the largest that fits the link)"),
			localFlag(&local),
			jsonFlag(),
		},
		Action: func(c *cli.Context) error { return runPing(c, local, options) },
	}
}

func runPing(c *cli.Context, local netip.Addr, options ping.Options) error {
	ctx, stop := signal.NotifyContext(c.Context, os.Interrupt)
	defer stop()
	options.Progress = c.App.Writer
	if c.Bool("json") {
		options.Progress = io.Discard
	}
	var result ping.Result
	route, err := locatePeer(c, local)
	switch {
	case errors.Is(err, rawport.ErrNoRoute):
		result = ping.Result{Peer: c.Args().First(), Verdict: ping.NoRoute, Detail: strings.Replace(err.Error(), rawport.ErrNoRoute.Error(), "none leads", 1)}
	case err != nil:
		return err
	default:
		if result, err = ping.Run(ctx, route, options); err != nil {
			return err
		}
	}
	if c.Bool("json") {
		return cmp.Or(printJSON(c, &result), result.Err())
	}
	if result.Answered > 0 {
		mtu := result.Detail
		if result.MTU != 0 || result.Verdict != ping.OK {
			mtu = fmt.Sprint("path MTU ", result.MTU)
		}
		fmt.Fprintf(c.App.Writer, "%s by %s: %d of %d answered; round trip %v (%v to %v); %s\n", result.Peer, printable(result.Device),
			result.Answered, result.Sent, ping.Round(result.Median), ping.Round(result.Least), ping.Round(result.Most), mtu)
	}
	return result.Err()
}
