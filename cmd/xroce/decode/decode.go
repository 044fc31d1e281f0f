// Package decode explains the RoCEv2 and iWARP traffic in a capture file, whoever made it:
// each packet, and then each flow.
package decode

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"time"

	"github.com/gopacket/gopacket"

	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

// Extent says how much of a packet the capture kept.
type Extent uint8

// The extents. Each includes those before it.
const (
	Addresses Extent = iota
	BTH
	Headers
	Whole
)

// A Packet is one RoCE packet. Those of a bundle share a Frame and an ICRC.
type Packet struct {
	// Packet has zeros for what was not captured, so Payload has its true length.
	wire.Packet
	// Frame counts from 1, as in Wireshark.
	Frame  int
	Time   time.Time
	Extent Extent
	// Malformed is set if the packet was too short for its own headers on the wire.
	Malformed bool
	// Bundled is the packet's place in its bundle, from 1, or 0.
	Bundled int
	// CM is the message of a packet to QP1, if all of it was captured.
	CM *mad.Message
	// Gap is how many PSNs were skipped just before this one.
	Gap uint32
	// Resent is set if the flow had already passed this PSN.
	Resent bool

	checked bool
}

// ICRC reports whether the ICRC is right, unless the capture cannot tell.
func (p *Packet) ICRC() (ok, known bool) { return p.ICRCOK, p.checked }

// A Decoder reads one capture.
type Decoder struct {
	file    *file
	peeler  *peeler
	flows   flowTable
	tcp     *tcpStreams
	summary Summary
	start   time.Time
	// unreadable is the error for a capture with only links that cannot be read.
	unreadable error
	readable   bool

	scratch []byte
	packets []Packet
}

// Summary is what a capture held, as far as it has been read.
type Summary struct {
	Frames, RoCEFrames, RoCEv1Frames int
	// Missed is how many frames the capturing program says that it lost.
	Missed uint64
	// Flows are in the order of their first packets. They leave out the Retired ones.
	Flows   []*Flow
	Retired int
	// TCPFlows are iWARP's. Unfollowed counts those past MaxFlows.
	TCPFlows                []*TCPFlow
	IWARPFrames, Unfollowed int
}

// New reads the header of a pcap or pcapng file, which may be gzipped.
func New(r io.Reader) (*Decoder, error) {
	file, err := openFile(r)
	if err != nil {
		return nil, err
	}
	return &Decoder{file: file, peeler: newPeeler(), tcp: newTCPStreams()}, nil
}

// Next returns the packets of the next RoCE frame, which last until the next
// call. At the end it returns io.EOF. Any other error names its place in the file.
func (d *Decoder) Next() ([]Packet, error) {
	for {
		f, err := d.file.next()
		if errors.Is(err, io.EOF) && !d.readable && d.unreadable != nil {
			return nil, d.unreadable
		}
		if err != nil {
			d.tcp.finish()
			return nil, err
		}
		if d.summary.Frames++; f.number == 1 {
			d.start = f.at
		}
		first := firstLayer(&f)
		if first == gopacket.LayerTypeZero {
			d.unreadable = fmt.Errorf("frames 1 to %d: link type %d is not Ethernet, Linux cooked or raw IP; capture on the Ethernet interface", f.number, f.link)
			continue
		}
		d.readable = true
		datagram, ok := d.peeler.peel(first, &f)
		if !ok && d.peeler.foundRoCEv1() {
			d.summary.RoCEv1Frames++
		}
		if ok && d.parse(&f, &datagram) {
			d.summary.RoCEFrames++
			for i := range d.packets {
				d.flows.add(&d.packets[i], datagram.vantage)
			}
			return d.packets, nil
		}
		d.tcp.add(d.peeler, &f)
	}
}

// Retire keeps the decoder's memory bounded, if it is called after each Next. Once there are
// MaxFlows, it forgets and returns the half that has been idle longest. A later packet of one
// of those starts a new Flow.
func (d *Decoder) Retire() []*Flow {
	retired := d.flows.retire()
	d.summary.Retired += len(retired)
	return retired
}

// Start returns the time of the first frame, once Next has returned.
func (d *Decoder) Start() time.Time { return d.start }

// Summary returns the totals so far.
func (d *Decoder) Summary() Summary {
	summary := d.summary
	summary.Flows = d.flows.inOrder
	summary.TCPFlows, summary.IWARPFrames, summary.Unfollowed = d.tcp.flows, d.tcp.frames, d.tcp.unfollowed
	for _, dropped := range d.file.dropped {
		summary.Missed += dropped
	}
	return summary
}

// parse fills d.packets, unless the datagram is not RoCEv2 after all.
func (d *Decoder) parse(f *frame, in *datagram) bool {
	// Zeros stand in for what a snap length took, so that the one parser serves.
	ip, kept := in.ip, len(in.ip)
	cut := kept < in.length && in.length <= kept+f.cut
	if cut {
		d.scratch = slices.Grow(d.scratch[:0], in.length)[:in.length]
		clear(d.scratch[copy(d.scratch, ip):])
		ip = d.scratch
	}
	p := Packet{Frame: f.number, Time: f.at}
	err := p.ParseIP(ip)
	if errors.Is(err, wire.ErrNotRoCE) {
		return false
	}
	p.VLAN, p.Malformed = in.vlan, err != nil
	p.checked = !cut && in.length <= kept && in.length >= in.headerLen+wire.BTHLen+wire.ICRCLen
	if !p.Malformed {
		p.measure(ip, kept, !cut)
	}

	d.packets = d.packets[:0]
	if operation := p.Opcode.Layout().Operation; p.Extent >= BTH && p.PSN == wire.BundleVersion &&
		(operation == wire.RequestBundle || operation == wire.ResponseBundle) {
		d.unbundle(&p, ip, kept)
	}
	if len(d.packets) == 0 {
		d.packets = append(d.packets, p)
	}
	return true
}

// measure sets the extent of a packet that lies in ip, of which kept bytes are real.
func (p *Packet) measure(ip []byte, kept int, whole bool) {
	payload := offsetIn(ip, p.Payload)
	switch bth := payload - int(p.Opcode.Layout().Payload); {
	case whole:
		p.Extent = Whole
	case kept >= payload:
		p.Extent = Headers
	case kept >= bth+wire.BTHLen:
		p.Extent = BTH
	default:
		p.Extent = Addresses
	}
	if p.DestQPN == wire.ManagementQPN && p.Opcode.Service() == wire.UD && kept >= payload+len(p.Payload) {
		p.CM, _ = mad.Parse(p.Payload) // QP1 takes other management classes too
	}
}

// unbundle ends with a packet of unknown contents if some of the bundle is unreadable.
func (d *Decoder) unbundle(bundle *Packet, ip []byte, kept int) {
	inner, err := bundle.Unbundle()
	for _, packet := range inner {
		p := *bundle
		p.Packet, p.Bundled = packet, len(d.packets)+1
		p.measure(ip, kept, bundle.Extent == Whole)
		d.packets = append(d.packets, p)
	}
	if err != nil && len(inner) > 0 {
		rest := *bundle
		rest.Extent, rest.Bundled, rest.Malformed = Addresses, len(inner)+1, bundle.Extent == Whole
		d.packets = append(d.packets, rest)
	} else if err != nil {
		bundle.Malformed = bundle.Extent == Whole
	}
}
