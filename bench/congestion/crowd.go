package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
)

// crowd runs more of stock ib_write_bw than there are CPUs, on a plain veth pair.
func crowd(_ *lab, t *table) error {
	t.heading("Mode", "Pairs", "none", "delay", "Of none's")
	for _, mode := range []loader.Mode{loader.Auto, loader.Socket} {
		for _, pairs := range []int{1, 8} {
			none, noneErr := runCrowd(mode, "none", pairs)
			controlled, err := runCrowd(mode, "delay", pairs)
			if err := errors.Join(noneErr, err); err != nil {
				return err
			}
			t.row(mode.String(), strconv.Itoa(pairs), fmt.Sprintf("%.1f Gbit/s", none), fmt.Sprintf("%.1f Gbit/s", controlled), percent(controlled/none))
		}
	}
	return nil
}

func runCrowd(mode loader.Mode, algorithm string, pairs int) (total float64, err error) {
	pair, err := testenv.NewPair(testenv.Options{MTU: 1500})
	if err != nil {
		return 0, err
	}
	own := owner{pair}
	defer func() { err = errors.Join(err, own.close()) }()
	for _, host := range []*testenv.Host{pair.A, pair.B} {
		if err := own.attach(host, agent.Config{Mode: mode, Congestion: algorithm}); err != nil {
			return 0, err
		}
	}
	rates, failures := make([]float64, pairs), make([]error, pairs)
	var running sync.WaitGroup
	for i := range pairs {
		running.Go(func() { rates[i], failures[i] = writeBandwidth(pair.A, pair.B, 18515+i) })
	}
	running.Wait()
	for _, rate := range rates {
		total += rate
	}
	return total, errors.Join(failures...)
}

func awaitListener(ctx context.Context, host *testenv.Host, port int) {
	for ; ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
		if listeners, _ := host.Command(ctx, "ss", "-Hltn", "sport", "=", strconv.Itoa(port)).Output(); len(listeners) > 0 {
			return
		}
	}
}

// averageColumn finds the fourth figure of perftest's row.
var averageColumn = regexp.MustCompile(`(?m)^ *65536 +\S+ +\S+ +(\S+)`)

// writeBandwidth returns Gbit/s. flags are those of xroce run.
func writeBandwidth(to, from *testenv.Host, port int, flags ...string) (float64, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 20*time.Second)
	defer cancel()
	args := slices.Concat([]string{"run"}, flags, []string{"--", "ib_write_bw", "-F", "--report_gbits", "-D", "4", "-p", strconv.Itoa(port)})
	server := to.Command(ctx, *program, args...)
	if err := server.Start(); err != nil {
		return 0, err
	}
	awaitListener(ctx, to, port)
	output, err := from.Command(ctx, *program, append(args, to.IPv4.String())...).CombinedOutput()
	match := averageColumn.FindSubmatch(output)
	if err := errors.Join(err, server.Wait()); err != nil || match == nil {
		return 0, errors.Join(fmt.Errorf("ib_write_bw printed %q", output), err)
	}
	return strconv.ParseFloat(string(match[1]), 64)
}
