package decode

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

// Line explains a packet in one line, with its time counted from start. Nothing
// that a peer sent appears in it as text.
func (p *Packet) Line(start time.Time) string {
	frame := fmt.Sprint(p.Frame)
	if p.Bundled > 0 {
		frame += fmt.Sprint(".", p.Bundled)
	}
	var line strings.Builder
	fmt.Fprintf(&line, "%-6s %10.6f  %s > %s ", frame, p.Time.Sub(start).Seconds(), p.Source, p.Dest)
	if p.VLAN != 0 {
		fmt.Fprintf(&line, " vlan %d", p.VLAN)
	}
	if p.Extent >= BTH {
		fmt.Fprintf(&line, " qp %#06x  psn %-8d %s", uint32(p.DestQPN), p.PSN, p.Opcode)
	}
	if detail := p.detail(); detail != "" {
		line.WriteString(": " + detail)
	}
	for _, note := range p.notes() {
		line.WriteString(" [" + note + "]")
	}
	return line.String()
}

// A phrase is a list in the making.
type phrase []string

func (p *phrase) add(applies bool, format string, args ...any) {
	if applies {
		*p = append(*p, fmt.Sprintf(format, args...))
	}
}

// Detail explains the headers that follow a packet's BTH.
func Detail(p *wire.Packet) string { return (&Packet{Packet: *p, Extent: Whole}).detail() }

func (p *Packet) detail() string {
	if p.Extent < Headers {
		return ""
	}
	if p.CM != nil {
		return explainCM(p.CM)
	}
	if greeting, ok := mad.ParseGreeting(p.Payload); ok && p.DestQPN == wire.ManagementQPN {
		return explainGreeting(greeting)
	}
	l := p.Opcode.Layout()
	var d phrase
	d.add(l.Has(wire.HasXRCETH), "srq %#x", uint32(p.SRQ))
	d.add(l.Has(wire.HasDETH), "from qp %#06x, qkey %#x", uint32(p.SourceQPN), uint32(p.QKey))
	d.add(l.Has(wire.HasRETH), "%d bytes at %#x, rkey %#x", p.Length, p.Address, uint32(p.Key))
	d.add(l.Has(wire.HasFETH) && p.Scope&wire.FlushWholeRegion != 0, "the whole region")
	d.add(l.Has(wire.HasFETH) && p.Scope&wire.FlushGlobal != 0, "to visibility")
	d.add(l.Has(wire.HasFETH) && p.Scope&wire.FlushPersistent != 0, "to persistence")
	d.add(l.Operation == wire.FetchAdd, "add %#x", p.Operand)
	d.add(l.Operation == wire.CompareSwap, "if %#x then %#x", p.Compare, p.Operand)
	d.add(l.Has(wire.HasAtomicETH), "at %#x, rkey %#x", p.Address, uint32(p.Key))
	if l.Has(wire.HasAETH) {
		d.add(true, "%s, msn %d", Syndrome(p.Syndrome), p.MSN)
	}
	d.add(l.Operation == wire.AtomicAcknowledge, "was %#x", p.Original)
	if l.Operation == wire.SelectiveAck {
		d = append(d, explainKept(wire.Kept(p.Original)))
	}
	if offered := wire.Offered(p.PSN); l.Operation == wire.Offer && offered.Signed() {
		d.add(true, "extensions %#x", uint32(offered&wire.OfferExtensions))
		d.add(offered&wire.OfferAnswers != 0, "in answer")
	}
	d.add(l.Has(wire.HasImm), "immediate %#x", p.Imm)
	d.add(l.Has(wire.HasIETH), "invalidates rkey %#x", uint32(p.Key))
	d.add(l.Has(wire.HasPayload) || len(p.Payload) > 0, "payload %d", len(p.Payload))
	d.add(p.Solicited, "solicited")
	d.add(p.AckReq, "ack requested")
	d.add(p.PKey != wire.DefaultPKey, "pkey %#04x", uint16(p.PKey))
	return strings.Join(d, ", ")
}

func (p *Packet) notes() []string {
	ok, known := p.ICRC()
	var n phrase
	n.add(p.Malformed, "malformed: shorter than its headers say")
	n.add(known && !ok, "BAD ICRC")
	n.add(!known && !p.Malformed, "cut short: ICRC unknown")
	n.add(p.Gap > 0, "gap: %d skipped", p.Gap)
	n.add(p.Resent, "resent")
	n.add(p.congested(), "congestion mark")
	return n
}

var nakText = map[wire.Syndrome]string{
	wire.NakSequence:       "sequence error, this PSN is missing",
	wire.NakInvalidRequest: "invalid request",
	wire.NakAccess:         "remote access error, the R_Key, range or rights are wrong",
	wire.NakOperation:      "remote operational error",
	wire.NakInvalidXRC:     "invalid XRC request",
}

// Syndrome explains that of an AETH.
func Syndrome(s wire.Syndrome) string {
	if credits, known := s.Credits(); known {
		return fmt.Sprintf("ACK with %d credits", credits)
	}
	switch {
	case s.IsAck():
		return "ACK"
	case s.IsRNR():
		return fmt.Sprintf("RNR NAK (no receive is posted; wait %v)", s.RNRDelay())
	}
	return "NAK (" + cmp.Or(nakText[s], fmt.Sprintf("reserved code %#x", uint8(s))) + ")"
}

func explainKept(kept wire.Kept) string {
	last, length, ok := kept.Run()
	switch {
	case !ok:
		return "in an unknown version"
	case length == 0:
		return fmt.Sprintf("no room to keep psn %d", last)
	}
	return fmt.Sprintf("keeps psn %d to %d", last.Add(1-length), last)
}

func explainGreeting(g mad.Greeting) string {
	switch {
	case g.Refuses:
		return "refuses a vendor's MAD"
	case g.Answers:
		return "xroce greeting, in answer"
	default:
		return "xroce greeting"
	}
}

var transportNames = map[mad.Transport]string{mad.RC: "RC", mad.UC: "UC", mad.RD: "RD", mad.XRC: "XRC"}

func explainCM(m *mad.Message) string {
	var d phrase
	d.add(true, "CM %s", m.Kind)
	connects := m.Kind == mad.REQ || m.Kind == mad.REP
	if m.Kind == mad.REQ || m.Kind == mad.SIDRREQ {
		byIP := mad.PortSpace(m.Service>>16).Valid() && m.Service>>32 == 0
		d.add(byIP, "to port %d", m.Service.Port())
		d.add(!byIP, "to service %#x", uint64(m.Service))
		header, _, ok := mad.CutIPHeader(m.Private)
		d.add(byIP && ok, "from port %d", header.Source.Port())
	}
	d.add(m.Kind == mad.REQ, "%s, mtu %d", transportNames[m.Transport], m.MTU)
	d.add(connects, "its qp %#06x expects psn %d, serves %d READs and issues %d", uint32(m.QPN), m.PSN, m.ResponderResources, m.InitiatorDepth)
	d.add(connects && m.ECE != mad.ECE{}, "ECE options %#x of vendor %#06x", m.ECE.Options, m.ECE.Vendor)
	d.add(m.Kind == mad.REJ, "reason %d (%s)", uint16(m.Reason), m.Reason)
	d.add(m.Kind == mad.MRA, "wait %v", rdma.Timeout(m.ServiceTimeout))
	d.add(m.Kind == mad.DREQ, "for qp %#06x", uint32(m.QPN))
	found := m.Kind == mad.SIDRREP && m.Status == mad.SIDRSuccess
	d.add(found, "use qp %#06x, qkey %#x", uint32(m.QPN), uint32(m.QKey))
	d.add(m.Kind == mad.APR || m.Kind == mad.SIDRREP && !found, "status %d", uint8(m.Status))
	d.add(m.LocalID != 0, "id %#x", uint32(m.LocalID))
	d.add(m.RemoteID != 0, "peer's id %#x", uint32(m.RemoteID))
	return strings.Join(d, ", ")
}

// PrintFlows writes a table.
func PrintFlows(w io.Writer, flows []*Flow) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	if len(flows) > 0 {
		fmt.Fprintln(table, "FLOW\tPACKETS\tBYTES\tGAPS\tRESENDS\tNAKS\tRNR\tSACKS\tCNPS\tCE\tBAD ICRC")
	}
	for _, f := range flows {
		name := fmt.Sprintf("%s > %s qp %#06x", f.Source, f.Dest, uint32(f.DestQPN))
		if f.SeenAt != "" {
			name += " (" + f.SeenAt + ")"
		}
		bad := fmt.Sprint(f.BadICRCs)
		if f.Unchecked > 0 {
			bad += fmt.Sprintf(" (%d unknown)", f.Unchecked)
		}
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%s\n",
			name, f.Packets, f.Bytes, f.Gaps, f.Resends, f.NAKs, f.RNRNAKs, f.SelectiveAcks, f.CNPs, f.Marked, bad)
	}
	return table.Flush()
}

// Print writes the table of flows and the totals.
func (s *Summary) Print(w io.Writer) error {
	if err := cmp.Or(PrintFlows(w, s.Flows), printTCPFlows(w, s.TCPFlows)); err != nil {
		return err
	}
	var totals phrase
	totals.add(s.RoCEFrames > 0 || len(s.TCPFlows) == 0, "%d of %d frames are RoCEv2", s.RoCEFrames, s.Frames)
	totals.add(len(s.TCPFlows) > 0, "%d of %d frames are iWARP", s.IWARPFrames, s.Frames)
	_, err := fmt.Fprintln(w, strings.Join(append(totals, s.Notes()...), "\n"))
	return err
}

// Notes returns what a reader of the packets or flows should also know.
func (s *Summary) Notes() []string {
	var n phrase
	n.add(s.RoCEv1Frames > 0, "%d frames are RoCE v1 (EtherType 0x8915), which xroce neither speaks nor decodes; give that device a GID of type RoCE v2", s.RoCEv1Frames)
	n.add(s.Missed > 0, "the capture missed %d frames, so a gap may not be a loss", s.Missed)
	n.add(s.Retired > 0, "only %d flows are followed at once, so idle ones were set aside, and one that went on counts as new", MaxFlows)
	n.add(s.Unfollowed > 0, "%d iWARP flows after the first %d are not decoded; pick some with a filter of tcpdump's", s.Unfollowed, MaxFlows)
	return n
}
