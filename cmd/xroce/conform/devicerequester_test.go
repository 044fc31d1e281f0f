package conform

import (
	"bytes"
	"time"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
)

// modelRequester has one request, of which the first done packets are answered.
type modelRequester struct {
	outstanding, waitsForRNR  bool
	first                     wire.PSN
	length, packets, done     int
	sent, retries, rnrRetries int
	due                       time.Time
}

func (m *model) post(psn wire.PSN) {
	length := m.needs.length(modelMTU)
	m.modelRequester = modelRequester{
		outstanding: m.needs.request != wire.Undefined, first: psn, length: length, packets: int(modelMTU.Packets(uint32(length))),
		retries: 7, rnrRetries: 7,
	}
	if m.needs.fewRetries && !m.breaks("requester-retry-limit", "requester-rnr-limit") {
		m.retries, m.rnrRetries = fewRetries, fewRetries
	}
	if m.breaks("requester-send") {
		m.first = psn.Add(1)
	}
	if m.outstanding {
		m.transmit()
	}
}

func (m *model) transmit() {
	operation, mtu := m.needs.request, int(modelMTU)
	m.sent++
	m.due = m.now.Add(modelTimeout)
	for n := m.done; n < m.packets; n++ {
		h := wire.Header{Opcode: wire.OpcodeFor(wire.RC, operation, positionOf(n*mtu, m.length)), PSN: m.first.Add(uint32(n)), Length: uint32(m.length), Operand: 1}
		payload := bytes.Repeat([]byte{1}, min(mtu, m.length-n*mtu))
		switch {
		case m.breaks("requester-segments"):
			payload = payload[4:]
		case m.breaks("requester-psn-wrap"):
			h.PSN = max(h.PSN, 1)
		case m.breaks("requester-timeout", "requester-atomic-timeout"):
			payload[0], h.Operand = byte(m.sent), uint64(m.sent)
		}
		if operation >= wire.Read {
			m.transmitFetch(h, payload)
			return
		}
		m.emit(h, payload)
	}
}

func (m *model) transmitFetch(h wire.Header, payload []byte) {
	h.Opcode = wire.OpcodeFor(wire.RC, m.needs.request, wire.Only)
	if skipped := m.done * int(modelMTU); !m.breaks("requester-read-hole") {
		h.Address, h.Length = uint64(skipped), uint32(m.length-skipped)
	}
	if !m.breaks("requester-read") {
		payload = nil
	}
	m.emit(h, payload)
}

func (m *model) expire() {
	if !m.waitsForRNR {
		m.retries--
	}
	m.waitsForRNR = false
	if m.failed = m.retries < 0; !m.failed {
		m.transmit()
	}
}

func (m *model) takeResponse(p *rawport.Packet) {
	n := int(p.PSN.Sub(m.first))
	if !m.outstanding {
		m.failed = m.breaks("ghost-ack-idle")
		return
	}
	switch {
	case n >= m.packets:
		m.outstanding = !m.breaks("requester-ghost-ack")
	case n < m.done:
		m.outstanding = !m.breaks("requester-stale-ack")
	case operationOf(p) != wire.Acknowledge && n == m.done:
		m.done++
		m.outstanding = m.done < m.packets
	case p.Syndrome.IsAck() && m.needs.request >= wire.Read:
		m.outstanding = !m.breaks("requester-ack-is-no-data")
		m.due = m.now
	case p.Syndrome.IsAck():
		m.outstanding = n+1 < m.packets || m.breaks("requester-ack")
	default:
		m.takeNak(p.Syndrome, n)
	}
}

func (m *model) takeNak(syndrome wire.Syndrome, n int) {
	switch {
	case syndrome.IsRNR() && !m.breaks("requester-rnr-wait"):
		m.rnrRetries--
		m.failed, m.waitsForRNR, m.due = m.rnrRetries < 0, true, m.now.Add(syndrome.RNRDelay())
	case syndrome.IsRNR(), m.breaks("requester-fatal-nak", "requester-goes-back"):
		m.due = m.now
	case syndrome == wire.NakSequence:
		m.done, m.due = n, m.now
	default:
		m.failed = true
	}
}
