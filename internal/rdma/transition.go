package rdma

import (
	"cmp"
	"math/bits"
	"strings"
)

// AttrMask is a set of the attributes of a QP. The values are those of libibverbs.
type AttrMask uint32

// The attributes.
const (
	AttrState AttrMask = 1 << iota
	AttrCurrentState
	AttrNotifyDrained
	AttrAccess
	AttrPKeyIndex
	AttrPort
	AttrQKey
	AttrPath
	AttrMTU
	AttrTimeout
	AttrRetries
	AttrRNRRetries
	AttrRecvPSN
	AttrMaxReads
	AttrAltPath
	AttrMinRNRTimer
	AttrSendPSN
	AttrMaxPeerReads
	AttrMigration
	_
	AttrPeerQPN

	// AttrExtensions is xroce's own, and optional on the way to ReadyToReceive.
	AttrExtensions AttrMask = 1 << 30
)

var attrNames = [32]string{
	"State", "CurrentState", "NotifyDrained", "Access", "PKeyIndex", "Port", "QKey", "Path", "MTU", "Timeout",
	"Retries", "RNRRetries", "RecvPSN", "MaxReads", "AltPath", "MinRNRTimer", "SendPSN", "MaxPeerReads",
	"Migration", "capabilities", "PeerQPN", 30: "Extensions",
}

func (m AttrMask) String() string {
	var names []string
	for ; m != 0; m &= m - 1 {
		names = append(names, cmp.Or(attrNames[bits.TrailingZeros32(uint32(m))], "an unknown attribute"))
	}
	return strings.Join(names, ", ")
}

// typeAttrs holds the attributes that each type of QP has at all.
var typeAttrs = func() [XRCTarget + 1]AttrMask {
	const (
		common    = AttrCurrentState | AttrNotifyDrained | AttrPKeyIndex | AttrPort | AttrSendPSN
		connected = common | AttrAccess | AttrPath | AttrMTU | AttrPeerQPN | AttrRecvPSN | AttrAltPath | AttrMigration
		requester = AttrTimeout | AttrRetries | AttrRNRRetries | AttrMaxReads
		responder = AttrMaxPeerReads | AttrMinRNRTimer
	)
	return [...]AttrMask{
		RC:           connected | requester | responder | AttrExtensions,
		UC:           connected,
		UD:           common | AttrQKey,
		XRCInitiator: connected | requester | AttrExtensions,
		XRCTarget:    connected | responder | AttrTimeout | AttrExtensions,
	}
}()

// rule says what a transition needs and allows, of the attributes that a type has.
type rule struct{ required, optional AttrMask }

const (
	initAttrs    = AttrPKeyIndex | AttrPort | AttrAccess | AttrQKey
	runningAttrs = AttrCurrentState | AttrAccess | AttrQKey | AttrAltPath | AttrMigration | AttrMinRNRTimer
	// RequesterAttrs limit what a QP has outstanding, and how it retries.
	RequesterAttrs = AttrTimeout | AttrRetries | AttrRNRRetries | AttrMaxReads
)

var transitions = map[[2]State]rule{
	{Reset, Init}: {required: initAttrs},
	{Init, Init}:  {optional: initAttrs},
	{Init, ReadyToReceive}: {
		required: AttrPath | AttrMTU | AttrPeerQPN | AttrRecvPSN | AttrMaxPeerReads | AttrMinRNRTimer,
		optional: AttrPKeyIndex | AttrAltPath | AttrAccess | AttrQKey | AttrExtensions,
	},
	{ReadyToReceive, ReadyToSend}: {required: AttrSendPSN | RequesterAttrs, optional: runningAttrs},
	{ReadyToSend, ReadyToSend}:    {optional: runningAttrs},
	{ReadyToSend, SendQueueDrain}: {optional: AttrNotifyDrained},
	{SendQueueDrain, ReadyToSend}: {optional: runningAttrs},
	{SendQueueDrain, SendQueueDrain}: {
		optional: initAttrs | RequesterAttrs | AttrPath | AttrAltPath | AttrMigration | AttrMinRNRTimer | AttrMaxPeerReads,
	},
	{SendQueueError, ReadyToSend}: {optional: AttrCurrentState | AttrAccess | AttrQKey},
}

// CheckTransition applies the standard's table of required and optional attributes (IBA 11.2.5.2).
func CheckTransition(t QPType, from, to State, mask AttrMask) error {
	r, ok := transitions[[2]State{from, to}]
	if !ok && to != Reset && (to != Error || from == Reset) {
		return Errorf(ErrInvalid, "a QP cannot go from %s to %s", from, to)
	}
	required, allowed := r.required&typeAttrs[t], (r.required|r.optional)&typeAttrs[t]|AttrState
	if from == SendQueueDrain && !t.Reliable() {
		allowed &^= AttrPort
	}
	if missing := required &^ mask; missing != 0 {
		return Errorf(ErrInvalid, "a %s QP needs %s to go from %s to %s", t, missing, from, to)
	}
	if extra := mask &^ allowed; extra != 0 {
		return Errorf(ErrInvalid, "a %s QP does not take %s in going from %s to %s", t, extra, from, to)
	}
	return nil
}

// AttrsToReach returns what a type of QP takes to go up to a state from the one before it.
func AttrsToReach(t QPType, to State) AttrMask {
	r := transitions[[2]State{to - 1, to}]
	return AttrState | (r.required|r.optional&AttrExtensions)&typeAttrs[t]
}
