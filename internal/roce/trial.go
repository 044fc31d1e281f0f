package roce

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/requester"
)

const (
	// After so many losses in a row, a way of sending rests for a while.
	trialLosses = 4
	trialRest   = 2 * time.Second
)

// trial counts the losses of a way of sending that a path may not carry.
type trial struct {
	// psn is that of the packet to watch, if watching.
	psn       rdma.PSN
	watching  bool
	losses    int
	restUntil mono.Time
}

func (t *trial) rests(now mono.Time) bool { return now < t.restUntil }

// passed reports whether a first transmission shows that the watched packet has arrived.
// No PSN is sent before the one that far back has been acknowledged.
func (t *trial) passed(psn rdma.PSN) bool { return t.watching && psn.Sub(t.psn) >= requester.Span }

// lost reports whether that starts a rest.
func (t *trial) lost(now mono.Time) bool {
	t.losses++
	if t.losses < trialLosses {
		return false
	}
	t.restUntil = now.Add(trialRest)
	return true
}

// packing is how one direction of a QP shares frames and system calls among its packets.
// Packets that are sent again share neither.
type packing struct {
	// bundles follows one long bundle at a time, which a hop with a small MTU would drop.
	bundles trial
	// trains counts runs of resends that come close together. A train that crosses a veth
	// whole is lost on generic XDP, and on a peer that reads raw frames.
	trains    trial
	resending bool
}

// sent follows the commit of a packet's first transmission.
func (p *packing) sent(psn rdma.PSN, b *burst, mtu rdma.MTU) {
	p.resending = false
	if p.trains.passed(psn) {
		p.trains.watching, p.trains.losses = false, 0
	}
	t := &p.bundles
	if t.passed(psn) {
		t.watching, t.losses = false, 0
	}
	if !t.watching && b.bundled() > int(mtu) {
		t.psn, t.watching = psn, true
	}
}

// resent follows a request to send count packets again.
func (p *packing) resent(qp *QP, psn rdma.PSN, count uint32, now mono.Time) {
	if !p.resending {
		p.resending = true
		p.trains.psn, p.trains.watching = psn, true
		p.trains.lost(now)
	}
	if t := &p.bundles; t.watching && uint32(t.psn.Sub(psn)) < count {
		t.watching = false
		if t.lost(now) {
			qp.dev.counters.BundleFallbacks++
		}
	}
}
