package main

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"io"
	"maps"
	"math"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/wire"
)

const minTopDelay, maxTopDelay = 0.05, 3600.0

func topCommand() *cli.Command {
	return &cli.Command{
		Name:      "top",
		Usage:     "show the rates of a device and of its busiest QPs, live",
		ArgsUsage: "[IFACE]",
		Flags: []cli.Flag{
			&cli.Float64Flag{Name: "delay", Aliases: []string{"d"}, Value: 1, Usage: "measure over `SECONDS`"},
			&cli.UintFlag{Name: "iterations", Aliases: []string{"n"}, DefaultText: "until q or Ctrl-C", Usage: "stop after `N` updates"},
		},
		Action: runTop,
	}
}

func runTop(c *cli.Context) error {
	name, err := optionalInterface(c)
	if err != nil {
		return err
	}
	delay := c.Float64("delay")
	if !(delay >= minTopDelay && delay <= maxTopDelay) {
		return fmt.Errorf("--delay is %v; give from %v to %v seconds", delay, minTopDelay, maxTopDelay)
	}
	session, err := client.Dial(name, protocol.AdminSession)
	if err != nil {
		return err
	}
	defer session.Close()
	before, err := session.Snapshot()
	if err != nil {
		return err
	}

	ctx, stop := signal.NotifyContext(c.Context, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	show := func(page string) { fmt.Fprintln(c.App.Writer, page) }
	if term.IsTerminal(syscall.Stdout) && term.IsTerminal(syscall.Stdin) && c.Uint("iterations") == 0 {
		restore, err := takeTerminal(stop)
		if err != nil {
			return err
		}
		defer restore()
		show = redraw
		show(printable(before.Status.Interface) + ": measuring")
	}
	ticker := time.NewTicker(time.Duration(delay * float64(time.Second)))
	defer ticker.Stop()
	for n := uint(0); n == 0 || n != c.Uint("iterations"); n++ {
		select {
		case <-ctx.Done():
			return nil
		case <-ticker.C:
		}
		after, err := session.Snapshot()
		if err != nil {
			return err
		}
		show(interval{&before, &after}.page())
		before = after
	}
	return nil
}

// takeTerminal switches to the alternate screen, and calls quit on q or Ctrl-C.
func takeTerminal(quit context.CancelFunc) (restore func(), err error) {
	const (
		enter = "\x1b[?1049h\x1b[?25l\x1b[?7l" // no cursor, and long lines are cut
		leave = "\x1b[?7h\x1b[?25h\x1b[?1049l"
	)
	saved, err := term.MakeRaw(syscall.Stdin)
	if err != nil {
		return nil, fmt.Errorf("set up the terminal: %w", err)
	}
	fmt.Print(enter)
	go func() {
		defer quit()
		for key := []byte{0}; !bytes.ContainsAny(key, "qQ\x03\x04"); {
			if _, err := os.Stdin.Read(key); err != nil {
				return
			}
		}
	}()
	return func() {
		fmt.Print(leave)
		_ = term.Restore(syscall.Stdin, saved) // it fails only if the terminal has gone
	}, nil
}

func redraw(page string) {
	const home, clearLine, clearRest = "\x1b[H", "\x1b[K", "\x1b[J"
	lines := strings.Split(page, "\n")
	if _, height, err := term.GetSize(syscall.Stdout); err == nil && height > 0 {
		lines = lines[:min(len(lines), height)]
	}
	fmt.Print(home + strings.Join(lines, clearLine+"\r\n") + clearRest)
}

// An interval is the time between two snapshots of a device.
type interval struct{ before, after *client.Snapshot }

// rate allows for a QP that was reset, and so counts from 0 again.
func (in interval) rate(before, after uint64) float64 {
	if after < before {
		before = 0
	}
	return float64(after-before) / in.after.At.Sub(in.before.At).Seconds()
}

func (in interval) counterRate(name string) float64 {
	return in.rate(in.before.Counters[name], in.after.Counters[name])
}

func (in interval) page() string {
	var page strings.Builder
	status := &in.after.Status
	fmt.Fprintf(&page, "%s: %s mode, %d contexts, %d QPs, %s\n",
		printable(status.Interface), status.Mode, len(status.Contexts), len(in.after.QPs), in.after.At.Format(time.TimeOnly))
	for _, way := range []string{"tx", "rx"} {
		fmt.Fprintf(&page, "%s: %s, %s frames/s\n", way, bitRate(in.counterRate(way+"_bytes")), perSecond(in.counterRate(way+"_packets")))
	}
	fmt.Fprintf(&page, "trouble/s: %s\n\n", cmp.Or(strings.Join(in.trouble(), ", "), "none"))
	in.printQPs(&page)
	return page.String()
}

// trouble lists the counters of loss, refusal and congestion that have moved.
func (in interval) trouble() (moved []string) {
	for _, name := range slices.Sorted(maps.Keys(in.after.Counters)) {
		matters := slices.ContainsFunc([]string{"drop_", "nak", "rnr_", "cnp_", "ce_", "pause_", "retransmits", "ack_timeouts", "qp_errors"},
			func(prefix string) bool { return strings.HasPrefix(name, prefix) })
		if rate := in.counterRate(name); matters && rate > 0 {
			moved = append(moved, name+" "+perSecond(rate))
		}
	}
	return moved
}

func (in interval) printQPs(w io.Writer) {
	type row struct {
		*protocol.QPStatus
		sent, received, resends float64
	}
	earlier := map[wire.QPN]protocol.QPStatus{}
	for _, qp := range in.before.QPs {
		earlier[qp.QPN] = qp
	}
	rows := make([]row, len(in.after.QPs))
	for i := range rows {
		qp := &in.after.QPs[i]
		was := earlier[qp.QPN]
		rows[i] = row{qp, in.rate(was.SentBytes, qp.SentBytes), in.rate(was.ReceivedBytes, qp.ReceivedBytes), in.rate(was.Resends, qp.Resends)}
	}
	slices.SortStableFunc(rows, func(a, b row) int {
		return cmp.Or(cmp.Compare(b.sent+b.received, a.sent+a.received), cmp.Compare(b.Error+b.Waiting, a.Error+a.Waiting))
	})
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "PROCESS\tQP\tTYPE\tSTATE\tPEER\tSENDS\tRECEIVES\tRESENDS/S\tRTT\tNOTE")
	for _, r := range rows {
		fmt.Fprintf(table, "%s\t%#06x\t%s\t%s\t%s\t%s\t%s\t%s\t%s\t%s\n", describeHolder(&r.Holder), uint32(r.QPN), r.Type, r.State,
			describePeer(r.QPStatus), bitRate(r.sent), bitRate(r.received), perSecond(r.resends), describeRoundTrip(r.RoundTrip), describeTrouble(r.QPStatus))
	}
	_ = table.Flush() // w is in memory
}

func bitRate(bytesPerSecond float64) string {
	if bytesPerSecond < 1 {
		bytesPerSecond = 0
	}
	return humanize.SIWithDigits(8*bytesPerSecond, 2, "bit/s")
}

func perSecond(rate float64) string { return humanize.Commaf(math.Round(10*rate) / 10) }
