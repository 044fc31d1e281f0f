package roce

import (
	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/maps"
)

// releaseEvery is how many inbox entries are read before the responder gets their space back.
const releaseEvery = 32

// receive handles the records that are in the inbox now, and none that come later.
func (d *Device) receive(now mono.Time) bool {
	inbox := &d.state.Inbox
	if inbox.Empty() {
		return false
	}
	end := inbox.End()
	d.keys.Space.Recheck()
	for n := 1; ; n++ {
		record, payload := inbox.Next(end)
		if record == nil {
			break
		}
		if qp := d.qps.At(int(record.Qp)); qp != nil && qp.generation == maps.QPGeneration(record.Generation) {
			qp.handle(record, payload, now)
		}
		if n%releaseEvery == 0 {
			inbox.Release()
			d.keys.Space.Recheck()
		}
	}
	inbox.Release()
	return true
}

// fence waits out the responder and carries out what it has accepted. After it,
// nothing that was revoked before it is in use.
func (d *Device) fence() {
	d.state.Quiesce()
	d.engine.Receive()
}

// source is the Device as an engine.Source.
type source Device

func (s *source) Pending() bool              { return !s.state.Inbox.Empty() }
func (s *source) Receive(now mono.Time) bool { return (*Device)(s).receive(now) }

func (s *source) Transmit(now mono.Time) mono.Time { return s.scheduler.transmit(now) }

func (s *source) BusyPoll() {
	if s.scheduler.requesting.empty() {
		s.poller.poll(&s.state.Inbox)
	}
}

var wakeReasons = [...]uint32{
	engine.WakeOnWork: maps.WakeOnWork,
	engine.WakeOnAny:  maps.WakeOnWork | maps.WakeOnAny,
}

func (s *source) Arm(wake engine.Wake) bool { return s.state.Inbox.SetWake(wakeReasons[wake]) }

// keyChecker is the Device as an rdma.KeyChecker.
type keyChecker Device

func (k *keyChecker) Publish(g *rdma.Grant) rdma.Generation { return k.state.Publish(g) }
func (k *keyChecker) Settle()                               { k.engine.Receive() }

// Revoke cancels the READ responses that are still to be sent, since each of their
// packets looks its key up again.
func (k *keyChecker) Revoke(g *rdma.Grant) {
	k.state.Revoke(g.Key())
	k.Settle()
}
