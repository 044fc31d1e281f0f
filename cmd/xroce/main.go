// Command xroce turns a network interface into a RoCEv2 device, and measures
// and inspects it.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v2"
)

func commands() []*cli.Command {
	return []*cli.Command{
		demoCommand(),
		attachCommand(),
		detachCommand(),
		perfCommand(),
		pingCommand(),
		peerCommand(),
		conformCommand(),
		runCommand(),
		statusCommand(),
		statsCommand(),
		qpCommand(),
		mrCommand(),
		topCommand(),
		doctorCommand(),
		captureCommand(),
		decodeCommand(),
		testenvCommand(),
		completionCommand(),
		manualCommand(),
	}
}

func main() {
	app := newApp(commands())
	err := app.RunContext(context.Background(), flagsFirst(app.Commands, os.Args))
	if err == nil {
		return
	}
	if message := err.Error(); message != "" {
		fmt.Fprintln(os.Stderr, "xroce:", printable(strings.ReplaceAll(message, "\n", "; ")))
	}
	if coder, ok := errors.AsType[cli.ExitCoder](err); ok && coder.ExitCode() > 0 {
		os.Exit(coder.ExitCode())
	}
	os.Exit(1)
}

func newApp(commands []*cli.Command) *cli.App {
	shortenUsageErrors(commands)
	return &cli.App{
		Name:                 "xroce",
		Usage:                "RoCEv2 on any network interface, through XDP and AF_XDP",
		Commands:             commands,
		EnableBashCompletion: true,
		Action:               needCommand,
		OnUsageError:         usageError,
		ExitErrHandler:       func(*cli.Context, error) {}, // main reports every error
	}
}

// shortenUsageErrors replaces the page of help that follows a mistake with one line.
func shortenUsageErrors(commands []*cli.Command) {
	for _, command := range commands {
		command.OnUsageError = usageError
		if len(command.Subcommands) == 0 {
			command.HideHelpCommand = true // "h" and "help" are valid names of interfaces and hosts
		} else if command.Action == nil {
			command.Action = needCommand
		}
		shortenUsageErrors(command.Subcommands)
	}
}

func usageError(c *cli.Context, err error, _ bool) error {
	return fmt.Errorf("%w; see `%s --help`", err, c.Command.HelpName)
}

// needCommand is the action of a command that only groups others.
func needCommand(c *cli.Context) error {
	if c.Args().Present() {
		return usageError(c, fmt.Errorf("unknown command %q", c.Args().First()), false)
	}
	if c.Command.Name == c.App.Name {
		return cli.ShowAppHelp(c)
	}
	return cli.ShowSubcommandHelp(c)
}
