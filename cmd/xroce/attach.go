package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/urfave/cli/v2"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/xroce/metrics"
	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
)

const (
	// backgroundVariable marks the copy of this command that stays behind as the
	// agent. That copy reports on reportFD: readyReport, or why it failed.
	backgroundVariable = "XROCE_BACKGROUND_AGENT"
	reportFD           = 3
	readyReport        = "\x00"
)

func attachCommand() *cli.Command {
	return &cli.Command{
		Name:      "attach",
		Usage:     "make an interface a RoCEv2 device",
		ArgsUsage: "IFACE",
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "foreground", Usage: "run the agent in this process, and log to standard error"},
			&cli.StringFlag{Name: "group", Usage: "let members of group `NAME` open the device, besides root"},
			&cli.StringFlag{Name: "mode", Value: loader.Auto.String(), Usage: "run XDP in `MODE` auto, native or generic"},
			&cli.StringFlag{Name: "cc", Usage: "control congestion by `ALGORITHM` delay, dcqcn or none"},
			&cli.StringFlag{Name: "metrics", DefaultText: "off", Usage: "serve Prometheus metrics at `ADDRESS`, a host:port or a port of localhost"},
			&cli.StringSliceFlag{Name: "pkey", DefaultText: "0xffff", Usage: "add `PKEY` to the P_Key table; repeat it for more"},
			&cli.IntSliceFlag{Name: "zero-copy-queue", Usage: "send without copying on `QUEUE`, which must receive nothing; repeat it for more"},
			&cli.IntFlag{Name: "user-contexts", Value: agent.DefaultUserContexts, Usage: "allow each user `N` contexts"},
			&cli.IntFlag{Name: "user-memory", DefaultText: "half of RAM", Usage: "allow each user `MiB` for contexts and their device memory"},
		},
		Action: func(c *cli.Context) error {
			config, err := agentConfig(c)
			switch {
			case err != nil:
				return err
			case c.Bool("foreground"):
				config.Log = newLogger(c.App.ErrWriter)
				return runAgent(config, c.String("metrics"), func() {})
			case os.Getenv(backgroundVariable) != "":
				return runBackgroundAgent(config, c.String("metrics"))
			}
			return startBackgroundAgent()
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
	config.Group, config.ZeroCopyQueues = c.String("group"), c.IntSlice("zero-copy-queue")
	config.Congestion = strings.ToLower(c.String("cc"))
	config.UserContexts, config.UserMemory = c.Int("user-contexts"), c.Int("user-memory")<<20
	return config, nil
}

func newLogger(w io.Writer) *zap.Logger {
	encoder := zapcore.NewConsoleEncoder(zap.NewDevelopmentEncoderConfig())
	return zap.New(zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(w)), zap.InfoLevel))
}

// runAgent serves until the device is detached or a signal asks for that.
func runAgent(config agent.Config, metricsAddress string, ready func()) error {
	if metricsAddress != "" {
		ctx, cancel := context.WithCancel(context.Background())
		defer cancel()
		if err := metrics.Serve(ctx, metricsAddress, config.Interface, cmp.Or(config.Log, zap.NewNop())); err != nil {
			return err
		}
	}
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	a, err := agent.Start(config)
	if err != nil {
		return err
	}
	ready()
	select {
	case <-signals:
	case <-a.Done():
	}
	return a.Close()
}

func runBackgroundAgent(config agent.Config, metricsAddress string) error {
	// The device's goroutine keeps a processor while it sleeps, and the monitor is slow to take it back.
	runtime.GOMAXPROCS(max(runtime.GOMAXPROCS(0), 2))
	report := os.NewFile(reportFD, "report")
	err := runAgent(config, metricsAddress, func() {
		fmt.Fprint(report, readyReport)
		report.Close()
	})
	if err != nil {
		fmt.Fprint(report, err)
	}
	return err
}

const agentTimerSlack = 500 * time.Microsecond

// startBackgroundAgent runs this command again in a session of its own, and
// waits until that copy serves or has failed.
func startBackgroundAgent() error {
	program, err := os.Executable()
	if err != nil {
		return fmt.Errorf("find this program: %w; try --foreground", err)
	}
	reports, report, err := os.Pipe()
	if err != nil {
		return err
	}
	defer reports.Close()
	child := exec.Command(program, os.Args[1:]...)
	child.Env = append(os.Environ(), backgroundVariable+"=1")
	child.Dir = "/"
	child.ExtraFiles = []*os.File{report}
	child.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	// The child inherits this thread's slack. With the default, Go's monitor thread wakes
	// every 20 µs while the agent is busy, and costs it a fifth of its connection rate.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, uintptr(agentTimerSlack), 0, 0, 0) // cannot fail
	if err := errors.Join(child.Start(), report.Close()); err != nil {
		return fmt.Errorf("start the agent: %w; try --foreground", err)
	}
	text, err := io.ReadAll(reports)
	if err != nil || string(text) == readyReport {
		return err
	}
	if exit := child.Wait(); len(text) == 0 {
		return fmt.Errorf("the agent died while starting (%w); run it with --foreground to see why", exit)
	}
	return errors.New(string(text))
}
