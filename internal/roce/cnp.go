package roce

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

const (
	cnpInterval     = 50 * time.Microsecond
	cnpTrafficClass = 48 << 2
	cnpPriority     = 6
)

// marks is a QP's notification point (RoCEv2, A17.9.3).
type marks struct {
	count   uint64
	nextCNP mono.Time
}

// notified follows news that a packet of the QP's own work was marked.
func (qp *QP) notified(psn rdma.PSN, now mono.Time) {
	qp.flow.notified(now)
	qp.sender.Marked(psn)
}

// answer sends a CNP to the sender of a packet that a switch has marked.
func (m *marks) answer(qp *QP, record *maps.Record, payload []byte, now mono.Time) {
	d, operation := qp.dev, wire.Opcode(record.Opcode).Layout().Operation
	m.count++
	if operation > wire.ReadResponse || now < m.nextCNP || !qp.State.Responding() || !d.scheduler.makeRoom() {
		return
	}
	h := wire.Header{Opcode: wire.OpcodeCNP, PKey: qp.Attr.PKey, DestQPN: qp.Attr.PeerQPN}
	var e wire.Envelope
	if qp.Type == rdma.UD {
		// There may be no route to the sender, and none can be waited for here.
		grh, ok := wire.ParseGRH(payload)
		if !ok || grh.Dest.IsMulticast() {
			return
		}
		h.DestQPN = rdma.QPN(record.SourceQpn)
		e = wire.Envelope{
			SourceMAC: d.port.MAC, VLAN: wire.VLAN(record.Operand >> 48), Source: grh.Dest, Dest: grh.Source,
			HopLimit: defaultHopLimit, SourcePort: wire.SourcePort(0, qp.Number, h.DestQPN),
		}
		for i := range e.DestMAC {
			e.DestMAC[i] = byte(record.Operand >> (8 * i))
		}
	} else {
		if qp.paths.current().route.Blocked {
			return
		}
		e = qp.paths.current().envelope()
	}
	e.TrafficClass, e.Priority = cnpTrafficClass, cnpPriority
	if qp.agreement.used&Selective != 0 {
		h.PSN = rdma.PSN(record.Psn) // which tells a QP that sprays of the lane
	}
	d.out.sendAlone(&e, &h, wire.Lane(record.Lane))
	d.counters.CnpSent++
	m.nextCNP = now.Add(cnpInterval)
	if operation == wire.ReadResponse {
		qp.notified(rdma.PSN(record.Psn), now) // the window of READs is this end's to shrink
	}
}
