package main

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"github.com/xroce/xroce/cmd/xroce/perf"
	"github.com/xroce/xroce/cmd/xroce/perf/chart"
	"github.com/xroce/xroce/verbs"
)

// perfLine is the command line of xroce perf, parsed.
type perfLine struct {
	perf.Options
	Interface, Plot string
}

func perfCommand() *cli.Command { return newPerfCommand(runPerf) }

func newPerfCommand(run func(*cli.Context, perfLine) error) *cli.Command {
	var line perfLine
	return &cli.Command{
		Name:      "perf",
		Usage:     "measure latency or bandwidth, against xroce or stock perftest",
		ArgsUsage: "TEST [SERVER]",
		Description: "TEST is write_lat, write_bw, read_lat, read_bw, send_lat, send_bw, atomic_lat or atomic_bw.\n" +
			"Start the server, which has no SERVER, and then the client with the same flags.",
		Flags: line.flags(),
		Action: func(c *cli.Context) error {
			if err := line.finish(c.Args()); err != nil {
				return usageError(c, err, false)
			}
			return run(c, line)
		},
	}
}

// finish adds the operands to the flags, and checks the whole.
func (line *perfLine) finish(args cli.Args) (err error) {
	switch {
	case !args.Present():
		return errors.New("name a test, such as write_bw")
	case args.Len() > 2:
		return fmt.Errorf("expected a test and at most one server, but got %q", args.Slice())
	case args.Len() == 2 && args.Get(1) == "":
		return errors.New("the server's name is empty")
	case line.Plot != "" && !line.AllSizes:
		return errors.New("--plot draws a sweep of sizes: add -a")
	}
	line.Server = args.Get(1)
	line.CM = line.CM || line.IWARP
	if line.Test, err = perf.ParseTest(args.First()); err != nil {
		return fmt.Errorf("the test %w", err)
	}
	return line.Check()
}

func runPerf(c *cli.Context, line perfLine) error {
	dev, err := verbs.Open(line.Interface, verbs.Options{IWARP: line.IWARP})
	if err != nil {
		return err
	}
	defer dev.Close()
	out := perf.Output{Results: c.App.Writer, Notes: c.App.ErrWriter}
	if term.IsTerminal(syscall.Stderr) {
		out.Progress = c.App.ErrWriter
	}
	if term.IsTerminal(syscall.Stdout) && line.Test.Latency && !line.AllSizes && !line.JSON {
		line.Histogram = true
	}
	results, err := perf.Run(c.Context, dev, line.Options, out)
	switch {
	case err != nil || line.Plot == "":
		return err
	case len(results) < 2:
		fmt.Fprintln(out.Notes, "--plot: only the client of this test has figures for every size")
		return nil
	}
	return chart.Save(line.Plot, results)
}
