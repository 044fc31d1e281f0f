package verbs

import (
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce"
)

// State is a QP's state. The values are those of libibverbs.
type State uint8

// The states.
const (
	Reset          = State(rdma.Reset)
	Init           = State(rdma.Init)
	ReadyToReceive = State(rdma.ReadyToReceive)
	ReadyToSend    = State(rdma.ReadyToSend)
	SendQueueDrain = State(rdma.SendQueueDrain)
	SendQueueError = State(rdma.SendQueueError)
	Error          = State(rdma.Error)
)

func (s State) String() string { return rdma.State(s).String() }

// MigrationState is where a QP is in automatic path migration. The values are
// those of libibverbs.
type MigrationState uint8

const (
	// Migrated is the state with no alternate path in play. Setting it on an
	// Armed QP moves the connection at once.
	Migrated = MigrationState(rdma.Migrated)
	// Rearm offers migration to the peer. Set it once an AltPath is loaded.
	Rearm = MigrationState(rdma.Rearm)
	// Armed follows when the peer has done the same. The QP then moves to the
	// alternate path when its retries run out, or when the peer does.
	Armed = MigrationState(rdma.Armed)
)

// Extensions is a set of xroce's additions to the wire of reliable connections.
// Both ends of a connection must use the same set: what each has offered.
type Extensions uint32

const (
	// Selective keeps packets that arrive out of order, and resends only the holes.
	Selective = Extensions(roce.Selective)
	// Bundles puts packets that are ready together into one frame.
	Bundles = Extensions(roce.Bundles)

	// AllExtensions is what this version offers.
	AllExtensions = Selective | Bundles
)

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
	// Extensions must be the same at both ends. Without AttrExtensions, two xroce ends agree on them.
	Extensions Extensions
}

// AttrMask is a set of the fields of Attr. The values are those of libibverbs.
type AttrMask uint32

// The fields.
const (
	AttrState         = AttrMask(rdma.AttrState)
	AttrCurrentState  = AttrMask(rdma.AttrCurrentState)
	AttrNotifyDrained = AttrMask(rdma.AttrNotifyDrained)
	AttrAccess        = AttrMask(rdma.AttrAccess)
	AttrPKeyIndex     = AttrMask(rdma.AttrPKeyIndex)
	AttrPort          = AttrMask(rdma.AttrPort)
	AttrQKey          = AttrMask(rdma.AttrQKey)
	AttrPath          = AttrMask(rdma.AttrPath)
	AttrMTU           = AttrMask(rdma.AttrMTU)
	AttrTimeout       = AttrMask(rdma.AttrTimeout)
	AttrRetries       = AttrMask(rdma.AttrRetries)
	AttrRNRRetries    = AttrMask(rdma.AttrRNRRetries)
	AttrRecvPSN       = AttrMask(rdma.AttrRecvPSN)
	AttrMaxReads      = AttrMask(rdma.AttrMaxReads)
	AttrAltPath       = AttrMask(rdma.AttrAltPath)
	AttrMinRNRTimer   = AttrMask(rdma.AttrMinRNRTimer)
	AttrSendPSN       = AttrMask(rdma.AttrSendPSN)
	AttrMaxPeerReads  = AttrMask(rdma.AttrMaxPeerReads)
	AttrMigration     = AttrMask(rdma.AttrMigration)
	AttrPeerQPN       = AttrMask(rdma.AttrPeerQPN)

	// AttrExtensions is xroce's own, and optional on the way to ReadyToReceive.
	AttrExtensions = AttrMask(rdma.AttrExtensions)
)

func (m AttrMask) String() string { return rdma.AttrMask(m).String() }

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
	take(mask&AttrRecvPSN, &a.RecvPSN, changes.RecvPSN&rdma.MaxPSN)
	take(mask&AttrSendPSN, &a.SendPSN, changes.SendPSN&rdma.MaxPSN)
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
