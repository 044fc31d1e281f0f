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
			record := c.QPs[i] // a copy holds still
			list = append(list, c.qp(i, &record))
		}
	}
	return list
}

func (c Context) qp(index int, record *maps.QP) protocol.QPStatus {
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
		qp.Extensions = namesOf(record.Extensions, extensionNames)
	}
	if state == rdma.Error || state == rdma.SendQueueError {
		qp.Error = c.failure(report)
	} else {
		qp.Waiting = waiting(record)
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

func waiting(record *maps.QP) string {
	switch report := &record.Report; {
	case report.PeerNotReady != 0:
		return "RNR: the peer has no receive posted"
	case report.RetriesUsed != 0:
		return fmt.Sprintf("the peer does not answer: retry %d", report.RetriesUsed)
	}
	return ""
}

func (c Context) failure(report *maps.Report) string {
	if report.FailedFault == maps.FaultNone {
		if report.FailedStatus == uint8(rdma.Success) {
			return "the program or a disconnection put the QP in the error state"
		}
		return rdma.Status(report.FailedStatus).Error()
	}
	key := wire.Key(report.FailedKey)
	shown := key
	if !c.ShowKeys {
		shown = 0
	}
	text := maps.DescribeFault(report.FailedFault, shown)
	switch record := c.Keys[maps.KeyIndex(key)]; {
	case text == "":
		return fmt.Sprintf("fault %d", report.FailedFault)
	case record.Key != uint32(key) || record.Access&maps.AccessLive == 0:
		return text
	case report.FailedFault == maps.FaultRights:
		allowed := strings.Join(namesOf(record.Access, remoteOperations), " and ")
		return text + "; it allows " + cmp.Or(allowed, "nothing remote")
	case report.FailedFault == maps.FaultRange:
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
