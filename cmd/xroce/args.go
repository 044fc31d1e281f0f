package main

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/urfave/cli/v2"
)

// flagsFirst rewrites a command line as getopt would read it, for a parser that
// stops at the first operand: flags may follow operands, and short flags may be
// run together with each other and with a value, as in -ab and -s64.
func flagsFirst(commands []*cli.Command, args []string) []string {
	command := &cli.Command{Subcommands: commands}
	line, rest := slices.Clone(args[:1]), args[1:]
	var operands []string
	for len(rest) > 0 {
		if command.SkipFlagParsing {
			return append(line, rest...)
		}
		arg := rest[0]
		rest = rest[1:]
		switch {
		case arg == "--":
			operands, rest = append(operands, rest...), nil
		case len(arg) > 1 && arg[0] == '-':
			flags, needsValue := splitFlag(command, arg)
			line = append(line, flags...)
			if needsValue && len(rest) == 0 {
				return line // the parser reports the missing value
			}
			if needsValue {
				line, rest = append(line, rest[0]), rest[1:]
			}
		case len(operands) == 0 && command.Command(arg) != nil:
			line, command = append(line, arg), command.Command(arg)
		default:
			operands = append(operands, arg)
		}
	}
	if len(operands) > 0 && strings.HasPrefix(operands[0], "-") {
		line = append(line, "--")
	}
	return append(line, operands...)
}

// splitFlag returns the flags that one argument stands for, and whether the
// next argument is the value of the last. What it does not know it leaves alone.
func splitFlag(command *cli.Command, arg string) (flags []string, needsValue bool) {
	name, _, hasValue := strings.Cut(strings.TrimLeft(arg, "-"), "=")
	if known, takesValue := findFlag(command, name); known || strings.HasPrefix(arg, "--") {
		return []string{arg}, takesValue && !hasValue
	}
	for i := 1; i < len(arg); i++ {
		letter, value := arg[i:i+1], arg[i+1:]
		known, takesValue := findFlag(command, letter)
		if !known {
			return []string{arg}, false
		}
		flags = append(flags, "-"+letter)
		if takesValue && value == "" {
			return flags, true
		}
		if takesValue {
			return append(flags, value), false
		}
	}
	return flags, false
}

func findFlag(command *cli.Command, name string) (known, takesValue bool) {
	for _, flag := range command.Flags {
		if slices.Contains(flag.Names(), name) {
			described, ok := flag.(cli.DocGenerationFlag)
			return true, ok && described.TakesValue()
		}
	}
	return false, false
}

// optionalInterface returns the command's only operand, or "" if it has none.
func optionalInterface(c *cli.Context) (string, error) {
	if c.NArg() > 1 {
		return "", usageError(c, fmt.Errorf("expected one interface, but got %q", c.Args().Slice()), false)
	}
	return c.Args().First(), nil
}

// requiredInterface returns the command's only operand.
func requiredInterface(c *cli.Context) (string, error) {
	if c.Args().First() == "" {
		return "", usageError(c, errors.New("name a network interface"), false)
	}
	return optionalInterface(c)
}
