// Package demo shows xroce at work between two namespaces that it makes and removes.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// stepLimit tells a hang from a slow machine.
const stepLimit = 30 * time.Second

// end is one of the two hosts, with its device.
type end struct {
	*testenv.Host
	agent *agent.Agent
	dev   *verbs.Device
}

// Run runs the demonstration. It leaves nothing behind, also when ctx ends early.
func Run(ctx context.Context, out io.Writer) (err error) {
	pair, err := testenv.NewPair(testenv.Options{})
	if err != nil {
		return err
	}
	a, b := &end{Host: pair.A}, &end{Host: pair.B}
	defer func() {
		if err = errors.Join(err, a.close(), b.close(), pair.Close()); err == nil {
			fmt.Fprintln(out, "\nAll data was verified. The namespaces and devices are gone.")
		}
	}()
	fmt.Fprintf(out, "Two namespaces on a veth pair, link MTU %d\n", testenv.DefaultMTU)
	for _, e := range []*end{a, b} {
		if err := e.Do(e.attach); err != nil {
			return err
		}
	}
	for _, e := range []*end{a, b} {
		if err := e.open(ctx); err != nil {
			return err
		}
		fmt.Fprintf(out, "  %s: %s XDP mode, path MTU %d\n", e.IPv4, e.agent.Status().Mode, e.dev.Port().MTU)
	}
	if err := showTransfers(ctx, out, a, b); err != nil {
		return err
	}
	if err := showFigures(ctx, out, a, b); err != nil {
		return err
	}
	return showCounters(out, b)
}

func (e *end) attach() (err error) {
	e.agent, err = agent.Start(agent.Config{Interface: e.Interface, Mode: loader.Native})
	return err
}

// open waits for the agent to notice that the other end is attached too, which
// is when a veth can answer from XDP.
func (e *end) open(ctx context.Context) error {
	for start := time.Now(); !e.agent.Status().XDPReplies; time.Sleep(5 * time.Millisecond) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if time.Since(start) > stepLimit {
			return errors.New("this kernel's veth does not send from XDP: use Linux 6.1 or later")
		}
	}
	return e.Do(func() (err error) {
		e.dev, err = verbs.Open(e.Interface, verbs.Options{})
		return err
	})
}

func (e *end) close() (err error) {
	if e.dev != nil {
		err = e.dev.Close()
	}
	if e.agent != nil {
		err = errors.Join(err, e.agent.Close())
	}
	return err
}

func showCounters(out io.Writer, target *end) error {
	counters, err := target.agent.Counters()
	if err != nil {
		return err
	}
	fmt.Fprintf(out, "\nCounters of %s\n", target.IPv4)
	for _, name := range []string{"rx_packets", "placed_in_xdp", "retransmits", "drop_bad_icrc"} {
		fmt.Fprintf(out, "  %-26s %10d\n", name, counters[name])
	}
	if counters["placed_in_xdp"] == 0 {
		return errors.New("XDP placed no packet in device memory")
	}
	return nil
}
