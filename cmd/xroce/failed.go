package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/history"
	"github.com/xroce/xroce/internal/agent/protocol"
)

// listFailures asks the agents that run, and adds what those that were started on demand have left.
func listFailures(c *cli.Context) (all []protocol.QPFailure, _ error) {
	names, err := namedOrAllDevices(c)
	if err != nil {
		return nil, err
	}
	for _, name := range names {
		some, err := client.Ask(name, protocol.GetFailures)
		if err != nil && !errors.Is(err, client.ErrNoAgent) {
			return nil, err
		}
		all = append(all, some...)
	}
	kept, err := history.Load()
	if c.Args().Present() {
		kept = slices.DeleteFunc(kept, func(f protocol.QPFailure) bool { return f.Interface != strings.TrimPrefix(names[0], "xroce_") })
	}
	all = append(kept, all...)
	slices.SortStableFunc(all, func(a, b protocol.QPFailure) int { return a.Time.Compare(b.Time) })
	// One whose program has just exited may be in both.
	return slices.CompactFunc(all, func(a, b protocol.QPFailure) bool { return a.Time.Equal(b.Time) && a.QPN == b.QPN }), err
}

// showFailures is xroce qp --failed.
func showFailures(c *cli.Context) error {
	all, err := listFailures(c)
	if err != nil {
		return err
	}
	if !c.Bool("json") {
		return printFailures(c.App.Writer, all)
	}
	for i := range all {
		if err := printJSON(c, &all[i]); err != nil {
			return err
		}
	}
	return nil
}

func printFailures(w io.Writer, failures []protocol.QPFailure) error {
	if len(failures) == 0 {
		_, err := fmt.Fprintln(w, "no QP has failed")
		return err
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "TIME\tDEVICE\tPROCESS\tQP\tTYPE\tPEER\tCAUSE")
	for i := range failures {
		f := &failures[i]
		process := describeHolder(&f.Holder)
		if f.Exited {
			process += " (gone)"
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%#06x\t%s\t%s\t%s\n", f.Time.Local().Format(time.DateTime), printable(f.Interface), process,
			uint32(f.QPN), f.Type, describePeer(&protocol.QPStatus{Peer: f.Peer, PeerQPN: f.PeerQPN}), printable(f.Error))
	}
	return table.Flush()
}
