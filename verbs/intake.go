package verbs

import (
	"sync/atomic"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

const (
	// So many records with no post between them are a stream, which is over after
	// streamPatience passes that find nothing.
	streamRecords, streamPatience = 8, 256
	// A receive queue that could not take a window of packets ends it for this many records.
	starvedRecords = 256
	// knockInterval is how soon a stream that has moved to another queue is followed.
	knockInterval = time.Second
)

// intake has whoever waits for a stream run the interface's receive path. On a veth
// that work is otherwise the sender's, while the receiver's core only spins. A lone
// message is faster the usual way.
type intake struct {
	poller driver.Poller // nil if there is none
	// run counts records since the last post, and patience the passes left to the stream.
	run, patience int
	nextKnock     mono.Time
	// knocker is the QP that was last asked for a knock.
	knocker *maps.QP
}

// noteArrival follows each record. Only a reliable sender has a window, which keeps
// it from overrunning a receiver that no longer holds it up.
func (qp *QP) noteArrival(record *maps.Record, now mono.Time) {
	d, layout := qp.dev, wire.Opcode(record.Opcode).Layout()
	in := &d.intake
	if in.poller == nil || !layout.Has(wire.HasPayload) || !qp.service.Reliable() {
		return
	}
	if in.run++; in.run < 0 || in.run < streamRecords && layout.Has(wire.Last) {
		return
	}
	path := qp.path()
	if path == nil || path.route.Loopback {
		return
	}
	in.patience = streamPatience
	if now >= in.nextKnock {
		if in.knocker != nil { // its port is about to be given up
			atomic.StoreUint32(&in.knocker.KnockPort, 0)
		}
		in.knocker, in.nextKnock = qp.shared, now.Add(knockInterval)
		atomic.StoreUint32(&qp.shared.KnockPort, uint32(in.poller.Expect(path.Peer, d.port.Index)))
	}
}

// noteReceives follows a message of so many packets. While this core is in the
// kernel nobody posts receives, so a shallow queue would meet with RNR NAKs.
func (in *intake) noteReceives(q *recvQueue, packets uint32) {
	if q.depth*int(packets) < 2*requester.Window {
		in.run, in.patience = -starvedRecords, 0
	}
}

func (in *intake) notePost() { in.run = min(in.run, 0) }

// pull is for a pass that has nothing else to do.
func (d *Device) pull() {
	in := &d.intake
	if in.patience == 0 || !d.state.Inbox.Empty() {
		return
	}
	if in.patience--; d.transmitDue == mono.Never && d.requesting.empty() {
		d.state.Inbox.SetPolling(true)
		in.poller.Poll()
		d.state.Inbox.SetPolling(false)
	}
}
