// Package pathmtu finds the largest RoCE packets that get to a host. It probes with packets of
// that length (RFC 8899), so it finds a hop that drops them in silence too. They are not
// RoCE's, since without a connection a device answers none so long, and may be upset by one.
package pathmtu

import (
	"cmp"
	"context"
	"errors"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// stagger is how long each size has to itself. Hosts limit how many datagrams they refuse.
	stagger = 2 * firstResend
	// Once a size has been answered, larger ones get so many of its round trips and stagger more.
	grace = 3
)

type outcome struct {
	mtu       wire.MTU
	err       error
	roundTrip time.Duration
}

// packetSize returns the longest IP packet of a path MTU, which has a RETH and an immediate.
func (way Way) packetSize(mtu wire.MTU) int {
	return ipHeaderLen(way) + probeHeaderLen + wire.PacketLen(wire.OpcodeFor(wire.RC, wire.Write, wire.Only|wire.HasImm), int(mtu)) + wire.ICRCLen
}

// Measure returns the largest path MTU, up to most, whose packets have been answered. If none
// has by the end of ctx, it returns the largest that is not known to be too large, and false.
func (way Way) Measure(ctx context.Context, most wire.MTU) (_ wire.MTU, answered bool) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	const sizes = 5
	outcomes, due := make(chan outcome, sizes), time.NewTimer(0)
	for next, best := most, wire.MTU(0); best < most; {
		select {
		case <-ctx.Done():
			return cmp.Or(best, most), best != 0
		case <-due.C:
			if best != 0 {
				return best, true
			}
			if next >= wire.MinMTU {
				way.try(ctx, next, outcomes)
				next /= 2
				due.Reset(stagger)
			}
		case o := <-outcomes:
			switch {
			case o.err == nil && best == 0:
				due.Reset(grace * (o.roundTrip + stagger))
				fallthrough
			case o.err == nil:
				best = max(best, o.mtu)
			case errors.Is(o.err, unix.EMSGSIZE):
				if most = max(min(most, o.mtu/2), wire.MinMTU); best == 0 {
					due.Reset(0)
				}
			}
		}
	}
	return most, true
}

func (way Way) try(ctx context.Context, mtu wire.MTU, outcomes chan<- outcome) {
	p, err := newEcho(way, way.packetSize(mtu))
	if err != nil {
		return // it is as good as silent
	}
	go func() {
		began := time.Now()
		err := p.exchange(ctx)
		outcomes <- outcome{mtu, err, time.Since(began)}
	}()
}
