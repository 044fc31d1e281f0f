package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs/congestion"
)

// routed is two senders that reach a receiver through a router with a tbf. Across a mere
// bridge, TCP would take the queue for its own host's, and keep it short.
type routed struct {
	*testenv.Bridge
	receiver, sender scenario.Host
}

func command(ns *testenv.Namespace, format string, args ...any) error {
	words := strings.Fields(fmt.Sprintf(format, args...))
	if output, err := ns.Command(context.Background(), words[0], words[1:]...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", words, err, output)
	}
	return nil
}

func newRouted(l *lab) (*routed, error) {
	bridge, err := testenv.NewBridge(3, testenv.Options{MTU: 1500})
	if err != nil {
		return nil, err
	}
	l.owner = append(l.owner, bridge)
	const router = "192.0.2.254"
	r, hosts := &routed{Bridge: bridge}, bridge.Hosts
	err = errors.Join(
		command(r.Switch, "ip address add %s/24 dev br0", router),
		command(r.Switch, "sysctl net.ipv4.ip_forward=1 net.ipv4.conf.all.send_redirects=0 net.ipv4.conf.br0.send_redirects=0"),
		command(hosts[1].Namespace, "ip route add %s via %s", hosts[0].IPv4, router),
		command(hosts[2].Namespace, "ip route add %s via %s", hosts[0].IPv4, router),
	)
	if err == nil {
		r.receiver, err = l.start(hosts[0], loader.Auto)
	}
	if err == nil {
		r.sender, err = l.start(hosts[1], loader.Auto)
	}
	return r, err
}

func rivals(l *lab, t *table) error {
	r, err := newRouted(l)
	if err != nil {
		return err
	}
	t.heading("Link", "Queue", "Control", "Beside CUBIC", "CUBIC's", "Beside BBR", "BBR's")
	for _, rate := range []congestion.Rate{200 * congestion.Mbps, congestion.Gbps} {
		for _, queue := range []time.Duration{2 * time.Millisecond, 20 * time.Millisecond} {
			limit := int(queue.Seconds() * float64(rate) / 8)
			if err := command(r.Switch, "tc qdisc replace dev %s root tbf rate %d burst 32k limit %d", r.Hosts[0].Port, uint64(rate), limit); err != nil {
				return err
			}
			for _, control := range []setting{{name: "compete", algorithm: compete}, {name: "delay", algorithm: delay}} {
				row := []string{rate.String(), queue.String(), control.name}
				for _, algorithm := range []string{"cubic", "bbr"} {
					own, other, err := r.beside(control.algorithm, algorithm)
					if err != nil {
						return err
					}
					row = append(row, percent(float64(own)/float64(rate)), percent(float64(other)/float64(rate)))
				}
				t.row(row...)
			}
		}
	}
	return nil
}

// beside starts a QP after a TCP connection, and returns the goodput of each.
func (r *routed) beside(control congestion.Algorithm, algorithm string) (own, other congestion.Rate, err error) {
	const headStart, length = 500 * time.Millisecond, 4 * time.Second
	in, out, err := connectTCP(r.Hosts[2], r.Hosts[0], algorithm)
	if err != nil {
		return 0, 0, err
	}
	defer in.Close()
	done := make(chan error)
	go func() {
		var err error
		other, err = measureTCP(in, out, headStart, length)
		done <- errors.Join(err, out.Close())
	}()
	time.Sleep(headStart)
	traffic := scenario.Ordinary
	traffic.Congestion = control
	flow := scenario.NewFlow(r.sender, r.receiver, traffic)
	for end := time.Now().Add(length); time.Now().Before(end); {
		flow.Step()
	}
	err = cmp.Or(flow.Close(), <-done)
	return congestion.RateOf(flow.Bytes, length), other, err
}
