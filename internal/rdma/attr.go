package rdma

import (
	"net"
	"net/netip"
	"slices"
)

// QPType is a QP's transport service.
type QPType uint8

// The types.
const (
	RC QPType = iota
	UC
	UD
	XRCInitiator
	XRCTarget
)

func (t QPType) String() string {
	if t > XRCTarget {
		return "unknown type"
	}
	return [...]string{"RC", "UC", "UD", "XRC initiator", "XRC target"}[t]
}

// Sends reports whether the type has a send queue.
func (t QPType) Sends() bool { return t != XRCTarget }

// Receives reports whether the type has a receive queue, or an SRQ in its place.
func (t QPType) Receives() bool { return t <= UD }

// Reliable reports whether the type's messages are acknowledged.
func (t QPType) Reliable() bool { return t != UC && t != UD }

// State is a QP's state (IBA 10.3.1). The values are those of libibverbs.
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

// Sending reports whether a QP in the state works on its send queue.
func (s State) Sending() bool { return s == ReadyToSend || s == SendQueueDrain }

// Responding reports whether a QP in the state takes requests.
func (s State) Responding() bool { return s >= ReadyToReceive && s != Error }

// MigrationState is where a QP is in automatic path migration. The values are
// those of libibverbs.
type MigrationState uint8

// The migration states.
const (
	Migrated MigrationState = iota
	Rearm
	Armed
)

// Extensions is a set of a provider's additions to the standard wire.
type Extensions uint32

// Attr holds the attributes of a QP, but for its states and its paths.
type Attr struct {
	Access                           Access
	QKey                             QKey
	MTU                              MTU
	PeerQPN                          QPN
	RecvPSN, SendPSN                 PSN
	MaxReads, MaxPeerReads           int
	Extensions                       Extensions
	PKey                             PKey
	Timeout                          uint8
	Retries, RNRRetries, MinRNRTimer uint8
}

// Path is an address vector.
type Path struct {
	Local, Peer  netip.Addr
	FlowLabel    uint32
	TrafficClass uint8
	HopLimit     uint8
	ServiceLevel uint8
}

// Check says why no provider could take the path, if none could.
func (p *Path) Check() error {
	switch {
	case !p.Peer.IsValid() || p.Peer.IsUnspecified():
		return Errorf(ErrInvalid, "the path has no peer address")
	case p.Local.IsValid() && p.Local.Is4() != p.Peer.Is4():
		return Errorf(ErrInvalid, "addresses %s and %s are of different IP versions", p.Local, p.Peer)
	case p.FlowLabel >= 1<<20:
		return Errorf(ErrInvalid, "flow label %#x has more than 20 bits", p.FlowLabel)
	case p.ServiceLevel > 15:
		return Errorf(ErrInvalid, "service level %d is more than 15", p.ServiceLevel)
	default:
		return nil
	}
}

// An Address is a Path to which a provider has found the way.
type Address interface {
	// Path returns the path, with Local filled in.
	Path() Path
	// Release stops following changes of the way. Work that is posted is still sent.
	Release()
}

// Port describes an interface as an RDMA port.
type Port struct {
	Index     int
	MAC       net.HardwareAddr
	Up        bool
	MTU       MTU
	LinkMTU   int
	Addresses []netip.Addr
	PKeys     []PKey
	IWARP     bool
}

// Announce raises the events by which the port differs from what it was.
func (p Port) Announce(was Port, raise func(EventType)) {
	raiseIf := func(changed bool, t EventType) {
		if changed {
			raise(t)
		}
	}
	raiseIf(p.Up && !was.Up, EventPortUp)
	raiseIf(!p.Up && was.Up, EventPortDown)
	raiseIf(!slices.Equal(p.Addresses, was.Addresses), EventAddressesChanged)
	raiseIf(!slices.Equal(p.PKeys, was.PKeys), EventPKeysChanged)
}
