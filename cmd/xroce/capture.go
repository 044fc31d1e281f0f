package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"github.com/xroce/xroce/cmd/xroce/capture"
	"github.com/xroce/xroce/internal/roce/wire"
)

func captureCommand() *cli.Command {
	return &cli.Command{
		Name:      "capture",
		Usage:     "record a device's RoCE frames, which tcpdump cannot see, as pcapng",
		ArgsUsage: "IFACE",
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "write", Aliases: []string{"w"}, TakesFile: true, Usage: "write to `FILE`, or with - to standard output"},
			&cli.StringSliceFlag{Name: "qp", Usage: "keep only what local QP `NUMBER` sends and receives; repeat it for more"},
			&cli.Uint64Flag{Name: "count", Aliases: []string{"c"}, DefaultText: "until Ctrl-C", Usage: "stop after `N` frames"},
			&cli.UintFlag{Name: "snaplen", Aliases: []string{"s"}, DefaultText: "all", Usage: "keep the first `BYTES` of each frame"},
		},
		Action: runCapture,
	}
}

func captureOptions(c *cli.Context) (capture.Options, error) {
	options := capture.Options{Count: c.Uint64("count"), SnapLength: uint32(min(c.Uint("snaplen"), math.MaxUint16))}
	for _, text := range c.StringSlice("qp") {
		digits, base := strings.ToLower(strings.TrimSpace(text)), 10
		if hex, ok := strings.CutPrefix(digits, "0x"); ok {
			digits, base = hex, 16
		}
		qpn, err := strconv.ParseUint(digits, base, 24)
		if err != nil {
			return options, fmt.Errorf("%q is not a QP number; give it as `xroce qp` prints it, such as 0x004a1f", text)
		}
		options.QPs = append(options.QPs, wire.QPN(qpn))
	}
	switch path := c.String("write"); {
	case path == "":
		return options, usageError(c, errors.New("name a file with -w"), false)
	case path == "-" && term.IsTerminal(syscall.Stdout):
		return options, errors.New("a capture is not for a terminal; name a file, or pipe it to `xroce decode -`")
	}
	return options, nil
}

func runCapture(c *cli.Context) error {
	name, err := optionalInterface(c)
	if err != nil {
		return err
	}
	options, err := captureOptions(c)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(c.Context, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	// A second signal ends the process, should a full pipe hold up the first.
	context.AfterFunc(ctx, stop)

	running, err := capture.Start(name, options)
	if err != nil {
		return err
	}
	defer running.Close()
	file := os.Stdout
	if path := c.String("write"); path != "-" {
		// Only now, so that a refusal leaves an older capture alone.
		if file, err = createPrivate(path); err != nil {
			return err
		}
	}
	fmt.Fprintf(c.App.ErrWriter, "capturing on %s; Ctrl-C stops\n", printable(running.Interface))
	totals, err := running.Record(ctx, file)
	if err = errors.Join(err, file.Close()); err != nil {
		return fmt.Errorf("after %d frames: %w", totals.Written, err)
	}
	fmt.Fprintf(c.App.ErrWriter, "%d frames written, %d filtered out, %d missed\n", totals.Written, totals.Filtered, totals.Missed)
	return nil
}

// createPrivate keeps other users out, since frames hold payloads and R_Keys.
func createPrivate(path string) (*os.File, error) {
	const mode = 0o600
	file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, mode)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err == nil && info.Mode().IsRegular() {
		_ = file.Chmod(mode) // it may have existed; some file systems have no modes
	}
	return file, nil
}
