package protocol

import (
	"net/netip"
	"slices"
	"time"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// The messages of an AdminSession that look inside a device. QPs and MRs are
// listed by context, so that every reply fits in a message.
const (
	GetQPs ipc.Method[maps.Slot, []QPStatus] = "qps"
	GetMRs ipc.Method[maps.Slot, []MRStatus] = "mrs"
	// GetFailures returns the last MaxFailures, oldest first.
	GetFailures ipc.Method[ipc.None, []QPFailure] = "failures"

	// StartCapture is for root or the agent's user. Its reply carries a ring buffer of
	// maps.Captured frames, or in socket mode a socket with one in each message. That
	// fills until StopCapture or the end of the session.
	StartCapture ipc.Method[ipc.None, ipc.None] = "start capture"
	// StopCapture returns how many frames found the ring full.
	StopCapture ipc.Method[ipc.None, uint64] = "stop capture"
)

// Holder says whose a QP or an MR is.
type Holder struct {
	Interface string    `json:"interface,omitzero"`
	Context   maps.Slot `json:"context,omitzero"`
	PID       int       `json:"pid"`
	// Command is chosen by the process: escape it before showing it.
	Command string `json:"command"`
}

// QPStatus describes a QP. It is what `xroce qp --json` prints. The numbers are
// read from the application's memory while it runs, so they may be of different
// moments, and are only as true as the application.
type QPStatus struct {
	Holder
	QPN   wire.QPN `json:"qpn"`
	Type  string   `json:"type"`
	State string   `json:"state"`
	PD    uint32   `json:"pd"`

	Local      netip.Addr `json:"local,omitzero"`
	Peer       netip.Addr `json:"peer,omitzero"`
	PeerQPN    wire.QPN   `json:"peer_qpn,omitzero"`
	MTU        wire.MTU   `json:"mtu,omitzero"`
	Extensions []string   `json:"extensions,omitzero"`

	NextPSN     wire.PSN `json:"next_psn"`
	UnackedPSN  wire.PSN `json:"unacked_psn"`
	ExpectedPSN wire.PSN `json:"expected_psn"`
	Window      uint32   `json:"window"`
	// Rate is what the QP is paced at, in bits per second, or 0 if it is not.
	Rate      uint64        `json:"rate"`
	RoundTrip time.Duration `json:"rtt_ns"`

	SentPackets     uint64 `json:"tx_packets"`
	SentBytes       uint64 `json:"tx_bytes"`
	ReceivedPackets uint64 `json:"rx_packets"`
	ReceivedBytes   uint64 `json:"rx_bytes"`
	Resends         uint64 `json:"resends"`

	// Waiting says what holds up a working QP, and Error why one has failed.
	Waiting string `json:"waiting,omitzero"`
	Error   string `json:"error,omitzero"`
}

// MaxFailures is how many failures of QPs an agent remembers.
const MaxFailures = 256

// LastFailures returns the last MaxFailures of a list.
func LastFailures(all []QPFailure) []QPFailure {
	return slices.Clone(all[max(0, len(all)-MaxFailures):])
}

// QPFailure describes a QP that failed, and may be gone. It is what `xroce qp --failed
// --json` prints.
type QPFailure struct {
	Holder
	Time    time.Time  `json:"time"`
	Exited  bool       `json:"exited"`
	QPN     wire.QPN   `json:"qpn"`
	Type    string     `json:"type"`
	Peer    netip.Addr `json:"peer,omitzero"`
	PeerQPN wire.QPN   `json:"peer_qpn,omitzero"`
	Error   string     `json:"error"`
}

// MRStatus describes a memory region or a bound window. It is what `xroce mr
// --json` prints.
type MRStatus struct {
	Holder
	// Kind is "region", "window 1" or "window 2".
	Kind string `json:"kind"`
	PD   uint32 `json:"pd"`
	// Key and Address are nil for all but root and the owner.
	Key     *wire.Key `json:"key"`
	Address *uint64   `json:"address"`
	Length  uint64    `json:"length"`
	Access  []string  `json:"access"`
	// Memory is "device" if XDP reaches it, and "process" if only the library does.
	Memory string `json:"memory"`
}
