package main

import (
	"errors"
	"flag"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/cmd/libibverbs/sysfs"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ondemand"
	"github.com/xroce/xroce/internal/agent/protocol"
)

const (
	verbsLibrary = "libibverbs.so.1"
	// UCX takes every device to reach every host, and may prefer any. Those that nobody
	// has chosen by attaching them, such as the loopback's, do not.
	ucxDevicesVariable = "UCX_NET_DEVICES"
	// The statuses of a shell for a program that it cannot start, or find.
	statusCannotRun, statusNotFound = 126, 127
)

func runCommand() *cli.Command {
	return &cli.Command{
		Name:      "run",
		Usage:     "run an unmodified libibverbs or librdmacm program on xroce",
		ArgsUsage: "[--] PROGRAM [ARGUMENT...]",
		Description: "The program, and all that it starts, see each attached interface as the device xroce_IFACE.\n" +
			"With none attached, they see each interface that is up and has an address, and need no root.\n" +
			"Set " + sysfs.VerboseVariable + "=1 to be told why each failed call failed.",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "iwarp", Usage: "show each interface that is up as the iWARP device xiwarp_IFACE instead"},
			&cli.BoolFlag{Name: "no-crc", Usage: "with --iwarp, do not ask for MPA's CRC"},
			&cli.BoolFlag{Name: "standard", Usage: "keep xroce's extensions off the wire"},
			&cli.IntFlag{Name: "paths", Usage: pathsUsage, DefaultText: "the interface's"},
		},
		SkipFlagParsing: true, // those after the program's name are its own
		Action:          runProgram,
	}
}

// runProgram becomes the program, so signals and the exit status need no passing on.
func runProgram(c *cli.Context) error {
	flags := flag.NewFlagSet(c.Command.Name, flag.ContinueOnError)
	flags.SetOutput(io.Discard)
	iwarp, noCRC := flags.Bool("iwarp", false, ""), flags.Bool("no-crc", false, "")
	var defaults sysfs.QPDefaults
	flags.BoolVar(&defaults.Standard, "standard", false, "")
	flags.Var(&parsedValue[int]{into: &defaults.Paths, parse: parsePaths}, "paths", "")
	switch err := flags.Parse(c.Args().Slice()); {
	case errors.Is(err, flag.ErrHelp):
		cli.HelpPrinter(c.App.Writer, cli.CommandHelpTemplate, c.Command)
		return nil
	case err != nil:
		return usageError(c, fmt.Errorf("%w; the program's own flags come after its name", err), false)
	case defaults.Paths > 1 && (*iwarp || defaults.Standard):
		return usageError(c, errors.New("only xroce's extensions of RoCE can spray: leave out --paths, or --iwarp and --standard"), false)
	case *noCRC && !*iwarp:
		return usageError(c, errors.New("only iWARP can go without its CRC: add --iwarp, or leave out --no-crc"), false)
	}
	args := flags.Args()
	if len(args) == 0 {
		return usageError(c, errors.New("name a program, as in `xroce run -- ibv_devinfo`"), false)
	}
	program, err := exec.LookPath(args[0])
	if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
		return cli.Exit(fmt.Sprintf("there is no program %q; install it, or give its path", args[0]), statusNotFound)
	}
	if err != nil {
		return cli.Exit(err, statusCannotRun)
	}
	if err := errors.Join(chooseTransport(*iwarp, *noCRC), defaults.Export()); err != nil {
		return err
	}
	if err := prepareEnvironment(); err != nil {
		return err
	}
	if err := outOfReach(program); err != nil {
		fmt.Fprintln(c.App.ErrWriter, "xroce:", err)
	}
	return cli.Exit(fmt.Errorf("run %s: %w", program, syscall.Exec(program, args, os.Environ())), statusCannotRun)
}

func chooseTransport(iwarp, noCRC bool) error {
	switch {
	case noCRC:
		return os.Setenv(sysfs.IWARPVariable, sysfs.WithoutCRC)
	case iwarp:
		return os.Setenv(sysfs.IWARPVariable, sysfs.WithCRC)
	default:
		return os.Unsetenv(sysfs.IWARPVariable)
	}
}

func prepareEnvironment() error {
	interfaces, attached, err := usableInterfaces()
	if err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return fmt.Errorf("find this program's directory: %w", err)
	}
	dir, err := libraryDirectory(self)
	if err != nil {
		return err
	}
	tree, err := sysfs.Tree(interfaces)
	if err != nil {
		return fmt.Errorf("make the device's files: %w; set TMPDIR to another directory", err)
	}
	if _, chosen := os.LookupEnv(ucxDevicesVariable); !attached && !chosen {
		if err := os.Setenv(ucxDevicesVariable, sysfs.DeviceName(interfaces[0])+":1"); err != nil {
			return err
		}
	}
	// Preloading beats a program's own search path, and covers the C library's calls.
	preload := filepath.Join(dir, verbsLibrary)
	if strings.Contains(dir, " ") { // a separator in LD_PRELOAD, but not in LD_LIBRARY_PATH
		preload = verbsLibrary
	}
	return errors.Join(
		os.Setenv(sysfs.RootVariable, tree),
		os.Setenv(ondemand.ExecutableVariable, self),
		os.Setenv("LD_LIBRARY_PATH", joinList(dir, os.Getenv("LD_LIBRARY_PATH"))),
		// A sanitizer's runtime has to stay first.
		os.Setenv("LD_PRELOAD", joinList(os.Getenv("LD_PRELOAD"), preload)),
	)
}

// joinList adds no empty element, which the loader would take for the working directory.
func joinList(first, second string) string { return strings.Trim(first+":"+second, ":") }

// usableInterfaces returns those that are devices, if any of them lets this user in.
func usableInterfaces() (interfaces []string, attached bool, err error) {
	interfaces, attached, err = sysfs.Interfaces()
	if err == nil && len(interfaces) == 0 {
		err = ondemand.ErrNoDevice
	}
	if err != nil || !attached {
		return interfaces, attached, err
	}
	for _, iface := range interfaces {
		var session *client.Session
		if session, err = client.Dial(iface, protocol.AdminSession); err == nil {
			session.Close()
			break
		}
	}
	return interfaces, attached, err
}

// libraryDirectory looks where `make build` puts the library, and where a package does.
func libraryDirectory(self string) (string, error) {
	places := []string{filepath.Join(self, "../lib"), filepath.Join(self, "../../lib/xroce"), "/usr/lib/xroce"}
	for _, dir := range places {
		if _, err := os.Stat(filepath.Join(dir, "libxroce-core.so")); err != nil {
			continue
		}
		if strings.ContainsAny(dir, ":;$") {
			return "", fmt.Errorf("the dynamic loader cannot search %s; move xroce to a path with no ':', ';' or '$'", dir)
		}
		return dir, nil
	}
	return "", fmt.Errorf("xroce's libibverbs is in none of %s; run `make build` and use bin/xroce, or install the package", strings.Join(places, ", "))
}
