package verbs

import "time"

// QPInfo is the state of a QP. SendPSN and RecvPSN are the next ones to be used.
type QPInfo struct {
	Attr
	// Draining is set in SendQueueDrain until the last message has completed.
	Draining bool
	// Requests counts the request packets that the QP has accepted.
	Requests  uint64
	RoundTrip time.Duration
	Resends   uint64
	// RateLimit is what SetRateLimit set.
	RateLimit Rate
	// CongestionReports counts the CE marks that XDP passed on.
	CongestionReports uint64
	// Err is why the QP failed, if it has.
	Err error
}

// Query returns the state of the QP.
func (qp *QP) Query() (QPInfo, error) {
	d := qp.dev
	if err := d.enterOpen(&qp.closed); err != nil {
		return QPInfo{}, err
	}
	defer d.leave()
	d.drain(d.now())
	info := QPInfo{
		Attr: qp.attr, Draining: qp.attr.State == SendQueueDrain && !qp.requester.Drained(),
		RoundTrip: qp.requester.RoundTrip(), Resends: qp.shared.Report.Resends, CongestionReports: qp.congestionReports, Err: qp.err,
		RateLimit: qp.limit.Rate,
	}
	info.CurrentState = info.State
	if qp.attr.State >= ReadyToReceive {
		info.RecvPSN, info.Requests = PSN(qp.shared.Responder.ExpectedPsn), qp.shared.Responder.Packets
	}
	if qp.sending() {
		info.SendPSN = qp.requester.NextPSN()
	}
	if p := qp.path(); p != nil {
		info.Path = p.Path
	}
	if p := qp.paths[qp.current^1]; p != nil {
		info.AltPath = p.Path
	}
	return info, nil
}

// report keeps the record that xroce qp shows up to date.
func (qp *QP) report() {
	r, report := &qp.requester, &qp.shared.Report
	notReady, retries := r.Waiting()
	report.State, report.RetriesUsed, report.PeerNotReady = uint8(qp.attr.State), retries, 0
	if notReady {
		report.PeerNotReady = 1
	}
	report.NextPsn, report.UnackedPsn, report.Window = uint32(r.NextPSN()), uint32(r.UnackedPSN()), uint32(qp.window)
	report.RoundTripNs = uint64(r.RoundTrip())
	if report.Rate = uint64(qp.limit.Rate); report.Rate == 0 || qp.controlled.Rate != 0 && qp.controlled.Rate < qp.limit.Rate {
		report.Rate = uint64(qp.controlled.Rate)
	}
}
