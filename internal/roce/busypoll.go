package roce

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// knockInterval is how soon a stream that has moved to another queue is followed.
const knockInterval = time.Second

// busyPoller runs the interface's receive path when the waiting policy says so. The
// kernel allows that through a socket that has had a packet from the queue, so the
// responder turns one frame of the stream into a datagram for it: a knock.
type busyPoller struct {
	poller    driver.Poller // nil if there is none
	nextKnock mono.Time
	// asked is the QP that was last asked for a knock.
	asked *maps.QP
}

// arrived follows each record. Only a reliable sender has a window, which keeps it from
// overrunning a receiver that no longer holds it up.
func (b *busyPoller) arrived(qp *QP, layout *wire.Layout, now mono.Time) {
	if b.poller == nil || !layout.Has(wire.HasPayload) || !qp.Type.Reliable() {
		return
	}
	p := qp.paths.current()
	if p == nil || p.route.Loopback || !qp.dev.engine.Policy.Arrived(layout.Has(wire.Last)) || now < b.nextKnock {
		return
	}
	if b.asked != nil { // its port is about to be given up
		b.asked.AskKnock(0)
	}
	b.asked = qp.record
	b.nextKnock = now.Add(knockInterval)
	qp.record.AskKnock(b.poller.Expect(p.vector.Peer, qp.dev.port.Index))
}

func (b *busyPoller) poll(inbox *maps.Inbox) {
	inbox.SetPolling(true)
	b.poller.Poll()
	inbox.SetPolling(false)
}

func (b *busyPoller) close() error {
	if b.poller == nil {
		return nil
	}
	return b.poller.Close()
}
