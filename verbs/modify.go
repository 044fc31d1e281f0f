package verbs

import (
	"cmp"

	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
)

// Modify changes the QP's state and the attributes in mask, by the standard's
// rules of which a transition needs and allows. If it fails, nothing has changed.
// Setting a path blocks while the neighbour is found. Most programs need only Connect.
func (qp *QP) Modify(attr Attr, mask AttrMask) error {
	qp.changing.Lock()
	defer qp.changing.Unlock()
	d := qp.dev
	if err := d.enter(&qp.closed); err != nil {
		return err
	}
	defer d.engine.Leave()
	d.engine.Pass(d.engine.Now())
	if err := qp.check(&attr, mask); err != nil {
		return err
	}
	var change provider.Change
	if err := qp.resolve(&change, &attr, mask); err != nil {
		for _, address := range []rdma.Address{change.Path, change.AltPath} {
			if address != nil {
				address.Release()
			}
		}
		return err
	}
	qp.apply(&change, &attr, mask)
	return nil
}

// resolve finds the paths of a change. The QP may fail while the lock is dropped for
// that, so it checks the change again.
func (qp *QP) resolve(change *provider.Change, attr *Attr, mask AttrMask) (err error) {
	if mask&AttrPath != 0 {
		if change.Path, err = attr.Path.resolve(qp.dev.provider.Resolve); err != nil {
			return err
		}
	}
	if mask&AttrAltPath != 0 {
		if change.AltPath, err = attr.AltPath.resolve(qp.dev.provider.Resolve); err != nil {
			return err
		}
	}
	return qp.check(attr, mask)
}

// merged returns the attributes as they would be after a change.
func (qp *QP) merged(changes *Attr, mask AttrMask) Attr {
	a, live := &qp.attr, &qp.common.Attr // the provider changes these too
	a.State, a.MTU, a.MaxReads, a.MaxPeerReads = State(qp.common.State), live.MTU, live.MaxReads, live.MaxPeerReads
	return qp.attr.merge(changes, mask)
}

func (qp *QP) check(attr *Attr, mask AttrMask) error {
	from, merged, info := State(qp.common.State), qp.merged(attr, mask), qp.provider.Query()
	if err := rdma.CheckTransition(qp.common.Type, qp.common.State, rdma.State(merged.State), rdma.AttrMask(mask)); err != nil {
		return err
	}
	tearsDown := merged.State == Reset || merged.State == Error
	switch {
	case qp.dev.provider.Removed() && !tearsDown:
		return rdma.ErrRemoved
	case mask&AttrCurrentState != 0 && attr.CurrentState != from:
		return rdma.Errorf(ErrInvalid, "the QP is in %s, not %s", from, attr.CurrentState)
	case from == SendQueueDrain && !tearsDown && !info.Drained:
		return rdma.Errorf(ErrBusy, "the send queue is still draining")
	case mask&AttrPath != 0 && attr.Path.Peer.IsMulticast(), mask&AttrAltPath != 0 && attr.AltPath.Peer.IsMulticast():
		return rdma.Errorf(ErrInvalid, "only a UD QP can send to a multicast group")
	case mask&AttrMigration == 0:
	case attr.Migration > Rearm:
		return rdma.Errorf(ErrInvalid, "a QP becomes Armed on its own, after Rearm at both ends")
	case attr.Migration == Rearm && mask&AttrAltPath == 0 && !info.AltPath.Peer.IsValid():
		return rdma.Errorf(ErrInvalid, "Rearm needs an AltPath")
	}
	return qp.dev.checkValues(&merged, mask)
}

func (qp *QP) apply(change *provider.Change, attr *Attr, mask AttrMask) {
	qp.dev.engine.SendWaiting()
	from, a := State(qp.common.State), qp.merged(attr, mask)
	switch a.State {
	case Reset:
		qp.reset()
		qp.common.PurgeCompletions()
		return
	case Error:
		qp.common.Fail(nil)
		return
	default:
	}
	qp.attr = a
	change.State = rdma.State(a.State)
	change.Attr = rdma.Attr{
		Access: rdma.Access(a.Access), PKey: qp.common.Attr.PKey, QKey: a.QKey, MTU: a.MTU, PeerQPN: a.PeerQPN,
		RecvPSN: a.RecvPSN, SendPSN: a.SendPSN, MaxReads: a.MaxReads, MaxPeerReads: a.MaxPeerReads,
		Timeout: a.Timeout, Retries: a.Retries, RNRRetries: a.RNRRetries, MinRNRTimer: a.MinRNRTimer,
		Extensions: rdma.Extensions(a.Extensions),
	}
	if mask&AttrPKeyIndex != 0 {
		change.Attr.PKey = qp.dev.provider.Port().PKeys[a.PKeyIndex]
	}
	change.Migration = rdma.MigrationState(attr.Migration)
	change.Mask = rdma.AttrMask(mask)
	change.NotifyDrained = from == ReadyToSend && mask&AttrNotifyDrained != 0 && attr.NotifyDrained
	qp.provider.Modify(change)
}

func (qp *QP) reset() {
	if qp.common.State >= rdma.ReadyToSend {
		// Packets of the old connection may still be on their way.
		qp.firstPSN = randomPSN()
	}
	qp.provider.Reset()
	qp.attr = Attr{}
}

// checkValues checks a merged Attr against the device.
func (d *Device) checkValues(a *Attr, mask AttrMask) error {
	port := d.provider.Port()
	switch {
	case a.Access&^anyAccess != 0:
		return rdma.Errorf(ErrInvalid, "access flags %#x are unknown", uint32(a.Access&^anyAccess))
	case mask&AttrPort != 0 && a.Port != 1:
		return rdma.Errorf(ErrInvalid, "there is no port %d: the device has only port 1", a.Port)
	case mask&AttrPKeyIndex != 0 && (a.PKeyIndex < 0 || a.PKeyIndex >= len(port.PKeys)):
		return rdma.Errorf(ErrInvalid, "P_Key index %d is not in the table of %d; add keys with xroce attach --pkey", a.PKeyIndex, len(port.PKeys))
	case mask&AttrMTU != 0 && !a.MTU.Valid():
		return rdma.Errorf(ErrInvalid, "path MTU %d is not 256, 512, 1024, 2048 or 4096", a.MTU)
	case mask&AttrMTU != 0 && a.MTU > port.MTU:
		return d.provider.CheckMTU(a.MTU)
	case a.Extensions&^d.extensions != 0:
		return rdma.Errorf(ErrInvalid, "extensions %#x are unknown", uint32(a.Extensions&^d.extensions))
	case a.PeerQPN > rdma.MaxQPN:
		return rdma.Errorf(ErrInvalid, "QP number %#x has more than 24 bits", uint32(a.PeerQPN))
	case a.Timeout > 31 || a.MinRNRTimer > 31:
		return rdma.Errorf(ErrInvalid, "Timeout and MinRNRTimer are codes from 0 to 31")
	case a.Retries > 7 || a.RNRRetries > 7:
		return rdma.Errorf(ErrInvalid, "Retries and RNRRetries go up to 7")
	}
	return cmp.Or(
		within("a READ depth", a.MaxReads, "MaxReads", d.limits.MaxReads),
		within("a READ depth for the peer", a.MaxPeerReads, "MaxReads", d.limits.MaxReads),
	)
}
