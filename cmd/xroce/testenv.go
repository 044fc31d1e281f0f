package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"text/tabwriter"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/testenv"
)

func testenvCommand() *cli.Command {
	return &cli.Command{
		Name:  "testenv",
		Usage: "build or remove a network of namespaces to try xroce on",
		Subcommands: []*cli.Command{
			{
				Name:  "up",
				Usage: "build the test network, unless it exists",
				Flags: append([]cli.Flag{
					&cli.IntFlag{Name: "hosts", Value: 2, Usage: "two hosts share a veth pair; any other number, a bridge"},
					&cli.IntFlag{Name: "mtu", Value: testenv.DefaultMTU, Usage: "MTU of every link"},
					&cli.IntFlag{Name: "queues", Value: 1, Usage: "queues of every link"},
				}, switchFlags()...),
				Description: switchHelp,
				Before:      refuseOperands,
				Action:      testenvUp,
			},
			{
				Name: "stats", Usage: "print the counts of the test switch's ports",
				Flags: []cli.Flag{jsonFlag()}, Before: refuseOperands, Action: testenvStats,
			},
			{Name: "down", Usage: "remove the test network, if it exists", Before: refuseOperands, Action: testenvDown},
		},
	}
}

func refuseOperands(c *cli.Context) error {
	if c.Args().Present() {
		return usageError(c, fmt.Errorf("unexpected argument %q", c.Args().First()), false)
	}
	return nil
}

func testenvUp(c *cli.Context) error {
	hosts, err := buildTestenv(c)
	if errors.Is(err, testenv.ErrDifferent) {
		return fmt.Errorf("%w; remove it with `xroce testenv down`", err)
	}
	if err != nil {
		return err
	}
	if err := printHosts(c.App.Writer, hosts); err != nil {
		return err
	}
	printNextSteps(c.App.Writer, hosts)
	return nil
}

func buildTestenv(c *cli.Context) ([]testenv.NamedHost, error) {
	opts := testenv.Options{MTU: c.Int("mtu"), Queues: c.Int("queues")}
	if !wantsSwitch(c) {
		return testenv.Up(c.Int("hosts"), opts)
	}
	config, err := switchConfig(c)
	if err != nil {
		return nil, err
	}
	return testenv.UpSwitch(config, opts)
}

func printHosts(w io.Writer, hosts []testenv.NamedHost) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "NAMESPACE\tINTERFACE\tIPV4\tIPV6")
	for _, host := range hosts {
		ipv6 := "-"
		if host.IPv6.IsValid() {
			ipv6 = host.IPv6.String()
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", host.Name, host.Interface, host.IPv4, ipv6)
	}
	return table.Flush()
}

func printNextSteps(w io.Writer, hosts []testenv.NamedHost) {
	program := os.Args[0] // It may not be on the PATH.
	step := func(host testenv.NamedHost, args string) {
		fmt.Fprintf(w, "  ip netns exec %s %s %s\n", host.Name, program, args)
	}
	fmt.Fprintln(w, "\nNext, as root:")
	for _, host := range hosts {
		step(host, "attach "+host.Interface)
	}
	server, client := hosts[0], hosts[len(hosts)-1]
	step(server, "perf write_bw &")
	step(client, "perf write_bw "+server.IPv4.String())
	fmt.Fprintf(w, "  %s testenv down\n", program)
}

func testenvDown(c *cli.Context) error {
	found, err := testenv.Down()
	if err == nil && !found {
		fmt.Fprintln(c.App.Writer, "There is no test network.")
	}
	return err
}
