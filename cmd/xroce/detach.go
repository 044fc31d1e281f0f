package main

import (
	"errors"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/cmd/xroce/logfile"
	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
)

func detachCommand() *cli.Command {
	return &cli.Command{
		Name:      "detach",
		Usage:     "stop the device on an interface, and leave the interface as it was",
		ArgsUsage: "IFACE",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "force", Aliases: []string{"f"}, Usage: "detach even though programs have the device open"},
		},
		Action: func(c *cli.Context) error {
			name, err := requiredInterface(c)
			if err != nil {
				return err
			}
			return detach(name, c.Bool("force"))
		},
	}
}

func detach(name string, force bool) error {
	iface, err := client.FindInterface(name)
	if err != nil {
		return err
	}
	defer logfile.Sweep()
	if err := askToDetach(iface.Name, force); !errors.Is(err, client.ErrNoAgent) {
		return err
	}
	if err := agent.RemoveLeftover(iface, force); !errors.Is(err, client.ErrAttached) {
		return err
	}
	return askToDetach(iface.Name, force) // the agent has just been restarted
}

func askToDetach(name string, force bool) error {
	session, err := client.Dial(name, protocol.AdminSession)
	if err != nil {
		return err
	}
	defer session.Close()
	_, err = client.Call(session, protocol.Detach, protocol.DetachRequest{Force: force})
	return err
}
