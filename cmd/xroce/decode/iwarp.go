package decode

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"net/netip"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/tcpassembly"

	iwarp "github.com/xroce/xroce/internal/iwarp/wire"
)

// maxHeldPages bounds what waits behind a hole in one TCP stream, in pages of 1,900 bytes.
const maxHeldPages = 8192

var mpaKey = []byte("MPA ID R")

// A TCPFlow is one direction of an iWARP connection.
type TCPFlow struct {
	Protocol   string         `json:"protocol"`
	Source     netip.AddrPort `json:"src"`
	Dest       netip.AddrPort `json:"dst"`
	FPDUs      int            `json:"fpdus"`
	Bytes      int            `json:"bytes"`
	CRC        bool           `json:"crc"`
	BadCRCs    int            `json:"bad_crcs"`
	Malformed  int            `json:"malformed"`
	Terminates int            `json:"terminates"`
	// Incomplete says that the capture lacks some of the stream, so the rest is not decoded.
	Incomplete bool `json:"incomplete,omitzero"`
}

type tcpEnds struct{ source, dest netip.AddrPort }

// tcpStreams follows the TCP streams that start with an MPA frame, whatever their ports.
type tcpStreams struct {
	assembler          *tcpassembly.Assembler
	known              map[tcpEnds]*tcpStream
	flows              []*TCPFlow
	frames, unfollowed int
	report             func(*Message)
	// frame and next are what the assembler is being given.
	frame *frame
	next  *tcpStream
}

func newTCPStreams() *tcpStreams {
	t := &tcpStreams{known: map[tcpEnds]*tcpStream{}, report: func(*Message) {}}
	t.assembler = tcpassembly.NewAssembler(tcpassembly.NewStreamPool(t))
	t.assembler.MaxBufferedPagesPerConnection = maxHeldPages
	return t
}

// OnIWARP has Next give each iWARP message that it passes to report. It lasts for that call.
func (d *Decoder) OnIWARP(report func(*Message)) { d.tcp.report = report }

// New implements tcpassembly.StreamFactory.
func (t *tcpStreams) New(_, _ gopacket.Flow) tcpassembly.Stream { return t.next }

// add takes a frame in which the peeler has found no RoCE.
func (t *tcpStreams) add(p *peeler, f *frame) {
	n := len(p.found)
	if n < 2 || p.found[n-1] != layers.LayerTypeTCP {
		return
	}
	network, segment := p.ipv4.NetworkFlow(), &p.tcp
	if p.found[n-2] == layers.LayerTypeIPv6 {
		network = p.ipv6.NetworkFlow()
	}
	end := func(address gopacket.Endpoint, port layers.TCPPort) netip.AddrPort {
		addr, _ := netip.AddrFromSlice(address.Raw())
		return netip.AddrPortFrom(addr, uint16(port))
	}
	ends := tcpEnds{end(network.Src(), segment.SrcPort), end(network.Dst(), segment.DstPort)}
	t.frame, t.next = f, t.known[ends]
	if segment.SYN && t.next != nil { // the ports are being used again
		t.next.finish()
		delete(t.known, ends)
		return
	}
	if t.next == nil && !t.start(ends, segment) {
		return
	}
	t.frames++
	if !t.next.finished {
		t.assembler.AssembleWithTimestamp(t.next.key, segment, f.at)
	}
}

// start begins a stream at an MPA frame, since the capture may lack the SYN.
func (t *tcpStreams) start(ends tcpEnds, segment *layers.TCP) bool {
	if len(segment.Payload) == 0 || !bytes.HasPrefix(segment.Payload, mpaKey[:min(len(segment.Payload), len(mpaKey))]) {
		return false
	}
	if max(len(t.known), len(t.flows)) >= MaxFlows {
		t.unfollowed++
		return false
	}
	// The assembler gets a flow that is never used twice, even if the ports are.
	key := gopacket.NewFlow(gopacket.EndpointInvalid, binary.BigEndian.AppendUint64(nil, uint64(t.frame.number)), nil)
	t.next = &tcpStream{streams: t, key: key, flow: TCPFlow{Protocol: "iwarp", Source: ends.source, Dest: ends.dest}}
	t.known[ends] = t.next
	syn := *segment
	syn.SYN, syn.FIN, syn.Payload = true, false, nil
	syn.Seq--
	t.assembler.AssembleWithTimestamp(t.next.key, &syn, t.frame.at)
	return true
}

// finish follows the last frame.
func (t *tcpStreams) finish() { t.assembler.FlushAll() }

// A tcpStream is one direction of a connection.
type tcpStream struct {
	streams *tcpStreams
	key     gopacket.Flow
	flow    TCPFlow
	// startup is nil until it has been read.
	startup  *iwarp.Startup
	framing  *iwarp.Framing
	pending  []byte
	finished bool
}

func (s *tcpStream) reverse() *tcpStream { return s.streams.known[tcpEnds{s.flow.Dest, s.flow.Source}] }

// Reassembled implements tcpassembly.Stream.
func (s *tcpStream) Reassembled(pieces []tcpassembly.Reassembly) {
	for _, piece := range pieces {
		if piece.Skip != 0 && !s.finished {
			s.flow.Incomplete = true
			s.finish()
		}
		if !s.finished {
			s.pending = append(s.pending, piece.Bytes...)
			s.parse()
		}
	}
}

// ReassemblyComplete implements tcpassembly.Stream.
func (s *tcpStream) ReassemblyComplete() { s.finish() }

func (s *tcpStream) finish() {
	s.flow.Incomplete = s.flow.Incomplete || len(s.pending) > 0
	s.finished, s.pending = true, nil
}

func (s *tcpStream) message() *Message {
	f := s.streams.frame
	return &Message{Frame: f.number, Time: f.at, Source: s.flow.Source, Dest: s.flow.Dest}
}

func (s *tcpStream) parse() {
	if s.startup == nil && !s.parseStartup() || len(s.pending) == 0 {
		return
	}
	if s.framing == nil {
		// The other end's frame says whether this one sends markers, and may ask for the CRC.
		s.framing = &iwarp.Framing{CRC: s.startup.CRC}
		if other := s.reverse(); other != nil && other.startup != nil {
			s.framing = &iwarp.Framing{CRC: s.startup.CRC || other.startup.CRC, Markers: other.startup.Markers}
		}
		s.flow.CRC = s.framing.CRC
	}
	for {
		segment, n, err := s.framing.Next(s.pending)
		if n == 0 {
			return
		}
		s.pending = s.pending[n:]
		s.take(segment, err)
	}
}

func (s *tcpStream) parseStartup() bool {
	r := bytes.NewReader(s.pending)
	startup, err := iwarp.ReadStartup(r)
	if err != nil {
		if !errors.Is(err, io.ErrUnexpectedEOF) && !errors.Is(err, io.EOF) {
			s.finish()
		}
		return false
	}
	s.startup, s.pending = &startup, s.pending[len(s.pending)-r.Len():]
	s.streams.flows = append(s.streams.flows, &s.flow)
	m := s.message()
	m.Startup = s.startup
	s.streams.report(m)
	return true
}

func (s *tcpStream) take(segment []byte, framingErr error) {
	m := s.message()
	m.Checked, m.BadCRC = s.framing.CRC, errors.Is(framingErr, iwarp.BadCRC)
	m.Payload, m.Fault = m.Header.Parse(segment)
	if m.Fault == nil && !m.BadCRC {
		m.Fault = framingErr
	}
	s.flow.FPDUs++
	s.flow.Bytes += len(m.Payload)
	if m.BadCRC {
		s.flow.BadCRCs++
	}
	if m.Fault != nil {
		s.flow.Malformed++
	} else if m.Header.Opcode == iwarp.Terminate {
		s.flow.Terminates++
	}
	s.streams.report(m)
}
