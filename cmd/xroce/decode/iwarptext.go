package decode

import (
	"fmt"
	"io"
	"net/netip"
	"strings"
	"text/tabwriter"
	"time"

	iwarp "github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/rdma"
)

// A Message is an MPA request or reply, or an FPDU.
type Message struct {
	// Frame is the one that completed it.
	Frame        int
	Time         time.Time
	Source, Dest netip.AddrPort
	// Startup is nil for an FPDU, which has the rest.
	Startup *iwarp.Startup
	Header  iwarp.Header
	Payload []byte
	// Checked says that the connection has CRCs.
	Checked, BadCRC bool
	// Fault is why the segment cannot be read, if it cannot.
	Fault error
}

func (m *Message) name() string {
	switch {
	case m.Startup == nil && m.Fault != nil:
		return "FPDU"
	case m.Startup == nil:
		return m.Header.Opcode.String()
	case m.Startup.Reject:
		return "MPA Reject"
	case m.Startup.Reply:
		return "MPA Reply"
	default:
		return "MPA Request"
	}
}

// Line is like Packet.Line.
func (m *Message) Line(start time.Time) string {
	line := fmt.Sprintf("%-6d %10.6f  %s > %s  %s: %s", m.Frame, m.Time.Sub(start).Seconds(), m.Source, m.Dest, m.name(), m.detail())
	if m.BadCRC {
		line += " [BAD CRC]"
	}
	return line
}

func (m *Message) detail() string {
	var d phrase
	switch h := &m.Header; {
	case m.Startup != nil:
		d.explainStartup(m.Startup)
	case m.Fault != nil:
		d.add(true, "malformed: %v", m.Fault)
	default:
		d.add(h.Opcode.Tagged(), "at %#x, stag %#x", h.TO, uint32(h.STag))
		d.add(!h.Opcode.Tagged(), "msn %d", h.MSN)
		d.add(h.MO != 0, "offset %d", h.MO)
		d.add(h.Opcode.Invalidates(), "invalidates stag %#x", uint32(h.STag))
		d.explainBody(h.Opcode, m.Payload)
		d.add(!h.Last, "more follows")
	}
	return strings.Join(d, ", ")
}

func (d *phrase) explainStartup(s *iwarp.Startup) {
	d.add(true, "revision %d", s.Revision)
	d.add(s.CRC, "CRC")
	d.add(s.Markers, "wants markers")
	d.add(s.Enhanced, "serves %d READs and issues %d", s.IRD, s.ORD)
	d.add(s.PeerToPeer, "peer-to-peer with RTR by %s", s.RTR)
	d.add(true, "private data %d", len(s.Private))
}

func (d *phrase) explainBody(opcode iwarp.Opcode, body []byte) {
	switch opcode {
	case iwarp.ReadRequest:
		r := iwarp.ParseRead(body)
		d.add(true, "%d bytes at %#x, stag %#x, to %#x, stag %#x", r.Length, r.Source.Addr, uint32(r.Source.Key), r.Sink.Addr, uint32(r.Sink.Key))
	case iwarp.Immediate, iwarp.ImmediateSolicited:
		d.add(true, "immediate %#x", iwarp.ParseImmediate(body))
	case iwarp.AtomicRequest:
		a := iwarp.ParseAtomic(body)
		d.add(a.Op == iwarp.FetchAdd, "add %#x", a.Operand)
		d.add(a.Op == iwarp.CompareSwap, "if %#x then %#x", a.Compare, a.Operand)
		d.add(true, "at %#x, stag %#x, id %d", a.Target.Addr, uint32(a.Target.Key), a.ID)
	case iwarp.AtomicResponse:
		r := iwarp.ParseAtomicResult(body)
		d.add(true, "id %d was %#x", r.ID, r.Original)
	case iwarp.Terminate:
		t, ok := iwarp.ParseTerminate(body)
		d.add(!ok, "too short to say why")
		d.add(ok, "%v", t.Cause)
		d.add(t.Quotes, "about a %s", t.Opcode)
		d.add(t.Reversed, "in siw's reversed layout")
	default:
		d.add(true, "payload %d", len(body))
	}
}

// A MessageRecord is what `xroce decode --json` prints for a Message. CRCOK is null
// where there is no CRC.
type MessageRecord struct {
	Frame      int        `json:"frame"`
	Time       time.Time  `json:"time,omitzero"`
	Protocol   string     `json:"protocol"`
	Source     netip.Addr `json:"src"`
	SourcePort uint16     `json:"src_port"`
	Dest       netip.Addr `json:"dst"`
	DestPort   uint16     `json:"dst_port"`

	Name    string        `json:"name"`
	Opcode  *iwarp.Opcode `json:"opcode"`
	CRCOK   *bool         `json:"crc_ok"`
	Payload int           `json:"payload"`

	Last      bool     `json:"last,omitzero"`
	STag      rdma.Key `json:"stag,omitzero"`
	Address   uint64   `json:"address,omitzero"`
	MSN       uint32   `json:"msn,omitzero"`
	Offset    uint32   `json:"offset,omitzero"`
	Detail    string   `json:"detail"`
	Malformed bool     `json:"malformed,omitzero"`
}

// Record returns the message's JSON form.
func (m *Message) Record() MessageRecord {
	r := MessageRecord{
		Frame: m.Frame, Time: encodable(m.Time), Protocol: "iwarp", Name: m.name(), Detail: m.detail(), Malformed: m.Fault != nil,
		Source: m.Source.Addr(), SourcePort: m.Source.Port(), Dest: m.Dest.Addr(), DestPort: m.Dest.Port(),
	}
	if m.Checked {
		r.CRCOK = new(!m.BadCRC)
	}
	switch h := &m.Header; {
	case m.Startup != nil:
		r.Payload = len(m.Startup.Private)
	case m.Fault == nil:
		r.Opcode, r.Payload, r.Last = new(h.Opcode), len(m.Payload), h.Last
		r.STag, r.Address, r.MSN, r.Offset = h.STag, h.TO, h.MSN, h.MO
	}
	return r
}

func printTCPFlows(w io.Writer, flows []*TCPFlow) error {
	if len(flows) == 0 {
		return nil
	}
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "FLOW\tFPDUS\tBYTES\tTERMINATES\tMALFORMED\tBAD CRC")
	for _, f := range flows {
		bad := "no CRC"
		if f.CRC || f.FPDUs == 0 {
			bad = fmt.Sprint(f.BadCRCs)
		}
		if f.Incomplete {
			bad += " (the capture lacks some of the stream, so the rest is not decoded)"
		}
		fmt.Fprintf(table, "%s > %s\t%d\t%d\t%d\t%d\t%s\n", f.Source, f.Dest, f.FPDUs, f.Bytes, f.Terminates, f.Malformed, bad)
	}
	return table.Flush()
}
