package roce

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/requester"
)

const (
	// After so many of a trial's packets in a row are lost, it rests for a while.
	trialLosses = 4
	trialRest   = 2 * time.Second
)

// trial finds out whether a way of sending gets through, by following one packet at a time.
// Long bundles do not pass a hop with a small MTU. A train that crosses a veth whole is lost
// on generic XDP, or on a peer that reads raw frames.
type trial struct {
	psn       rdma.PSN
	running   bool
	losses    int
	restUntil mono.Time
}

func (t *trial) rests(now mono.Time) bool { return now < t.restUntil }

// sent follows a packet's first transmission, and says whether that was by the way on trial.
func (t *trial) sent(psn rdma.PSN, tried bool) {
	// No PSN is sent before the one that far back has been acknowledged.
	if t.running && psn.Sub(t.psn) >= requester.Span {
		t.running, t.losses = false, 0
	}
	if !t.running && tried {
		t.psn, t.running = psn, true
	}
}

// resent follows a request to send count packets again, and reports whether that starts a rest.
func (t *trial) resent(psn rdma.PSN, count uint32, now mono.Time) bool {
	if !t.running || uint32(t.psn.Sub(psn)) >= count {
		return false
	}
	t.running = false
	t.losses++
	if t.losses < trialLosses {
		return false
	}
	t.restUntil = now.Add(trialRest)
	return true
}

// packing is how one direction of a QP shares frames and system calls among its packets.
// Packets that are sent again share neither.
type packing struct{ bundles, trains trial }

// sent follows the commit of a packet's first transmission.
func (p *packing) sent(psn rdma.PSN, b *burst, how bundling, mtu rdma.MTU) {
	if how.room > 0 {
		p.bundles.sent(psn, b.bundled() > int(mtu))
	}
	p.trains.sent(psn, !how.apart && b.frames > shortTrain)
}

func (p *packing) resent(qp *QP, psn rdma.PSN, count uint32, now mono.Time) {
	p.trains.resent(psn, count, now)
	if p.bundles.resent(psn, count, now) {
		qp.dev.counters.BundleFallbacks++
	}
}
