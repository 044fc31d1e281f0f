// Package describe puts a context's shared records into words and numbers for
// people. The application writes those records, so no value in them is trusted.
package describe

import (
	"cmp"
	"fmt"
	"strings"
	"time"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// A Context is one application's records, as one reader may see them.
type Context struct {
	*maps.State
	// ShowKeys says that the reader is root or the owner.
	ShowKeys bool
}

type namedBit struct {
	bit  uint32
	name string
}

var extensionNames = []namedBit{{maps.ExtensionSelective, "selective"}, {maps.ExtensionBundles, "bundles"}}

func namesOf(bits uint32, table []namedBit) []string {
	names := []string{}
	for _, entry := range table {
		if bits&entry.bit != 0 {
			names = append(names, entry.name)
		}
	}
	return names
}

// ListQPs describes the QPs in the order of their numbers. It leaves each Holder empty.
func (c Context) ListQPs() []protocol.QPStatus {
	var list []protocol.QPStatus
	for i := range c.QPs {
		if c.QPs[i].Report.Exists != 0 {
			list = append(list, c.QP(i))
		}
	}
	return list
}

// QP describes one of those.
func (c Context) QP(index int) protocol.QPStatus {
	record := new(c.QPs[index]) // a copy holds still
	report, responder := &record.Report, &record.Responder
	kind, state := rdma.QPType(report.Type), rdma.State(report.State)
	qp := protocol.QPStatus{
		QPN: c.Slot.QPN(index), Type: kind.String(), State: state.String(), PD: record.Pd,
		SentPackets: report.Packets, SentBytes: report.Bytes, Resends: report.Resends,
	}
	if state < rdma.ReadyToReceive {
		return qp // the rest is left from the record's last use
	}
	qp.NextPSN, qp.UnackedPSN, qp.ExpectedPSN = psn(report.NextPsn), psn(report.UnackedPsn), psn(responder.ExpectedPsn)
	qp.Window, qp.Rate, qp.RoundTrip = report.Window, report.Rate, time.Duration(report.RoundTripNs)
	qp.ReceivedPackets, qp.ReceivedBytes = responder.Packets, responder.Bytes
	if ends, ok := pathEnds(&record.Paths[record.Routing&maps.RoutingCurrent]); ok && kind != rdma.UD {
		qp.Local, qp.Peer, qp.PeerQPN, qp.MTU = ends.Source, ends.Dest, wire.QPN(record.PeerQpn), wire.MTU(record.Mtu)
		qp.Extensions = namesOf(uint32(record.Extensions), extensionNames)
	}
	if state == rdma.Error || state == rdma.SendQueueError {
		qp.Error = c.failure(record.Trouble(qp.Peer))
	} else {
		qp.Waiting = waiting(record, &qp)
	}
	return qp
}

func psn(n uint32) wire.PSN { return wire.PSN(n) & wire.MaxPSN }

func pathEnds(path *maps.Path) (wire.Envelope, bool) {
	var grh [wire.GRHLen]byte
	if header := path.Network[:]; header[0]>>4 == 6 {
		copy(grh[:], header)
	} else {
		copy(grh[wire.GRHLen/2:], header)
	}
	return wire.ParseGRH(grh[:])
}

func waiting(record *maps.QP, qp *protocol.QPStatus) string {
	first := psn(record.FirstPsn - 1)
	switch report := &record.Report; {
	case report.PeerNotReady != 0:
		return "RNR: the peer has no receive posted"
	case report.RetriesUsed != 0:
		return fmt.Sprintf("retry %d: %s", report.RetriesUsed, record.Trouble(qp.Peer).DescribeStall())
	case record.FirstPsn != 0 && first != qp.ExpectedPSN && acceptedNothing(&record.Responder) && rdma.QPType(report.Type).Reliable():
		return unexpectedStart(first, qp.ExpectedPSN)
	}
	return ""
}

// unexpectedStart explains the PSN of the first request that came to a QP which has accepted none.
func unexpectedStart(first, expected wire.PSN) string {
	switch ahead := first.Sub(expected); {
	case ahead == -maps.ProbeAge:
		return "the peer's short probes arrive, but not its requests: a link on the path may have too small an MTU"
	case ahead > 0 && ahead < requester.Window:
		return fmt.Sprintf("the first request that came had PSN %d, but this QP expects %d: the starting PSNs differ, or the packets before it are lost", first, expected)
	}
	return fmt.Sprintf("wrong PSN: the peer's first request had PSN %d, but this QP expects %d; give both ends the same starting PSN", first, expected)
}

// acceptedNothing allows for the MSN's wrapping. Packets also counts those that were only answered.
func acceptedNothing(r *maps.Responder) bool {
	return r.Msn == 0 && wire.Operation(r.Operation) == wire.Undefined && r.Packets <= uint64(wire.MaxPSN)
}

// ListFailures describes the last failure of each QP record, whether or not its QP still
// exists. It leaves each Holder empty.
func (c Context) ListFailures() []protocol.QPFailure {
	if c.Context.Counters.QpErrors == 0 {
		return nil // and the records' pages stay untouched
	}
	var list []protocol.QPFailure
	for i := range c.QPs {
		if f := c.QPs[i].LastFailure(); f != nil {
			list = append(list, protocol.QPFailure{
				Time: time.Unix(0, int64(f.At)), QPN: c.Slot.QPN(i), Type: rdma.QPType(f.Type).String(),
				Peer: f.PeerAddr(), PeerQPN: wire.QPN(f.PeerQpn), Error: c.failure(f),
			})
		}
	}
	return list
}

func (c Context) failure(f *maps.Failure) string {
	if f.Fault == maps.FaultNone {
		return f.Describe()
	}
	key := wire.Key(f.Detail)
	shown := key
	if !c.ShowKeys {
		shown = 0
	}
	text := maps.DescribeFault(f.Fault, shown)
	switch record := c.Keys[maps.KeyIndex(key)]; {
	case text == "":
		return fmt.Sprintf("fault %d", f.Fault)
	case record.Key != uint32(key) || record.Access&maps.AccessLive == 0:
		return text
	case f.Fault == maps.FaultRights:
		allowed := strings.Join(namesOf(record.Access, remoteOperations), " and ")
		return text + "; it allows " + cmp.Or(allowed, "nothing remote")
	case f.Fault == maps.FaultRange:
		return fmt.Sprintf("%s, which has %d bytes", text, record.Length)
	}
	return text
}

var remoteOperations = []namedBit{
	{maps.AccessRemoteWrite, "WRITEs"},
	{maps.AccessRemoteRead, "READs"},
	{maps.AccessRemoteAtomic, "atomics"},
	{maps.AccessFlushGlobal | maps.AccessFlushPersistent, "FLUSHes"},
}
