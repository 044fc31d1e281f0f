package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/netip"
	"os"
	"os/signal"
	"path"
	"path/filepath"
	"slices"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/cmd/xroce/conform"
	"github.com/xroce/xroce/cmd/xroce/perf"
	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/verbs"
)

const (
	rpingPort = 7174
	rpingSize = 64
)

// conformLine is the command line of xroce conform, parsed.
type conformLine struct {
	conform.Numbers
	tester             conform.Tester
	local              netip.Addr
	perftest, cm, list bool
	port               uint16
	size               int
	junit, captures    string
}

func conformCommand() *cli.Command {
	line := &conformLine{
		Numbers:  conform.Numbers{QPN: defaultQPN, MTU: defaultPathMTU},
		tester:   conform.Tester{Wait: 3 * time.Second, Silence: 300 * time.Millisecond},
		captures: "conform-failures",
	}
	return &cli.Command{
		Name:      "conform",
		Usage:     "test another device against the rules of the transport",
		ArgsUsage: "PEER",
		Description: "The cases overwrite the device's buffer, and make its QP fail.\n" +
			"A --reset command may have {psn}, {access}, {receives}, {receive-size}, {op}, {length} and {retries}.",
		Flags:  line.flags(),
		Action: line.run,
	}
}

func (line *conformLine) flags() []cli.Flag {
	return []cli.Flag{
		switchFlag("perftest", &line.perftest, "connect through a stock ib_write_bw, ib_read_bw or ib_atomic_bw server"),
		switchFlag("cm", &line.cm, "connect through the connection manager to a stock rping server"),
		valueFlag("port p", &line.port, numberIn[uint16](1, math.MaxUint16), "that server's `PORT` (default: 18515 or 7174)"),
		localFlag(&line.local),
		valueFlag("mtu m", &line.MTU, perf.ParseMTU, "path `MTU` (default: 1024)"),
		valueFlag("qpn", &line.QPN, parseQPN, "the tester's QP `NUMBER` (default: 0x11)"),
		valueFlag("peer-qpn", &line.PeerQPN, parseQPN, "the device's QP `NUMBER`"),
		valueFlag("psn", &line.PSN, parsePSN, "the first `PSN` that the tester sends (default: 0)"),
		valueFlag("peer-psn", &line.PeerPSN, parsePSN, "the first `PSN` that the device sends (default: 0)"),
		valueFlag("peer-address", &line.Buffer.Addr, parseUint64, "the `ADDRESS` of the device's buffer (default: 0)"),
		valueFlag("peer-rkey", &line.Buffer.Key, parseKey, "its R_`KEY` (default: 0)"),
		valueFlag("peer-size", &line.size, perf.ParseSize, "its exact `SIZE`; with --cm, rping's -S (default: no buffer; 64)"),
		valueFlag("peer-access", &line.Access, parseAccess, "its `RIGHTS`: any of write,read,atomic (default: all; with --perftest, write)"),
		switchFlag("peer-receives", &line.Receives, "the device keeps receives of 4 packets or more posted"),
		valueFlag("reset", &line.Reset, anyText, "run `COMMAND` before each case, to give the device a new QP"),
		&cli.StringSliceFlag{Name: "case", Usage: "run only the cases that match `PATTERN`, such as 'gap-*'"},
		switchFlag("list", &line.list, "list the cases and their rules, and run none"),
		valueFlag("wait", &line.tester.Wait, perf.ParseDuration, "give an answer `SECONDS` to come (default: 3)"),
		valueFlag("silence", &line.tester.Silence, perf.ParseDuration, "take `SECONDS` without one for none (default: 0.3)"),
		jsonFlag(),
		valueFlag("junit", &line.junit, anyText, "also write the results to `FILE`, as JUnit's XML"),
		valueFlag("captures", &line.captures, anyText, "write the packets of each failure to `DIRECTORY` (default: conform-failures)"),
	}
}

func selectCases(patterns []string) ([]conform.Case, error) {
	all := conform.Cases()
	matches := func(pattern string, c conform.Case) bool {
		matched, _ := path.Match(pattern, c.Name) // a bad pattern matches nothing
		return matched
	}
	for _, pattern := range patterns {
		if !slices.ContainsFunc(all, func(c conform.Case) bool { return matches(pattern, c) }) {
			return nil, fmt.Errorf("no case matches %q; see `xroce conform --list`", pattern)
		}
	}
	return slices.DeleteFunc(all, func(c conform.Case) bool {
		return len(patterns) > 0 && !slices.ContainsFunc(patterns, func(pattern string) bool { return matches(pattern, c) })
	}), nil
}

// finish fills in what depends on several flags.
func (line *conformLine) finish(c *cli.Context) error {
	numbers := []string{"peer-qpn", "psn", "peer-psn", "peer-address", "peer-rkey", "peer-receives", "reset"}
	if !c.IsSet("peer-access") {
		line.Access = map[bool]verbs.Access{false: allRemote, true: verbs.RemoteWrite}[line.perftest]
	}
	line.Buffer.Len = uint64(line.size)
	switch i := slices.IndexFunc(numbers, c.IsSet); {
	case line.perftest && line.cm:
		return errors.New("give --perftest or --cm, and not both")
	case (line.perftest || line.cm) && i >= 0:
		return fmt.Errorf("--%s is for a device that is reached by numbers, with neither --perftest nor --cm", numbers[i])
	case line.perftest && conform.PerftestServers[line.Access] == "":
		return errors.New("a perftest server grants one right: give --peer-access write, read or atomic")
	case !line.perftest && !line.cm && !c.IsSet("peer-qpn"):
		return errors.New("give --perftest, --cm, or the device's QP number with --peer-qpn")
	}
	return nil
}

func (line *conformLine) run(c *cli.Context) (err error) {
	cases, err := selectCases(c.StringSlice("case"))
	if err != nil {
		return err
	}
	if line.list {
		for _, each := range cases {
			fmt.Fprintf(c.App.Writer, "%-24s  %s\n", each.Name, each.Rule)
		}
		return nil
	}
	if err := line.finish(c); err != nil {
		return usageError(c, err, false)
	}
	route, err := locatePeer(c, line.local)
	if err != nil {
		return err
	}
	if err := route.CheckMTU(line.MTU); err != nil {
		return err
	}
	var files outputs
	defer files.close(&err)
	junit := files.create(line.junit, &err)
	if err != nil {
		return err
	}
	results, err := line.test(c, route, cases)
	if junit != nil {
		err = errors.Join(err, conform.WriteJUnit(junit, results))
	}
	if err != nil {
		return err
	}
	return summarize(c, results)
}

func (line *conformLine) test(c *cli.Context, route rawport.Route, cases []conform.Case) (_ []conform.Result, err error) {
	switch {
	case line.perftest:
		line.tester.Setup = &conform.Perftest{Route: route, Port: cmp.Or(line.port, perf.DefaultPort), QPN: line.QPN, MTU: line.MTU, Access: line.Access}
	case line.cm:
		rping := &conform.Rping{Route: route, Port: cmp.Or(line.port, rpingPort), MTU: line.MTU, Size: cmp.Or(line.size, rpingSize)}
		defer rping.Close()
		if err := rping.Open(); err != nil {
			return nil, err
		}
		if route, err = locatePeer(c, line.local); err != nil { // It has an agent now.
			return nil, err
		}
		line.tester.Setup = rping
	default:
		line.tester.Setup = &line.Numbers
	}
	link, err := conform.OpenLink(route, line.QPN)
	if err != nil {
		return nil, err
	}
	defer link.Close()
	line.tester.Link = link
	defer line.tester.Close()
	ctx, stop := signal.NotifyContext(c.Context, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	defer stop()
	return line.runCases(ctx, c, cases)
}

func (line *conformLine) runCases(ctx context.Context, c *cli.Context, cases []conform.Case) (results []conform.Result, _ error) {
	for i := range cases {
		result, err := line.tester.Run(ctx, &cases[i])
		if err != nil {
			return results, fmt.Errorf("at %s: %w", cases[i].Name, cmp.Or(context.Cause(ctx), err))
		}
		if result.Verdict == conform.Fail {
			if err := line.saveCapture(&result); err != nil { // the verdict still counts
				fmt.Fprintf(c.App.ErrWriter, "no capture of %s: %v; name another directory with --captures\n", result.Case, err)
			}
		}
		results = append(results, result)
		if c.Bool("json") {
			err = printJSON(c, &result)
		} else {
			_, err = fmt.Fprintln(c.App.Writer, result.Row())
		}
		if err != nil {
			return results, err
		}
	}
	return results, nil
}

func (line *conformLine) saveCapture(result *conform.Result) error {
	if err := os.MkdirAll(line.captures, 0o755); err != nil {
		return err
	}
	file, err := createPrivate(filepath.Join(line.captures, result.Case+".pcap"))
	if err != nil {
		return err
	}
	if err := errors.Join(result.WriteFrames(file), file.Close()); err != nil {
		return err
	}
	result.Capture = file.Name()
	return nil
}

func summarize(c *cli.Context, results []conform.Result) error {
	passed, failed := conform.Count(results, conform.Pass), conform.Count(results, conform.Fail)
	summary := fmt.Sprintf("%d passed, %d failed, %d skipped", passed, failed, conform.Count(results, conform.Skip))
	if failed > 0 || passed == 0 {
		return errors.New(summary)
	}
	if !c.Bool("json") {
		fmt.Fprintln(c.App.Writer, summary)
	}
	return nil
}
