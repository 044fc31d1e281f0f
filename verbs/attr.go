package verbs

import (
	"cmp"
	"math/bits"
	"strings"

	"github.com/xroce/xroce/internal/roce/wire"
)

// State is a QP's state. The values are those of libibverbs.
type State uint8

// The states.
const (
	Reset State = iota
	Init
	ReadyToReceive
	ReadyToSend
	SendQueueDrain
	SendQueueError
	Error
)

func (s State) String() string {
	if s > Error {
		return "unknown state"
	}
	return [...]string{"RESET", "INIT", "RTR", "RTS", "SQD", "SQErr", "ERR"}[s]
}

// Attr holds the standard's attributes of a QP. An AttrMask says which count.
type Attr struct {
	State, CurrentState State
	// NotifyDrained asks for EventSendQueueDrained on the way to SendQueueDrain.
	NotifyDrained bool
	// Access holds the remote operations that the QP serves.
	Access    Access
	PKeyIndex int
	// Port is always 1.
	Port          uint8
	QKey          QKey
	Path, AltPath Path
	Migration     MigrationState
	MTU           MTU
	PeerQPN       QPN
	// RecvPSN is the peer's first PSN, and SendPSN this QP's.
	RecvPSN, SendPSN PSN
	// Timeout is the ACK timeout, 4.096 µs times 2 to this power, or 0 for none.
	Timeout uint8
	// Retries and RNRRetries go up to 7. For RNRRetries, 7 means for ever.
	Retries, RNRRetries uint8
	// MinRNRTimer is the code, up to 31, of how long a peer waits for a receive.
	MinRNRTimer uint8
	// MaxReads and MaxPeerReads limit the READs and atomics that each end has outstanding.
	MaxReads, MaxPeerReads int
	// Extensions must be the same at both ends.
	Extensions Extensions
}

// AttrMask is a set of the fields of Attr. The values are those of libibverbs.
type AttrMask uint32

// The fields.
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
var typeAttrs = func() [len(qpTypeTable)]AttrMask {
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
	sendingAttrs = AttrTimeout | AttrRetries | AttrRNRRetries | AttrMaxReads
)

var transitions = map[[2]State]rule{
	{Reset, Init}: {required: initAttrs},
	{Init, Init}:  {optional: initAttrs},
	{Init, ReadyToReceive}: {
		required: AttrPath | AttrMTU | AttrPeerQPN | AttrRecvPSN | AttrMaxPeerReads | AttrMinRNRTimer,
		optional: AttrPKeyIndex | AttrAltPath | AttrAccess | AttrQKey | AttrExtensions,
	},
	{ReadyToReceive, ReadyToSend}: {required: AttrSendPSN | sendingAttrs, optional: runningAttrs},
	{ReadyToSend, ReadyToSend}:    {optional: runningAttrs},
	{ReadyToSend, SendQueueDrain}: {optional: AttrNotifyDrained},
	{SendQueueDrain, ReadyToSend}: {optional: runningAttrs},
	{SendQueueDrain, SendQueueDrain}: {
		optional: initAttrs | sendingAttrs | AttrPath | AttrAltPath | AttrMigration | AttrMinRNRTimer | AttrMaxPeerReads,
	},
	{SendQueueError, ReadyToSend}: {optional: AttrCurrentState | AttrAccess | AttrQKey},
}

// checkTransition applies the standard's table of required and optional attributes.
func checkTransition(t QPType, from, to State, mask AttrMask) error {
	r, ok := transitions[[2]State{from, to}]
	if !ok && to != Reset && (to != Error || from == Reset) {
		return errorf(ErrInvalid, "a QP cannot go from %s to %s", from, to)
	}
	required, allowed := r.required&typeAttrs[t], (r.required|r.optional)&typeAttrs[t]|AttrState
	if from == SendQueueDrain && !qpTypeTable[t].service.Reliable() {
		allowed &^= AttrPort
	}
	if missing := required &^ mask; missing != 0 {
		return errorf(ErrInvalid, "a %s QP needs %s to go from %s to %s", t, missing, from, to)
	}
	if extra := mask &^ allowed; extra != 0 {
		return errorf(ErrInvalid, "a %s QP does not take %s in going from %s to %s", t, extra, from, to)
	}
	return nil
}

// merge returns a with the masked fields of changes. The paths are kept apart.
func (a Attr) merge(changes *Attr, mask AttrMask) Attr {
	take(mask&AttrState, &a.State, changes.State)
	take(mask&AttrAccess, &a.Access, changes.Access)
	take(mask&AttrPKeyIndex, &a.PKeyIndex, changes.PKeyIndex)
	take(mask&AttrPort, &a.Port, changes.Port)
	take(mask&AttrQKey, &a.QKey, changes.QKey)
	take(mask&AttrMTU, &a.MTU, changes.MTU)
	take(mask&AttrTimeout, &a.Timeout, changes.Timeout)
	take(mask&AttrRetries, &a.Retries, changes.Retries)
	take(mask&AttrRNRRetries, &a.RNRRetries, changes.RNRRetries)
	// Programs pass 32 random bits, and devices use the low 24.
	take(mask&AttrRecvPSN, &a.RecvPSN, changes.RecvPSN&wire.MaxPSN)
	take(mask&AttrSendPSN, &a.SendPSN, changes.SendPSN&wire.MaxPSN)
	take(mask&AttrMaxReads, &a.MaxReads, changes.MaxReads)
	take(mask&AttrMinRNRTimer, &a.MinRNRTimer, changes.MinRNRTimer)
	take(mask&AttrMaxPeerReads, &a.MaxPeerReads, changes.MaxPeerReads)
	take(mask&AttrPeerQPN, &a.PeerQPN, changes.PeerQPN)
	take(mask&AttrExtensions, &a.Extensions, changes.Extensions)
	return a
}

func take[T any](selected AttrMask, field *T, value T) {
	if selected != 0 {
		*field = value
	}
}

// checkValues checks a merged Attr against the device.
func (d *Device) checkValues(a *Attr, mask AttrMask) error {
	switch {
	case a.Access&^anyAccess != 0:
		return errorf(ErrInvalid, "access flags %#x are unknown", uint32(a.Access&^anyAccess))
	case mask&AttrPort != 0 && a.Port != 1:
		return errorf(ErrInvalid, "there is no port %d: the device has only port 1", a.Port)
	case mask&AttrPKeyIndex != 0 && (a.PKeyIndex < 0 || a.PKeyIndex >= len(d.port.PKeys)):
		return errorf(ErrInvalid, "P_Key index %d is not in the table of %d; add keys with xroce attach --pkey", a.PKeyIndex, len(d.port.PKeys))
	case mask&AttrMTU != 0 && !a.MTU.Valid():
		return errorf(ErrInvalid, "path MTU %d is not 256, 512, 1024, 2048 or 4096", a.MTU)
	case mask&AttrMTU != 0 && a.MTU > d.portMTU:
		return errorf(ErrInvalid, "path MTU %d does not fit the link MTU of %d on %s; use %d, or raise the link MTU to %d",
			a.MTU, d.port.LinkMTU, d.name, d.portMTU, int(a.MTU)+wire.MaxOverhead)
	case a.Extensions&^AllExtensions != 0:
		return errorf(ErrInvalid, "extensions %#x are unknown", uint32(a.Extensions&^AllExtensions))
	case a.PeerQPN > wire.MulticastQPN:
		return errorf(ErrInvalid, "QP number %#x has more than 24 bits", uint32(a.PeerQPN))
	case a.Timeout > 31 || a.MinRNRTimer > 31:
		return errorf(ErrInvalid, "Timeout and MinRNRTimer are codes from 0 to 31")
	case a.Retries > 7 || a.RNRRetries > 7:
		return errorf(ErrInvalid, "Retries and RNRRetries go up to 7")
	}
	return cmp.Or(
		within("a READ depth", a.MaxReads, "MaxReads", MaxReads),
		within("a READ depth for the peer", a.MaxPeerReads, "MaxReads", MaxReads),
	)
}
