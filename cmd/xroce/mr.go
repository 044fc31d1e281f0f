package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
)

func mrCommand() *cli.Command {
	return &cli.Command{
		Name:      "mr",
		Usage:     "list memory regions and bound windows",
		ArgsUsage: "[IFACE]",
		Flags:     []cli.Flag{jsonFlag()},
		Action: func(c *cli.Context) error {
			names, err := namedOrAllDevices(c)
			if err != nil {
				return err
			}
			return showList(c, names, (*client.Session).MRs, printMRs)
		},
	}
}

func printMRs(w io.Writer, mrs []protocol.MRStatus) error {
	if len(mrs) == 0 {
		_, err := fmt.Fprintln(w, "no memory regions")
		return err
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "DEVICE\tPROCESS\tPD\tKIND\tKEY\tADDRESS\tBYTES\tMEMORY\tACCESS")
	for i := range mrs {
		mr := &mrs[i]
		key, address := "hidden", "hidden"
		if mr.Key != nil && mr.Address != nil {
			key, address = fmt.Sprintf("%#x", uint32(*mr.Key)), fmt.Sprintf("%#x", *mr.Address)
		}
		fmt.Fprintf(table, "%s\t%s\t%d\t%s\t%s\t%s\t%d\t%s\t%s\n", printable(mr.Interface), describeHolder(&mr.Holder),
			mr.PD, mr.Kind, key, address, mr.Length, mr.Memory, cmp.Or(strings.Join(mr.Access, ","), "local-read"))
	}
	return table.Flush()
}
