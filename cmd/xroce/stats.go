package main

import (
	"fmt"
	"maps"
	"slices"
	"text/tabwriter"

	"github.com/urfave/cli/v2"
)

func statsCommand() *cli.Command {
	return &cli.Command{
		Name:      "stats",
		Usage:     "print a device's counters",
		ArgsUsage: "[IFACE]",
		Flags:     []cli.Flag{jsonFlag()},
		Action: func(c *cli.Context) error {
			counters, err := inspectedCounters(c)
			if err != nil {
				return err
			}
			if c.Bool("json") {
				return printJSON(c, counters)
			}
			table := tabwriter.NewWriter(c.App.Writer, 0, 0, 2, ' ', 0)
			for _, name := range slices.Sorted(maps.Keys(counters)) {
				fmt.Fprintf(table, "%s\t%d\n", name, counters[name])
			}
			return table.Flush()
		},
	}
}
