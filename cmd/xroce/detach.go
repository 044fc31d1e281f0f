package main

import (
	"errors"
	"fmt"
	"net"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/internal/control"
	"github.com/xroce/xroce/loader"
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
	iface, err := control.FindInterface(name)
	if err != nil {
		return err
	}
	session, err := control.Dial(iface.Name, control.AdminSession)
	if errors.Is(err, control.ErrNoAgent) {
		return removeLeftover(iface)
	}
	if err != nil {
		return err
	}
	defer session.Close()
	_, err = control.Call(session, control.Detach, control.DetachRequest{Force: force})
	return err
}

// removeLeftover cleans up after an agent that was killed.
func removeLeftover(iface *net.Interface) error {
	if err := loader.CheckPrivileges(); err != nil {
		return fmt.Errorf("detach from %s: %w", iface.Name, err)
	}
	claim, err := control.Listen(iface) // keeps a new agent from starting meanwhile
	if err != nil {
		return err
	}
	defer claim.Close()
	removed, err := loader.RemoveLeftover(iface.Index)
	if _, foreign := errors.AsType[*loader.ForeignProgramError](err); foreign || err == nil && !removed {
		return fmt.Errorf("xroce is not attached to %s; `xroce status` lists the devices", iface.Name)
	}
	return err
}
