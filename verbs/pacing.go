package verbs

import (
	"cmp"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/pacer"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/verbs/congestion"
)

// Rate is in bits per second of Ethernet frames on the standard wire, from the
// destination address to the ICRC. 0 means no limit.
type Rate = congestion.Rate

const (
	// A rate limit makes up for a process that was descheduled, to hold its average.
	// A congestion controller's rate does not: that burst would be the congestion.
	limitCatchUp      = 5 * time.Millisecond
	controllerCatchUp = 50 * time.Microsecond
	// pausePoll is how often a paused QP looks for a frame that ends the pause early.
	pausePoll = 20 * time.Microsecond

	cnpInterval     = 50 * time.Microsecond
	cnpTrafficClass = 48 << 2
	cnpPriority     = 6
)

// pacing is what holds one QP back.
type pacing struct {
	controller        congestion.Controller
	limit, controlled pacer.Pacer
	window            int
	// exempt is set for a turn of READ responses that the controller does not pace.
	exempt bool
	// pacedUntil is when the QP gets its next turn, or 0 if it is not waiting.
	pacedUntil mono.Time
	// answersHadTurn is set if READ responses spent the last allowance of a pacer.
	answersHadTurn bool
	nextCNP        mono.Time
}

// SetRateLimit limits what the QP sends, and what it fetches by READs.
func (qp *QP) SetRateLimit(limit Rate) error {
	d := qp.dev
	if err := d.enterOpen(&qp.closed); err != nil {
		return err
	}
	defer d.leave()
	qp.limit.SetRate(limit, d.now())
	qp.resume()
	return nil
}

// SetRateLimit limits all of the device's QPs together. They share it equally.
func (d *Device) SetRateLimit(limit Rate) error {
	if err := d.enter(); err != nil {
		return err
	}
	defer d.leave()
	d.limit.SetRate(limit, d.now())
	return nil
}

// SetCongestion chooses the congestion control of the QPs that are connected, and
// the AHs that are made, from now on. The default is that of xroce attach --cc.
func (d *Device) SetCongestion(algorithm congestion.Algorithm) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.algorithm = algorithm
}

func (d *Device) newController(mtu MTU, p *path) congestion.Controller {
	if p != nil && p.route.Loopback {
		return nil
	}
	const headers = 58 // over IPv4
	flow := congestion.Flow{PacketBytes: int(cmp.Or(mtu, d.portMTU)) + headers, MaxWindow: requester.Window}
	if d.clock == nil {
		flow.PacketTime = packetTime()
	}
	return d.algorithm(flow)
}

// packetTime is judged by the longest packet's ICRC. It matters on an emulated CPU,
// where that is about a quarter of a packet's cost and a hundred times slower.
var packetTime = sync.OnceValue(func() time.Duration {
	packet, fastest := make([]byte, wire.MaxMTU), time.Duration(math.MaxInt64)
	for range 8 {
		began := mono.Now()
		wire.ICRC(packet)
		fastest = min(fastest, mono.Now().Sub(began))
	}
	return 4 * fastest
})

// allowance returns how many bytes the QP may start to send on a path. If none,
// it books the QP's next turn.
func (qp *QP) allowance(p *path, responses bool, now mono.Time) int {
	d := qp.dev
	qp.window, qp.exempt = requester.Window, false
	if qp.controller != nil {
		limits := qp.controller.Limits(time.Duration(now))
		qp.window = min(cmp.Or(limits.Window, requester.Window), requester.Window)
		qp.controlled.SetRate(limits.Rate, now)
		qp.exempt = responses && limits.RequestsOnly
	}
	own, ownAt := qp.limit.Allowance(now, limitCatchUp)
	shared, sharedAt := d.limit.Allowance(now, limitCatchUp)
	controlled, controlledAt := math.MaxInt, mono.Time(0)
	if !qp.exempt {
		controlled, controlledAt = qp.controlled.Allowance(now, controllerCatchUp)
	}
	at := max(ownAt, sharedAt, controlledAt)
	if until := mono.Time(atomic.LoadUint64(&d.state.Pauses.Until[p.priority()])); until > now && !p.route.Loopback {
		at = max(at, min(until, now.Add(pausePoll)))
		qp.limit.Idle()
		qp.controlled.Idle()
		d.limit.Idle()
	}
	if at != 0 {
		qp.pacedUntil = at
		d.timers.ensure(qp, at)
		return 0
	}
	return min(own, shared, controlled)
}

// spend pays for a turn. more says whether the QP has packets left.
func (qp *QP) spend(t *turn, more bool, now mono.Time) {
	d := qp.dev
	qp.limit.Spend(t.wireBytes, more)
	if !qp.exempt {
		qp.controlled.Spend(t.wireBytes, more)
	}
	d.limit.Spend(t.wireBytes, more || !d.requesting.empty())
	if qp.controller != nil {
		qp.controller.Sent(time.Duration(now), t.wireBytes)
	}
	qp.shared.Report.Packets += uint64(t.frames)
	qp.shared.Report.Bytes += uint64(t.payload)
}

// resume ends a wait for the pacers.
func (qp *QP) resume() {
	qp.pacedUntil = 0
	if qp.answers.Len() > 0 {
		qp.dev.answering.push(&qp.answerLink)
	}
	qp.advance()
}

func (qp *QP) notified(now mono.Time) {
	if qp.controller != nil {
		qp.controller.Notified(time.Duration(now))
	}
}

// handleMark answers a packet that a switch has marked with a CNP to its sender.
func (qp *QP) handleMark(record *maps.Record, payload []byte, now mono.Time) {
	d, operation := qp.dev, wire.Opcode(record.Opcode).Layout().Operation
	qp.congestionReports++
	if operation > wire.ReadResponse || now < qp.nextCNP || !qp.responding() || !d.makeRoom() {
		return
	}
	h := wire.Header{Opcode: wire.OpcodeCNP, PKey: qp.pkey, DestQPN: qp.attr.PeerQPN}
	var e wire.Envelope
	if qp.config.Type == UD {
		// There may be no route to the sender, and none can be waited for here.
		grh, ok := wire.ParseGRH(payload)
		if !ok || grh.Dest.IsMulticast() {
			return
		}
		e = wire.Envelope{SourceMAC: d.port.MAC, VLAN: wire.VLAN(record.Operand >> 48), Source: grh.Dest, Dest: grh.Source}
		for i := range e.DestMAC {
			e.DestMAC[i] = byte(record.Operand >> (8 * i))
		}
		e.HopLimit, e.SourcePort = defaultHopLimit, wire.SourcePort(0, qp.number, QPN(record.SourceQpn))
		h.DestQPN = QPN(record.SourceQpn)
	} else {
		e = qp.path().envelope()
	}
	e.TrafficClass, e.Priority = cnpTrafficClass, cnpPriority
	d.cnpPath.template = e.Template()
	t := d.startTurn()
	t.reserve(&d.cnpPath, &h, 0, bundling{})
	t.commit(h.Opcode, 0)
	t.close()
	d.counters.CnpSent++
	qp.nextCNP = now.Add(cnpInterval)
	if operation == wire.ReadResponse {
		qp.notified(now) // the window of READs is this end's to shrink
	}
}
