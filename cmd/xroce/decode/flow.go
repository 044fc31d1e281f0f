package decode

import (
	"fmt"
	"net/netip"
	"slices"

	"github.com/xroce/xroce/internal/roce/wire"
)

// A Flow is all that one address sends to one QP. A connection is two of them,
// so the NAKs that a flow draws are counted in its opposite.
type Flow struct {
	Source  netip.Addr `json:"src"`
	Dest    netip.Addr `json:"dst"`
	DestQPN wire.QPN   `json:"dest_qp"`
	// SeenAt tells apart the views of a capture that has the flow more than once.
	SeenAt string `json:"seen_at,omitzero"`

	Packets uint64 `json:"packets"`
	// Bytes counts payload.
	Bytes uint64 `json:"bytes"`
	// Gaps counts the jumps in the PSN, and Skipped the PSNs that they passed over.
	Gaps    uint64 `json:"gaps"`
	Skipped uint64 `json:"skipped"`
	Resends uint64 `json:"resends"`
	// NAKs leaves out those that are RNR.
	NAKs          uint64 `json:"naks"`
	RNRNAKs       uint64 `json:"rnr_naks"`
	SelectiveAcks uint64 `json:"selective_acks"`
	CNPs          uint64 `json:"cnps"`
	Marked        uint64 `json:"ce_marked"`
	BadICRCs      uint64 `json:"bad_icrc"`
	Unchecked     uint64 `json:"unchecked_icrc"`

	vantage vantage
	// lastUse is the table's count of uses at the flow's last packet.
	lastUse uint64
	// READ responses carry the PSNs of the opposite flow's requests.
	requests, responses sequence
}

type flowName struct {
	source, dest netip.Addr
	qpn          wire.QPN
}

type flowKey struct {
	flowName
	vantage
}

type flowTable struct {
	flows   map[flowKey]*Flow
	first   map[flowName]*Flow
	inOrder []*Flow
	uses    uint64
}

// MaxFlows is how many flows are followed at once. It covers both directions of all the QPs of a context.
const MaxFlows = 40_000

func (t *flowTable) retire() (retired []*Flow) {
	if len(t.inOrder) < MaxFlows {
		return nil
	}
	uses := make([]uint64, len(t.inOrder))
	for i, f := range t.inOrder {
		uses[i] = f.lastUse
	}
	slices.Sort(uses)
	all, median := t.inOrder, uses[len(uses)/2]
	t.inOrder = nil
	clear(t.flows)
	clear(t.first)
	for _, f := range all {
		if f.lastUse < median {
			retired = append(retired, f)
		} else {
			t.insert(f)
		}
	}
	return retired
}

func (t *flowTable) find(key flowKey) *Flow {
	if f := t.flows[key]; f != nil {
		return f
	}
	if t.flows == nil {
		t.flows, t.first = map[flowKey]*Flow{}, map[flowName]*Flow{}
	}
	f := &Flow{Source: key.source, Dest: key.dest, DestQPN: key.qpn, vantage: key.vantage}
	t.insert(f)
	return f
}

func (t *flowTable) insert(f *Flow) {
	key := flowKey{flowName{f.Source, f.Dest, f.DestQPN}, f.vantage}
	t.flows[key], t.inOrder = f, append(t.inOrder, f)
	if first := t.first[key.flowName]; first != nil {
		first.SeenAt, f.SeenAt = first.vantage.String(), f.vantage.String()
	} else {
		t.first[key.flowName] = f
	}
}

func (v vantage) String() string {
	text := fmt.Sprint("interface ", v.iface)
	if v.ifindex != 0 {
		text = fmt.Sprint("ifindex ", v.ifindex)
	}
	if v.outgoing {
		text += " out"
	}
	return text
}

// add counts a packet, and marks it if it breaks its flow's sequence.
func (t *flowTable) add(p *Packet, at vantage) {
	if p.Extent < BTH && p.Bundled == 0 {
		return
	}
	f := t.find(flowKey{flowName{p.Source, p.Dest, p.DestQPN}, at})
	t.uses++
	f.lastUse = t.uses
	if p.Extent < BTH { // the rest of a bundle, whose PSNs must not look skipped
		f.requests, f.responses = sequence{}, sequence{}
		return
	}
	f.Packets++
	f.Bytes += uint64(len(p.Payload))
	ok, known := p.ICRC()
	count(&f.BadICRCs, known && !ok)
	count(&f.Unchecked, !known)
	count(&f.Marked, p.congested())

	layout := p.Opcode.Layout()
	switch operation := layout.Operation; {
	case operation == wire.CNP:
		f.CNPs++
	case operation == wire.Offer: // It has no PSN.
	case operation == wire.SelectiveAck:
		f.SelectiveAcks++
	case operation == wire.RequestBundle || operation == wire.ResponseBundle: // unreadable
		f.requests, f.responses = sequence{}, sequence{}
	case operation == wire.ReadResponse:
		f.responses.follow(p)
	case operation == wire.Acknowledge && p.Extent >= Headers:
		count(&f.RNRNAKs, p.Syndrome.IsRNR())
		count(&f.NAKs, !p.Syndrome.IsAck() && !p.Syndrome.IsRNR())
	case operation != wire.Undefined && operation < wire.ReadResponse && p.Opcode.Service() != wire.UD:
		f.requests.follow(p)
	}
	count(&f.Gaps, p.Gap > 0)
	count(&f.Resends, p.Resent)
	f.Skipped += uint64(p.Gap)
}

func count(n *uint64, happened bool) {
	if happened {
		*n++
	}
}

func (p *Packet) congested() bool { return p.TrafficClass&3 == 3 }
