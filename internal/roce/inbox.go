package roce

import (
	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/maps"
)

// releaseEvery is how many inbox entries are read before the responder gets their space back.
const releaseEvery = 32

// readInbox handles the records that are in the inbox now, and none that come later.
// train is what the responder in this process has just been given, if anything.
func (d *Device) readInbox(train *driver.Train, now mono.Time) bool {
	inbox := &d.state.Inbox
	if inbox.Empty() {
		return false
	}
	end := inbox.End()
	d.keys.Space.BeginRun()
	d.keys.Space.Recheck()
	for n := 1; ; n++ {
		record, payload := inbox.Next(end)
		if record == nil {
			break
		}
		if qp := d.qps.At(int(record.Qp)); qp != nil && qp.generation == maps.QPGeneration(record.Generation) {
			if record.Flags&maps.FlagInTrain == 0 {
				qp.handle(record, payload, now)
			} else if train != nil {
				qp.handleSpan(record, maps.Locate(payload), train, now)
			}
			if train != nil && oneSided(record) {
				d.engine.Policy.UnsortedWork(now)
			}
		}
		if n%releaseEvery == 0 {
			inbox.Release()
			d.keys.Space.Recheck()
		}
	}
	d.keys.Space.EndRun()
	inbox.Release()
	return true
}

// oneSided reports whether a record is of a request that the program does not hear of.
func oneSided(record *maps.Record) bool {
	return record.Action != maps.ActionResponse && record.Action != maps.ActionReceive && record.Flags&maps.FlagCompletes == 0
}

// handleSpan takes a record whose payload is still in its train, once for each of its packets.
func (qp *QP) handleSpan(record *maps.Record, span maps.InTrain, train *driver.Train, now mono.Time) {
	for rest := train.Bytes[span.At:]; ; rest = rest[train.Stride:] {
		qp.handle(record, rest[:span.Length], now)
		if span.Followers == 0 {
			return
		}
		span.Followers--
		record.Address += uint64(span.Length)
		record.Psn = uint32(rdma.PSN(record.Psn).Add(1))
		record.Flags &^= maps.FlagQueued // it has been counted
		record.Notices = 0
	}
}

// fence waits out the responder and carries out what it has accepted. After it,
// nothing that was revoked before it is in use.
func (d *Device) fence() {
	d.state.Quiesce()
	d.readInbox(nil, d.engine.Now())
}

// source is the Device as an engine.Source.
type source Device

func (s *source) Pending() bool { return !s.state.Inbox.Empty() || s.intake.pending() }

func (s *source) Receive(now mono.Time) bool {
	arrived := (*Device)(s).readInbox(nil, now)
	if !s.intake.receive(now) && !arrived {
		return false
	}
	if !s.expectsEvents && s.scheduler.owesOnlyAck() {
		s.engine.OwesAck()
	}
	return true
}

func (s *source) Transmit(now mono.Time) mono.Time { return s.scheduler.transmit(now) }

var wakeReasons = [...]uint32{
	engine.WakeOnWork:       maps.WakeOnWork,
	engine.WakeOnLikelyWork: maps.WakeOnWork,
	engine.WakeOnAny:        maps.WakeOnWork | maps.WakeOnAny,
}

func (s *source) Arm(wake engine.Wake) bool {
	changed := s.intake.hooked && s.state.Inbox.SetWake(wakeReasons[wake])
	return s.intake.arm(wake >= engine.WakeOnLikelyWork) || changed
}

// keyChecker is the Device as an rdma.KeyChecker.
type keyChecker Device

func (k *keyChecker) Publish(g *rdma.Grant) rdma.Generation { return k.state.Publish(g) }
func (k *keyChecker) Settle()                               { (*Device)(k).readInbox(nil, k.engine.Now()) }

// Revoke cancels the READ responses that are still to be sent, since each of their
// packets looks its key up again.
func (k *keyChecker) Revoke(g *rdma.Grant) {
	k.engine.SendWaiting()
	k.state.Revoke(g.Key())
	k.Settle()
}
