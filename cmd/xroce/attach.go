package main

import (
	"context"
	"fmt"
	"io"
	"math"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"

	"github.com/urfave/cli/v2"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/xroce/xroce/cmd/xroce/metrics"
	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
)

func attachCommand() *cli.Command {
	return &cli.Command{
		Name:      "attach",
		Usage:     "make an interface a RoCEv2 device",
		ArgsUsage: "IFACE",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "foreground", Usage: "run the agent in this process, and log to standard error"},
			&cli.StringFlag{Name: "group", Usage: "let members of group `NAME` open the device, besides root"},
			&cli.StringFlag{Name: "mode", Value: loader.Auto.String(), Usage: "receive in `MODE` auto, native, tc, generic or socket, which needs no root"},
			&cli.StringFlag{Name: "cc", Usage: "control congestion by `ALGORITHM` delay, compete, dcqcn or none"},
			&cli.IntFlag{Name: "paths", Value: 1, Usage: pathsUsage},
			&cli.StringFlag{Name: "metrics", DefaultText: "off", Usage: "serve Prometheus metrics at `ADDRESS`, a host:port or a port of localhost"},
			&cli.StringSliceFlag{Name: "pkey", DefaultText: "0xffff", Usage: "add `PKEY` to the P_Key table; repeat it for more"},
			&cli.IntSliceFlag{Name: "zero-copy-queue", Usage: "send without copying on `QUEUE`, which must receive nothing; repeat it for more"},
			&cli.IntFlag{Name: "user-contexts", Value: agent.DefaultUserContexts, Usage: "allow each user `N` contexts"},
			&cli.IntFlag{Name: "user-memory", DefaultText: "half of RAM", Usage: "allow each user `MiB` for contexts and their device memory"},
		},
		Action: func(c *cli.Context) error {
			config, err := agentConfig(c)
			if err != nil {
				return err
			}
			if !c.Bool("foreground") {
				return attachInBackground(config, c.String("metrics"))
			}
			config.Log = newLogger(c.App.ErrWriter)
			return runAgent(config, c.String("metrics"), func(context.Context) {})
		},
	}
}

func agentConfig(c *cli.Context) (config agent.Config, err error) {
	if config.Interface, err = requiredInterface(c); err != nil {
		return config, err
	}
	if config.Mode, err = loader.ParseMode(strings.ToLower(c.String("mode"))); err != nil {
		return config, err
	}
	for _, text := range c.StringSlice("pkey") {
		pkey, err := strconv.ParseUint(text, 0, 16)
		if err != nil {
			return config, fmt.Errorf("%q is not a P_Key; give a 16-bit number such as 0x8001", text)
		}
		config.PKeys = append(config.PKeys, wire.PKey(pkey))
	}
	for _, limit := range []string{"user-contexts", "user-memory"} {
		if n := c.Int(limit); c.IsSet(limit) && (n < 1 || n > math.MaxInt32) {
			return config, fmt.Errorf("--%s is %d; give a number from 1 to %d", limit, n, math.MaxInt32)
		}
	}
	if config.Paths, err = parsePaths(strconv.Itoa(c.Int("paths"))); err != nil {
		return config, fmt.Errorf("--paths: %w", err)
	}
	config.Group, config.ZeroCopyQueues = c.String("group"), c.IntSlice("zero-copy-queue")
	config.Congestion = strings.ToLower(c.String("cc"))
	config.UserContexts, config.UserMemory = c.Int("user-contexts"), c.Int("user-memory")<<20
	return config, nil
}

func newLogger(w io.Writer) *zap.Logger {
	encoder := zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig())
	return zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(w)), zap.InfoLevel))
}

// stopSignals returns the signals that ask for a detach.
func stopSignals() <-chan os.Signal {
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	return signals
}

// runAgent serves until the device is detached or a signal asks for that. The
// context that ready gets lasts as long.
func runAgent(config agent.Config, metricsAddress string, ready func(context.Context)) error {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	if metricsAddress != "" {
		if err := metrics.Serve(ctx, metricsAddress, config.Interface, config.Log); err != nil {
			return err
		}
	}
	signals := stopSignals()
	a, err := agent.Start(config)
	if err != nil {
		return err
	}
	ready(ctx)
	select {
	case <-signals:
	case <-a.Done():
	}
	return a.Close()
}
