package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"strconv"
	"time"

	"github.com/xroce/xroce/cmd/xroce/perf"
	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/verbs/congestion"
)

const routeCount, routeRate, sprayPaths = 4, 100 * congestion.Mbps, 32

func routes(_ *lab, t *table) error {
	t.heading("Routes", "Mode", "One TCP flow", "One path", fmt.Sprint(sprayPaths, " paths"), "Resent", "Dropped for a lock")
	for _, c := range []struct {
		name string
		mode loader.Mode
		run  func(loader.Mode) ([]string, error)
	}{
		{"Four", loader.Auto, ecmp(false)}, {"Four", loader.Socket, ecmp(false)},
		{"One of them dead, both ways", loader.Auto, ecmp(true)}, {"One of them dead, both ways", loader.Socket, ecmp(true)},
		{"Two of them 2 ms longer", loader.Auto, unequal},
	} {
		cells, err := c.run(c.mode)
		if err != nil {
			return fmt.Errorf("%s, %v: %w", c.name, c.mode, err)
		}
		t.row(append([]string{c.name, c.mode.String()}, cells...)...)
	}
	return nil
}

func ecmp(oneDead bool) func(loader.Mode) ([]string, error) {
	return func(mode loader.Mode) (_ []string, err error) {
		r, err := testenv.NewRouted(routeCount, testenv.Options{MTU: 1500})
		if err != nil {
			return nil, err
		}
		defer func() { err = errors.Join(err, r.Close()) }()
		for _, router := range r.Routers {
			for _, link := range r.Routes {
				err = errors.Join(err, command(router, "tc qdisc add dev %s root tbf rate %d burst 8k limit 250k", link, uint64(routeRate)))
			}
			if oneDead { // TCP, as perf's own connection is, gets through.
				err = errors.Join(err, command(router, "nft add table inet t ; add chain inet t c { type filter hook forward priority 0 ; } ; "+
					"add rule inet t c oifname %s meta l4proto udp drop", r.Routes[0]))
			}
		}
		for _, host := range r.Hosts {
			err = errors.Join(err, host.Command(context.Background(), "sh", "-c", "echo 3 > /sys/class/net/"+host.Interface+"/queues/rx-0/rps_cpus").Run())
		}
		if err != nil {
			return nil, err
		}
		return acrossRoutes(r.A, r.B, mode)
	}
}

func unequal(mode loader.Mode) (_ []string, err error) {
	port := fabric.Port{Routes: make([]fabric.Route, routeCount)}
	for i := range port.Routes {
		port.Routes[i] = fabric.Route{Rate: routeRate, Delay: time.Duration(i%2) * time.Millisecond}
	}
	s, err := testenv.NewSwitch(testenv.SwitchConfig{Ports: []fabric.Port{port, port}}, testenv.Options{MTU: 1500})
	if err != nil {
		return nil, err
	}
	defer func() { err = errors.Join(err, s.Close()) }()
	return acrossRoutes(s.Hosts[0], s.Hosts[1], mode)
}

// acrossRoutes returns a row's figures.
func acrossRoutes(from, to *testenv.Host, mode loader.Mode) (_ []string, err error) {
	in, out, err := connectTCP(from, to, "cubic")
	if err != nil {
		return nil, err
	}
	tcp, err := measureTCP(in, out, 200*time.Millisecond, time.Second)
	if err := errors.Join(err, out.Close(), in.Close()); err != nil {
		return nil, err
	}
	var agents owner
	defer func() { err = errors.Join(err, agents.close()) }()
	if err := errors.Join(agents.attach(from, agent.Config{Mode: mode}), agents.attach(to, agent.Config{Mode: mode})); err != nil {
		return nil, err
	}
	one, oneErr := verifiedWrites(from, to, 1)
	before, beforeErr := agents[0].(*agent.Agent).Counters()
	many, manyErr := verifiedWrites(from, to, sprayPaths)
	sender, senderErr := agents[0].(*agent.Agent).Counters()
	receiver, receiverErr := agents[1].(*agent.Agent).Counters()
	resent := float64(sender["retransmits"]-before["retransmits"]) / float64(sender["tx_packets"]-before["tx_packets"])
	return []string{
		tcp.String(), one.String(), many.String(), fmt.Sprintf("%.2f%%", 100*resent), fmt.Sprint(sender["drop_lock_busy"] + receiver["drop_lock_busy"]),
	}, errors.Join(oneErr, beforeErr, manyErr, senderErr, receiverErr)
}

func verifiedWrites(from, to *testenv.Host, paths int) (congestion.Rate, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	args := []string{"perf", "write_bw", "--json", "--verify", "-e", "-D", "3", "--paths", strconv.Itoa(paths)}
	server := to.Command(ctx, *program, args...)
	if err := server.Start(); err != nil {
		return 0, err
	}
	awaitListener(ctx, to, 18515)
	client := from.Command(ctx, *program, append(args, to.IPv4.String())...)
	client.Stderr = os.Stderr
	output, err := client.Output()
	var result perf.Result
	if err := errors.Join(err, server.Wait(), json.Unmarshal(output, &result)); err != nil {
		return 0, fmt.Errorf("xroce perf: %w", err)
	}
	return congestion.Rate(result.Gbits * float64(congestion.Gbps)), nil
}

// stock shows what a program gains from extensions that it knows nothing of.
func stock(_ *lab, t *table) error {
	t.heading("Mode", "Wire", "No loss", "1% loss", "Kept")
	for _, mode := range []loader.Mode{loader.Auto, loader.Socket} {
		for _, wire := range [][]string{{"Default"}, {"`--standard`", "--standard"}} {
			whole, wholeErr := lossyStock(mode, 0, wire[1:])
			lossy, err := lossyStock(mode, 0.01, wire[1:])
			if err := errors.Join(wholeErr, err); err != nil {
				return err
			}
			t.row(mode.String(), wire[0], fmt.Sprintf("%.0f Mbit/s", 1e3*whole), fmt.Sprintf("%.0f Mbit/s", 1e3*lossy), percent(lossy/whole))
		}
	}
	return nil
}

func lossyStock(mode loader.Mode, loss float64, flags []string) (_ float64, err error) {
	port := scenario.Lossy(loss)
	s, err := testenv.NewSwitch(testenv.SwitchConfig{Ports: []fabric.Port{port, port}}, testenv.Options{MTU: 1500})
	if err != nil {
		return 0, err
	}
	own := owner{s}
	defer func() { err = errors.Join(err, own.close()) }()
	for _, host := range s.Hosts {
		if err := own.attach(host, agent.Config{Mode: mode}); err != nil {
			return 0, err
		}
	}
	return writeBandwidth(s.Hosts[0], s.Hosts[1], 18515, flags...)
}
