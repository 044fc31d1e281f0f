package verbs

import (
	"errors"
	"time"

	"github.com/xroce/xroce/internal/rdma"
)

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
	if err := d.enter(&qp.closed); err != nil {
		return QPInfo{}, err
	}
	defer d.engine.Leave()
	d.engine.Receive()
	live := qp.provider.Query()
	info := QPInfo{
		Attr: qp.merged(&Attr{}, 0), Draining: qp.common.State == rdma.SendQueueDrain && !live.Drained,
		Requests: live.Requests, RoundTrip: live.RoundTrip, Resends: live.Resends,
		RateLimit: live.RateLimit, CongestionReports: live.CongestionReports, Err: qp.common.Err,
	}
	info.State, info.CurrentState = State(qp.common.State), State(qp.common.State)
	info.SendPSN, info.RecvPSN = live.SendPSN, live.RecvPSN
	info.Path, info.AltPath = Path(live.Path), Path(live.AltPath)
	info.Migration, info.Extensions = MigrationState(live.Migration), Extensions(live.Extensions)
	if status, ok := errors.AsType[rdma.Status](info.Err); ok {
		info.Err = rdma.Reword(Status(status), info.Err)
	}
	return info, nil
}
