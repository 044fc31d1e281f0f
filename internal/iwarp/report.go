package iwarp

import (
	"encoding/json"
	"net/netip"
	"time"

	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/verbs/congestion"
)

// Traffic counts FPDUs, and their bytes from the length to the CRC.
type Traffic struct {
	SentFPDUs     uint64 `json:"tx_packets"`
	SentBytes     uint64 `json:"tx_bytes"`
	ReceivedFPDUs uint64 `json:"rx_packets"`
	ReceivedBytes uint64 `json:"rx_bytes"`
}

// traffic is a QP's, and also counts towards its device's.
type traffic struct {
	Traffic
	device *Traffic
}

func (t *traffic) sent(fpdu int) {
	for _, to := range [...]*Traffic{&t.Traffic, t.device} {
		to.SentFPDUs++
		to.SentBytes += uint64(fpdu)
	}
}

func (t *traffic) received(fpdu int) {
	for _, to := range [...]*Traffic{&t.Traffic, t.device} {
		to.ReceivedFPDUs++
		to.ReceivedBytes += uint64(fpdu)
	}
}

// Counters are a device's, under the names that xroce stats shows.
type Counters struct {
	Traffic
	// Writes counts system calls.
	Writes uint64 `json:"tx_calls"`
	// Connected counts those of the Connections that have not ended.
	Connections        uint64 `json:"connections"`
	Connected          uint64 `json:"connections_open"`
	BadCRCs            uint64 `json:"bad_crcs"`
	TerminatesSent     uint64 `json:"terminates_sent"`
	TerminatesReceived uint64 `json:"terminates_received"`
	// ReceiveWaits counts the messages that found no receive at first.
	ReceiveWaits uint64 `json:"receive_waits"`
	QPErrors     uint64 `json:"qp_errors"`
	Wakeups      uint64 `json:"wakeups"`
}

// ByName returns the counters under those names.
func (c *Counters) ByName() (counts map[string]uint64) {
	text, _ := json.Marshal(c) // neither can fail on numbers
	_ = json.Unmarshal(text, &counts)
	return counts
}

// Report is a device's state at one time.
type Report struct {
	Counters Counters
	QPs      []QPReport
}

// QPReport describes a QP.
type QPReport struct {
	Number      rdma.QPN
	State       rdma.State
	PD          rdma.DomainID
	Local, Peer netip.AddrPort
	Terms       Terms
	Traffic     Traffic
	RateLimit   congestion.Rate
	RoundTrip   time.Duration
	Resends     uint64
	// Waiting says what holds up a working QP, and Error why one has failed.
	Waiting, Error string
}

// Report needs no lock. That of a closed device is empty.
func (d *Device) Report() (report Report) {
	if !d.engine.Enter() {
		return report
	}
	defer d.engine.Unlock()
	report.Counters = d.counters
	for qp := range d.qps.All {
		r := QPReport{
			Number: qp.Number, State: qp.State, PD: qp.PD, Local: qp.local, Peer: qp.peer, Terms: qp.terms,
			Traffic: qp.traffic.Traffic, RateLimit: qp.limit, Waiting: qp.waiting(),
		}
		r.RoundTrip, r.Resends = qp.measured()
		if qp.Err != nil {
			r.Error = qp.Err.Error()
		}
		report.QPs = append(report.QPs, r)
	}
	return report
}

func (qp *QP) waiting() string {
	switch {
	case !qp.State.Sending():
		return ""
	case qp.stream.paused:
		return "a message has come, and no receive is posted"
	case qp.startup.held:
		return "the peer has yet to send its first FPDU"
	case qp.stream.blocked():
		return "TCP's send buffer is full"
	default:
		return ""
	}
}
