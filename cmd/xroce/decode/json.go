package decode

import (
	"net/netip"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
)

// A Record is what `xroce decode --json` prints for a packet. What the capture
// does not show is null, and headers that the packet lacks are left out.
type Record struct {
	Frame   int        `json:"frame"`
	Bundled int        `json:"bundled,omitzero"`
	Time    time.Time  `json:"time,omitzero"`
	Source  netip.Addr `json:"src"`
	Dest    netip.Addr `json:"dst"`
	VLAN    wire.VLAN  `json:"vlan,omitzero"`

	Opcode  *wire.Opcode `json:"opcode"`
	Name    string       `json:"name,omitzero"`
	DestQPN *wire.QPN    `json:"dest_qp"`
	PSN     *wire.PSN    `json:"psn"`
	ICRCOK  *bool        `json:"icrc_ok"`
	Payload *int         `json:"payload"`

	AckReq    bool           `json:"ack_req,omitzero"`
	SourceQPN *wire.QPN      `json:"src_qp,omitzero"`
	Address   *uint64        `json:"address,omitzero"`
	Key       *wire.Key      `json:"rkey,omitzero"`
	Length    *uint32        `json:"length,omitzero"`
	Imm       *uint32        `json:"imm,omitzero"`
	Syndrome  *wire.Syndrome `json:"syndrome,omitzero"`
	MSN       *uint32        `json:"msn,omitzero"`
	CM        string         `json:"cm,omitzero"`
	Detail    string         `json:"detail,omitzero"`

	Gap       uint32 `json:"gap,omitzero"`
	Resent    bool   `json:"resent,omitzero"`
	Marked    bool   `json:"ce_marked,omitzero"`
	Malformed bool   `json:"malformed,omitzero"`
}

// encodable returns the zero Time for one that is beyond RFC 3339.
func encodable(t time.Time) time.Time {
	if year := t.Year(); year < 0 || year > 9999 {
		return time.Time{}
	}
	return t
}

// Record returns the packet's JSON form.
func (p *Packet) Record() Record {
	r := Record{
		Frame: p.Frame, Bundled: p.Bundled, Source: p.Source, Dest: p.Dest, VLAN: p.VLAN,
		Gap: p.Gap, Resent: p.Resent, Marked: p.congested(), Malformed: p.Malformed,
	}
	r.Time = encodable(p.Time)
	if ok, known := p.ICRC(); known {
		r.ICRCOK = &ok
	}
	if p.Extent < BTH {
		return r
	}
	h, l := p.Header, p.Opcode.Layout()
	r.Opcode, r.Name, r.DestQPN, r.PSN = &h.Opcode, h.Opcode.String(), &h.DestQPN, &h.PSN
	r.Payload, r.AckReq = new(len(p.Payload)), h.AckReq
	if p.Extent < Headers {
		return r
	}
	r.Detail = p.detail()
	if l.Has(wire.HasDETH) {
		r.SourceQPN = &h.SourceQPN
	}
	if l.Has(wire.HasRETH) {
		r.Length = &h.Length
	}
	if l.Has(wire.HasRETH) || l.Has(wire.HasAtomicETH) {
		r.Address, r.Key = &h.Address, &h.Key
	}
	if l.Has(wire.HasIETH) {
		r.Key = &h.Key
	}
	if l.Has(wire.HasImm) {
		r.Imm = &h.Imm
	}
	if l.Has(wire.HasAETH) {
		r.Syndrome, r.MSN = &h.Syndrome, &h.MSN
	}
	if p.CM != nil {
		r.CM = p.CM.Kind.String()
	}
	return r
}
