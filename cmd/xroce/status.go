package main

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/loader"
)

func statusCommand() *cli.Command {
	return &cli.Command{
		Name:      "status",
		Usage:     "show a device's mode, addresses and contexts, or those of every device",
		ArgsUsage: "[IFACE]",
		Flags:     []cli.Flag{jsonFlag()},
		Action:    showStatus,
	}
}

func showStatus(c *cli.Context) error {
	names, overTCP, err := inspected(c)
	if err != nil {
		return err
	}
	for i, name := range names {
		status, err := client.Ask(name, protocol.GetStatus)
		if err != nil {
			return err
		}
		if c.Bool("json") {
			err = printJSON(c, status)
		} else {
			if i > 0 {
				fmt.Fprintln(c.App.Writer)
			}
			err = printStatus(c.App.Writer, &status)
		}
		if err != nil {
			return err
		}
	}
	for i, device := range overTCP {
		if len(names)+i > 0 && !c.Bool("json") {
			fmt.Fprintln(c.App.Writer)
		}
		if err := device.showStatus(c); err != nil {
			return err
		}
	}
	return nil
}

// startStatus prints a device's heading, and returns the table for its rows.
func startStatus(w io.Writer, name string, up bool, mac string) (table *tabwriter.Writer, row func(label, text string)) {
	state := "down"
	if up {
		state = "up"
	}
	fmt.Fprintf(w, "%s: %s, %s\n", printable(name), state, mac)
	table = tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	return table, func(label, text string) { fmt.Fprintf(table, "  %s\t%s\n", label, printable(text)) }
}

func printStatus(w io.Writer, s *protocol.Status) error {
	table, row := startStatus(w, s.Interface, s.Up, s.MAC)
	row("mode", s.Mode+": "+s.ModeReason)
	row("MTU", describeMTU(s))
	row("cc", s.Congestion)
	if s.Paths > 1 {
		row("paths", strconv.Itoa(s.Paths))
	}
	if s.PortError != "" {
		row("port", s.PortError)
	}
	users := "root"
	if s.Mode == loader.Socket.String() {
		users = "its own user"
	}
	if s.OnDemand {
		users += ", until the last program ends"
	}
	if s.Group != "" {
		users += " and group " + s.Group
	}
	row("agent", fmt.Sprintf("pid %d, serving %s", s.AgentPID, users))
	if s.Log != "" {
		row("log", s.Log)
	}
	pkeys := make([]string, len(s.PKeys))
	for i, pkey := range s.PKeys {
		pkeys[i] = fmt.Sprintf("%#04x", uint16(pkey))
	}
	row("P_Keys", strings.Join(pkeys, " "))
	for _, a := range s.Addresses {
		text := a.Address.String()
		if a.VLAN != 0 {
			text += fmt.Sprintf(" on VLAN %d", a.VLAN)
		}
		row(fmt.Sprint("GID ", a.GID), text)
	}
	if len(s.Addresses) == 0 {
		row("GIDs", "none; give the interface an address with `ip address add`")
	}
	for _, c := range s.Contexts {
		row(fmt.Sprint("context ", c.Slot), fmt.Sprintf("%s (pid %d, uid %d), %d MiB of device memory, sends by %s",
			c.Command, c.PID, c.UID, c.DeviceMemory>>20, describeTransmit(&c)))
	}
	if len(s.Contexts) == 0 {
		row("contexts", "none")
	}
	return table.Flush()
}

func describeMTU(s *protocol.Status) string {
	if s.PathMTU == 0 {
		return fmt.Sprintf("link %d, too small for RoCE; raise it with `ip link set`", s.LinkMTU)
	}
	return fmt.Sprintf("link %d, path up to %d", s.LinkMTU, s.PathMTU)
}

func describeTransmit(c *protocol.ContextStatus) string {
	switch {
	case c.Transmit == protocol.UDPSocket:
		return "UDP socket"
	case c.Queue == nil:
		return "packet socket"
	case c.Transmit == protocol.XSKZeroCopy:
		return fmt.Sprintf("AF_XDP on queue %d, zero-copy", *c.Queue)
	}
	return fmt.Sprintf("AF_XDP on queue %d, copy mode", *c.Queue)
}
