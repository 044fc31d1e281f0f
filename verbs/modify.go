package verbs

import (
	"sync/atomic"

	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// Modify changes the QP's state and the attributes in mask, by the standard's
// rules of which a transition needs and allows. If it fails, nothing has changed.
// Setting a path blocks while the neighbour is found. Most programs need only Connect.
func (qp *QP) Modify(attr Attr, mask AttrMask) error {
	qp.changing.Lock()
	defer qp.changing.Unlock()
	d := qp.dev
	if err := d.enterOpen(&qp.closed); err != nil {
		return err
	}
	var paths [2]*path
	err := qp.prepare(&attr, mask, &paths)
	if err == nil {
		qp.apply(&attr, mask, paths)
	} else {
		d.dropPath(paths[0])
		d.dropPath(paths[1])
	}
	if d.closed { // while a neighbour was being found
		d.mu.Unlock()
	} else {
		d.leave()
	}
	return err
}

// prepare checks a change and finds its paths. The QP may fail while the lock is
// dropped for that, so it checks both before and after.
func (qp *QP) prepare(attr *Attr, mask AttrMask, paths *[2]*path) (err error) {
	d := qp.dev
	d.drain(d.now())
	d.flushFailed()
	if err := qp.check(attr, mask); err != nil || mask&(AttrPath|AttrAltPath) == 0 {
		return err
	}
	d.transmit(d.now())
	d.rest(d.now())
	if mask&AttrPath != 0 {
		if paths[0], err = d.newPath(attr.Path); err != nil {
			return err
		}
	}
	if mask&AttrAltPath != 0 {
		if paths[1], err = d.newPath(attr.AltPath); err != nil {
			return err
		}
	}
	return qp.check(attr, mask)
}

func (qp *QP) check(attr *Attr, mask AttrMask) error {
	from, merged := qp.attr.State, qp.attr.merge(attr, mask)
	if err := checkTransition(qp.config.Type, from, merged.State, mask); err != nil {
		return err
	}
	tearsDown := merged.State == Reset || merged.State == Error
	switch {
	case qp.dev.removed && !tearsDown:
		return errRemoved
	case mask&AttrCurrentState != 0 && attr.CurrentState != from:
		return errorf(ErrInvalid, "the QP is in %s, not %s", from, attr.CurrentState)
	case from == SendQueueDrain && !tearsDown && !qp.requester.Drained():
		return errorf(ErrBusy, "the send queue is still draining")
	case mask&AttrPath != 0 && attr.Path.Peer.IsMulticast(), mask&AttrAltPath != 0 && attr.AltPath.Peer.IsMulticast():
		return errorf(ErrInvalid, "only a UD QP can send to a multicast group")
	case mask&AttrMigration == 0:
	case attr.Migration > Rearm:
		return errorf(ErrInvalid, "a QP becomes Armed on its own, after Rearm at both ends")
	case attr.Migration == Rearm && mask&AttrAltPath == 0 && qp.paths[qp.current^1] == nil:
		return errorf(ErrInvalid, "Rearm needs an AltPath")
	}
	return qp.dev.checkValues(&merged, mask)
}

func (qp *QP) apply(attr *Attr, mask AttrMask, paths [2]*path) {
	from, merged := qp.attr.State, qp.attr.merge(attr, mask)
	switch merged.State {
	case Reset:
		qp.reset()
		// They would be taken for those of the QP's next life.
		qp.config.SendCQ.purge(qp)
		qp.config.RecvCQ.purge(qp)
		qp.unpolled = 0
		return
	case Error:
		qp.fail(nil)
		return
	default:
	}
	qp.attr = merged
	if mask&AttrPKeyIndex != 0 {
		qp.pkey = qp.dev.port.PKeys[merged.PKeyIndex]
	}
	if merged.State == ReadyToReceive {
		qp.controller = qp.dev.newController(merged.MTU, paths[0])
		qp.requester.Controller = qp.controller
	}
	if paths[0] != nil {
		qp.setPath(qp.current, paths[0])
	}
	if paths[1] != nil {
		qp.loadAlternate(paths[1])
	}
	if mask&AttrMigration != 0 {
		qp.setMigration(attr.Migration)
	}
	qp.share()
	if merged.State == ReadyToReceive {
		qp.startResponder()
	}
	if merged.State == ReadyToReceive && qp.service.Reliable() {
		qp.joinPeer()
	}
	if mask&AttrSendPSN != 0 {
		qp.requester.Start(merged.SendPSN)
	}
	if mask&(AttrSendPSN|sendingAttrs) != 0 {
		qp.requester.Configure(qp.requesterConfig())
	}
	qp.requester.Pause(merged.State == SendQueueDrain)
	qp.notifyDrained = from == ReadyToSend && mask&AttrNotifyDrained != 0 && attr.NotifyDrained
	qp.report()
	qp.advance()
}

func (qp *QP) requesterConfig() requester.Config {
	a := &qp.attr
	config := requester.Config{
		Reliable: qp.service.Reliable(), MTU: a.MTU, Retries: a.Retries, RNRRetries: a.RNRRetries, MaxReads: a.MaxReads,
		Selective: a.Extensions&Selective != 0,
	}
	if a.Timeout != 0 {
		config.Timeout = wire.Timeout(a.Timeout)
	}
	if qp.config.Type == UD {
		config.MTU = wire.MaxMTU
	}
	return config
}

// share gives XDP the attributes. Each is one word, so any may change under it.
func (qp *QP) share() {
	s, a := qp.shared, &qp.attr
	s.Service, s.Pd, s.RecvQueue = uint8(qp.service), qp.pd.id, uint32(qp.index)
	if domain := qp.config.Domain; domain != nil {
		s.Pd = domain.id
	}
	if srq := qp.config.SRQ; srq != nil {
		s.RecvQueue = uint32(srq.Number())
	}
	s.Access, s.PeerQpn, s.Qkey, s.Pkey = uint32(a.Access), uint32(a.PeerQPN), uint32(a.QKey), uint16(qp.pkey)
	s.Extensions = uint32(a.Extensions)
	s.Mtu, s.MaxReads, s.MinRnrTimer = uint32(a.MTU), uint32(a.MaxPeerReads), a.MinRNRTimer
}

func (qp *QP) startResponder() {
	s := qp.shared
	s.Responder = maps.Responder{ExpectedPsn: uint32(qp.attr.RecvPSN)}
	s.Retired, s.ReadsRetired, s.Notices, qp.executed = 0, 0, 0, 0
	clear(s.ReplayPsns[:])
	if qp.config.Type != UD {
		s.Notices = uint32(maps.NoticeFirstRequest)
	}
	qp.shareRouting()
	atomic.StoreUint32(&s.Accepts, qpTypeTable[qp.config.Type].accepts)
}

// reset drops all work without completions, except for what had already arrived.
func (qp *QP) reset() {
	d := qp.dev
	qp.stopAccepting()
	d.fence()
	d.flushFailed()
	qp.sendLastAnswers()
	d.flushFailed()
	if qp.attr.State >= ReadyToSend {
		// Packets of the old connection may still be on their way.
		qp.firstPSN = PSN(random()) & wire.MaxPSN
	}
	qp.attr, qp.err, qp.shared.KnockPort = Attr{}, nil, 0
	qp.newGeneration()
	qp.resets++
	qp.broken, qp.owesNAK, qp.notifyDrained, qp.recentAck = false, false, false, recentAck{}

	qp.requester.Reset()
	qp.pacing, qp.requestFrames, qp.responseFrames, qp.kept = pacing{}, largeFrames{}, largeFrames{}, nil
	qp.shared.Report = maps.Report{Exists: 1, Type: uint8(qp.config.Type)}
	qp.charge()
	qp.leavePeer()
	if held := &qp.shared.Responder; held.HoldsReceive != 0 {
		held.HoldsReceive = 0
		if q := d.recvQueue(held.ReceiveQueue); q.srq != nil {
			// The SRQ lives on, and its owner must get the buffer back.
			qp.finishReceive(q, held.Receive.Slot, ErrFlushed, false)
		} else {
			q.free = append(q.free, held.Receive.Slot)
		}
	}
	if q := qp.recv; q != nil {
		for slot, ok := q.takeUnclaimed(); ok; slot, ok = q.takeUnclaimed() {
			q.free = append(q.free, slot)
		}
	}
	qp.revokeWindows()
	qp.setPath(0, nil)
	qp.setPath(1, nil)
}
