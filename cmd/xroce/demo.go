package main

import (
	"fmt"
	"os/signal"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/cmd/xroce/demo"
)

func demoCommand() *cli.Command {
	return &cli.Command{
		Name:      "demo",
		Usage:     "move verified data, print figures, and remove everything; as root, between two namespaces",
		ArgsUsage: " ",
		Action: func(c *cli.Context) error {
			if c.Args().Present() {
				return usageError(c, fmt.Errorf("the demo makes its own interfaces and takes no %q", c.Args().First()), false)
			}
			ctx, stop := signal.NotifyContext(c.Context, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP)
			defer stop()
			err := demo.Run(ctx, c.App.Writer)
			if err != nil && ctx.Err() != nil {
				return cli.Exit("the demo was interrupted", 130)
			}
			return err
		},
	}
}
