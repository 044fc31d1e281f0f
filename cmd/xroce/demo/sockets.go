package demo

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/xroce/xroce/internal/agent/ondemand"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/verbs"
)

const withRoot = `
As root, "xroce attach IFACE" adds a responder in the kernel, at XDP or tc. It lowers
the latency between hosts, serves device memory even while the program is stopped,
and lets several users share an interface. "sudo xroce demo" shows native XDP.
`

// runUnattached uses two contexts of the loopback's device, as any user can.
func runUnattached(ctx context.Context, out io.Writer, obstacle error) (err error) {
	names, err := hostnet.Addressed()
	if err != nil {
		return err
	}
	if len(names) == 0 {
		return ondemand.ErrNoDevice
	}
	name := names[len(names)-1]
	a, b := &end{do: here}, &end{do: here}
	defer func() { err = errors.Join(err, a.close(), b.close()) }()
	for _, e := range []*end{a, b} {
		if e.dev, err = verbs.Open(name, verbs.Options{}); err != nil {
			return err
		}
		e.addr = e.dev.Port().Addresses[0]
	}
	cause, _, _ := strings.Cut(obstacle.Error(), ";")
	fmt.Fprintf(out, "Nothing can be attached: %s\n", cause)
	fmt.Fprintf(out, "Two contexts on %s, in %s mode: no root and no set-up, path MTU %d\n", name, loader.Socket, a.dev.Port().MTU)
	if err := showTransfers(ctx, out, a, b); err != nil {
		return err
	}
	if err := showFigures(ctx, out, a, b); err != nil {
		return err
	}
	fmt.Fprint(out, "\nAll data was verified. Between hosts, the same calls send RoCEv2 through UDP sockets.\n", withRoot)
	return nil
}

func here(f func() error) error { return f() }

// showSockets repeats the transfers between two ends that have nothing in the kernel.
func showSockets(ctx context.Context, out io.Writer, a, b *end) error {
	if err := showTransfers(ctx, io.Discard, a, b); err != nil {
		return fmt.Errorf("in %s mode: %w", loader.Socket, err)
	}
	fmt.Fprintf(out, "\nThe same %d operations passed in %s mode, which needs no root.\n", len(operations), loader.Socket)
	return nil
}
