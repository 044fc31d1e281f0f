package main

import (
	"cmp"
	"fmt"
	"io"
	"strings"

	"github.com/urfave/cli/v2"
)

func completionCommand() *cli.Command {
	return &cli.Command{
		Name:  "completion",
		Usage: "print the script that completes xroce's commands in bash",
		Action: func(c *cli.Context) error {
			if shell := c.Args().First(); shell != "" && shell != "bash" {
				return fmt.Errorf("there is no completion for %q, only for bash", shell)
			}
			var cases strings.Builder
			writeCompletions(&cases, c.App.Name, &cli.Command{Subcommands: c.App.Commands})
			_, err := fmt.Fprintf(c.App.Writer, completionScript, &cases)
			return err
		},
	}
}

func manualCommand() *cli.Command {
	return &cli.Command{
		Name:   "manual",
		Usage:  "print the man page",
		Hidden: true,
		Action: func(c *cli.Context) error {
			app := newApp(commands()) // c.App has gained help commands
			app.UsageText = "xroce COMMAND [FLAGS] [OPERANDS]"
			app.Description = "xroce makes an Ethernet interface an RDMA device. The manual is in /usr/share/doc/xroce."
			for _, command := range app.Commands {
				command.UsageText = cmp.Or(command.UsageText, strings.TrimSpace("xroce "+command.Name+" "+command.ArgsUsage))
			}
			page, err := app.ToManWithSection(1)
			if err == nil {
				_, err = io.WriteString(c.App.Writer, page)
			}
			return err
		},
	}
}

// completionScript holds all that it needs. The CLI library's own would run the
// half-typed line, which after `xroce run` is someone else's command.
const completionScript = `_xroce_describe() {
	case $1 in
%s	*) return 1 ;;
	esac
}

_xroce() {
	local command=xroce word commands flags valued interfaces typed=${COMP_WORDS[COMP_CWORD]} choices
	for word in "${COMP_WORDS[@]:1:COMP_CWORD-1}"; do
		_xroce_describe "$command $word" && command+=" $word"
	done
	_xroce_describe "$command"
	word=${COMP_WORDS[COMP_CWORD - 1]}
	if [[ " $valued " == *" $word "* ]]; then
		choices=
	elif [[ $typed == -* ]]; then
		choices=$flags
	elif [[ $interfaces ]]; then
		choices=$(ls /sys/class/net)
	else
		choices=$commands
	fi
	COMPREPLY=()
	while read -r word; do
		[[ $word && $word == "$typed"* ]] && COMPREPLY+=("$word")
	done <<<"${choices// /$'\n'}"
	return 0
}
complete -o default -F _xroce xroce
`

// writeCompletions writes a case of _xroce_describe for a command, and for each below it.
func writeCompletions(w io.Writer, path string, command *cli.Command) {
	var names, flags, valued []string
	for _, sub := range command.VisibleCommands() {
		names = append(names, sub.Name)
		if sub.Name != "help" {
			writeCompletions(w, path+" "+sub.Name, sub)
		}
	}
	for _, flag := range command.VisibleFlags() {
		for _, name := range flag.Names() {
			_, takesValue := findFlag(command, name)
			typed := "--"[:min(len(name), 2)] + name
			if flags = append(flags, typed); takesValue {
				valued = append(valued, typed)
			}
		}
	}
	interfaces := ""
	if strings.Contains(command.ArgsUsage, "IFACE") {
		interfaces = "yes"
	}
	fmt.Fprintf(w, "\t'%s') commands='%s' flags='%s' valued='%s' interfaces=%s ;;\n",
		path, strings.Join(names, " "), strings.Join(flags, " "), strings.Join(valued, " "), interfaces)
}
