package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/verbs"
)

func qpCommand() *cli.Command {
	return &cli.Command{
		Name:      "qp",
		Usage:     "list queue pairs, with what holds each up or why it failed",
		ArgsUsage: "[IFACE]",
		Flags:     []cli.Flag{jsonFlag(), &cli.BoolFlag{Name: "failed", Usage: "list the last failures, also those of programs that have exited"}},
		Action: func(c *cli.Context) error {
			if c.Bool("failed") {
				return showFailures(c)
			}
			return showQPs(c)
		},
	}
}

func showQPs(c *cli.Context) error {
	names, overTCP, err := inspected(c)
	if err == nil && len(names) > 0 {
		err = showList(c, names, (*client.Session).QPs, printQPs)
	}
	if err == nil && len(overTCP) > 0 {
		err = showIWARPQPs(c, overTCP)
	}
	return err
}

// showList prints the QPs or MRs of some devices.
func showList[T protocol.QPStatus | protocol.MRStatus](c *cli.Context, names []string,
	list func(*client.Session, *protocol.Status) ([]T, error), printText func(io.Writer, []T) error,
) error {
	var all []T
	for _, name := range names {
		some, err := listDevice(name, list)
		if err != nil {
			return err
		}
		all = append(all, some...)
	}
	if !c.Bool("json") {
		return printText(c.App.Writer, all)
	}
	for i := range all {
		if err := printJSON(c, &all[i]); err != nil {
			return err
		}
	}
	return nil
}

func listDevice[T protocol.QPStatus | protocol.MRStatus](name string, list func(*client.Session, *protocol.Status) ([]T, error)) ([]T, error) {
	session, err := client.Dial(name, protocol.AdminSession)
	if err != nil {
		return nil, err
	}
	defer session.Close()
	status, err := client.Call(session, protocol.GetStatus, ipc.None{})
	if err != nil {
		return nil, err
	}
	return list(session, &status)
}

// namedOrAllDevices returns the command's operand, or else every device. With no
// device it returns "", and asking for that says how to make one.
func namedOrAllDevices(c *cli.Context) ([]string, error) {
	name, err := optionalInterface(c)
	if name != "" || err != nil {
		return []string{name}, err
	}
	names, err := client.List()
	if len(names) == 0 {
		names = []string{""}
	}
	return names, err
}

func printQPs(w io.Writer, qps []protocol.QPStatus) error {
	if len(qps) == 0 {
		_, err := fmt.Fprintln(w, "no QPs")
		return err
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "DEVICE\tPROCESS\tQP\tTYPE\tSTATE\tPEER\tMTU\tNEXT PSN\tUNACKED\tEXPECTS\tRATE\tRTT\tRESENDS\tNOTE")
	for i := range qps {
		qp := &qps[i]
		mtu, rate := "-", "unpaced"
		if qp.MTU != 0 {
			mtu = fmt.Sprint(qp.MTU)
		}
		if qp.Rate != 0 {
			rate = verbs.Rate(qp.Rate).String()
		}
		fmt.Fprintf(table, "%s\t%s\t%#06x\t%s\t%s\t%s\t%s\t%d\t%d\t%d\t%s\t%s\t%d\t%s\n",
			printable(qp.Interface), describeHolder(&qp.Holder), uint32(qp.QPN), qp.Type, qp.State, describePeer(qp), mtu,
			qp.NextPSN, qp.UnackedPSN, qp.ExpectedPSN, rate, describeRoundTrip(qp.RoundTrip), qp.Resends, describeTrouble(qp))
	}
	return table.Flush()
}

func describeHolder(h *protocol.Holder) string {
	return fmt.Sprintf("%s[%d]", printable(h.Command), h.PID)
}

func describePeer(qp *protocol.QPStatus) string {
	if !qp.Peer.IsValid() {
		return "-"
	}
	return fmt.Sprintf("%s %#06x", qp.Peer, uint32(qp.PeerQPN))
}

func describeRoundTrip(d time.Duration) string {
	if d == 0 {
		return "-"
	}
	return strings.Replace(d.Round(100*time.Nanosecond).String(), "µ", "u", 1)
}

func describeTrouble(qp *protocol.QPStatus) string {
	return printable(cmp.Or(qp.Error, qp.Waiting, "-"))
}
