// Package demo shows xroce at work between two namespaces that it makes and removes, or
// on the loopback where it may not attach.
package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// stepLimit tells a hang from a slow machine.
const stepLimit = 30 * time.Second

// end is a device, and the namespace that it is in.
type end struct {
	do    func(func() error) error
	addr  netip.Addr
	agent *agent.Agent // nil if it was started on demand
	dev   *verbs.Device
}

// Run runs the demonstration. It leaves nothing behind, also when ctx ends early.
func Run(ctx context.Context, out io.Writer) (err error) {
	if err := loader.Probe(); err != nil {
		return runUnattached(ctx, out, err)
	}
	pair, err := testenv.NewPair(testenv.Options{})
	if err != nil {
		return runUnattached(ctx, out, err)
	}
	defer func() {
		if err = errors.Join(err, pair.Close()); err == nil {
			fmt.Fprintln(out, "\nAll data was verified. The namespaces and devices are gone.")
		}
	}()
	fmt.Fprintf(out, "Two namespaces on a veth pair, link MTU %d\n", testenv.DefaultMTU)
	if err := onPair(pair, loader.Native, func(a, b *end) error { return showNative(ctx, out, a, b) }); err != nil {
		return err
	}
	return onPair(pair, loader.Socket, func(a, b *end) error { return showSockets(ctx, out, a, b) })
}

// onPair attaches both hosts, and opens their devices, for as long as show runs.
func onPair(pair *testenv.Pair, mode loader.Mode, show func(a, b *end) error) (err error) {
	var ends [2]*end
	for i, host := range []*testenv.Host{pair.A, pair.B} {
		e := &end{do: host.Do, addr: host.IPv4}
		defer func() { err = errors.Join(err, e.close()) }()
		if err := host.Do(func() (err error) {
			if e.agent, err = agent.Start(agent.Config{Interface: host.Interface, Mode: mode}); err == nil {
				e.dev, err = verbs.Open(host.Interface, verbs.Options{})
			}
			return err
		}); err != nil {
			return err
		}
		ends[i] = e
	}
	return show(ends[0], ends[1])
}

func showNative(ctx context.Context, out io.Writer, a, b *end) error {
	for _, e := range []*end{a, b} {
		if err := e.awaitReplies(ctx); err != nil {
			return err
		}
		fmt.Fprintf(out, "  %s: %s XDP mode, path MTU %d\n", e.addr, e.agent.Status().Mode, e.dev.Port().MTU)
	}
	if err := showTransfers(ctx, out, a, b); err != nil {
		return err
	}
	if err := showFigures(ctx, out, a, b); err != nil {
		return err
	}
	return showCounters(out, b)
}

// awaitReplies waits for the agent to notice that the other end is attached too, which
// is when a veth can answer from XDP.
func (e *end) awaitReplies(ctx context.Context) error {
	for start := time.Now(); !e.agent.Status().XDPReplies; time.Sleep(5 * time.Millisecond) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		if time.Since(start) > stepLimit {
			return errors.New("this kernel's veth does not send from XDP; run the demo without root")
		}
	}
	return nil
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
	fmt.Fprintf(out, "\nCounters of %s\n", target.addr)
	for _, name := range []string{"rx_packets", "placed_in_xdp", "retransmits", "drop_bad_icrc"} {
		fmt.Fprintf(out, "  %-26s %10d\n", name, counters[name])
	}
	if counters["placed_in_xdp"] == 0 {
		return errors.New("XDP placed no packet in device memory")
	}
	return nil
}
