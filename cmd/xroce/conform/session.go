package conform

import (
	"context"
	"fmt"
	"time"

	"github.com/xroce/xroce/cmd/xroce/decode"
	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
)

// maxFrames bounds what is kept of a device that floods.
const maxFrames = 4096

// A session is one case on one connection. The first failure ends it: nothing is sent
// or awaited after that, so a case need not check each step.
type session struct {
	*connection
	ctx    context.Context
	tester *Tester
	needs  *needs
	// base is the PSN that the device expected at the start.
	base wire.PSN

	verdict Verdict
	detail  string
	// err is a fault of the link, and not of the device.
	err    error
	frames []Frame
	// stray is the last packet for another QP, and unwanted the last that a wait has passed over.
	stray, unwanted *rawport.Packet
}

func (t *Tester) newSession(ctx context.Context, conn *connection, n *needs) *session {
	return &session{connection: conn, ctx: ctx, tester: t, needs: n, base: conn.psn, verdict: Pass}
}

func (s *session) going() bool { return s.verdict == Pass }

func (s *session) end(verdict Verdict, detail string) {
	if s.going() {
		s.verdict, s.detail = verdict, detail
	}
}

// require fails the case unless something holds.
func (s *session) require(holds bool, format string, args ...any) {
	if !holds {
		s.end(Fail, fmt.Sprintf(format, args...))
	}
}

func (s *session) abort(err error) {
	if err != nil && s.going() {
		s.err = err
		s.end(Skip, err.Error())
	}
}

func (s *session) record(frame []byte, at time.Time) {
	if len(s.frames) < maxFrames {
		s.frames = append(s.frames, Frame{frame, at})
	}
}

func (s *session) now() time.Time { return s.tester.Link.Now() }

// A packet is one to be sent.
type packet struct {
	wire.Header
	payload []byte
	marks   rawport.Marks
	// These are added to the second and the fifth byte of the BTH.
	version, congestion uint8
}

// at returns the PSN that is n after the case's first.
func (s *session) at(n int) wire.PSN { return s.base.Add(uint32(n)) }

// packet returns one with a payload of that length, which differs from PSN to PSN. It is
// for the start of the device's buffer, and asks for an ACK if it ends its message.
func (s *session) packet(operation wire.Operation, traits wire.Trait, psn wire.PSN, length int) *packet {
	p := &packet{Header: wire.Header{
		Opcode: wire.OpcodeFor(wire.RC, operation, traits), MigReq: true, PKey: wire.DefaultPKey, DestQPN: s.peerQPN, PSN: psn,
		AckReq: traits&wire.Last != 0 && operation < wire.ReadResponse, Syndrome: wire.Ack,
		Address: s.buffer.Addr, Key: s.buffer.Key, Length: uint32(length),
	}}
	if p.Opcode.Layout().Has(wire.HasPayload) {
		p.payload = make([]byte, length)
		pattern.Seed(psn).Fill(p.payload)
	}
	return p
}

// message returns the packets of a message, or of a READ's response.
func (s *session) message(operation wire.Operation, psn wire.PSN, length int) (packets []*packet) {
	for offset := 0; offset == 0 || offset < length; offset += int(s.mtu) {
		p := s.packet(operation, s.position(offset, length), psn.Add(uint32(len(packets))), min(length-offset, int(s.mtu)))
		p.Length = uint32(length)
		packets = append(packets, p)
	}
	return packets
}

// position returns the place in its message of the packet that starts at an offset.
func (s *session) position(offset, length int) (traits wire.Trait) {
	if offset == 0 {
		traits |= wire.First
	}
	if offset+int(s.mtu) >= length {
		traits |= wire.Last
	}
	return traits
}

// threePackets is the length of a message with a First, a Middle and a padded Last.
func (s *session) threePackets() int { return (&needs{segmented: true}).length(s.mtu) }

func (s *session) send(packets ...*packet) {
	for _, p := range packets {
		if !s.going() {
			return
		}
		bytes := rawport.Encode(&p.Header, p.payload)
		bytes[1] |= p.version
		bytes[4] |= p.congestion
		at := s.now()
		frame, err := s.tester.Link.Send(bytes, p.marks)
		if s.abort(err); err == nil {
			s.record(frame, at)
		}
	}
}

// receive returns the next packet for the tester's QP that is wanted, or nil.
func (s *session) receive(deadline time.Time, wanted func(*rawport.Packet) bool) *rawport.Packet {
	// Packets that wait count even after the deadline, but a flood must end.
	for end := deadline.Add(s.tester.Wait); s.going() && s.now().Before(end); {
		p, err := s.tester.Link.Receive(s.ctx, deadline)
		if s.abort(err); p == nil {
			break
		}
		s.record(p.Frame, p.At)
		switch {
		case p.Bytes == nil:
			s.end(Fail, "the device sent a packet that is shorter than its headers say")
		case p.DestQPN == wire.ManagementQPN:
		case p.DestQPN != s.qpn:
			s.stray = p
		case !p.ICRCOK:
			s.end(Fail, "the device sent a wrong ICRC in "+describe(p))
		case wanted(p):
			return p
		default:
			s.unwanted = p
		}
	}
	return nil
}

// await is receive for a packet that has to come. After a failure it returns an empty one.
func (s *session) await(what string, wanted func(*rawport.Packet) bool) *rawport.Packet {
	s.unwanted = nil
	if p := s.receive(s.now().Add(s.tester.Wait), wanted); p != nil {
		return p
	}
	detail := fmt.Sprintf("want %s, but nothing came within %v", what, s.tester.Wait)
	if s.unwanted != nil {
		detail += ", other than " + describe(s.unwanted)
	} else if s.stray != nil {
		detail += fmt.Sprintf("; the device has sent to QP %#06x, and the tester's is %#06x", uint32(s.stray.DestQPN), uint32(s.qpn))
	}
	s.end(Fail, detail)
	return &rawport.Packet{}
}

// expect fails the case unless a packet is right.
func (s *session) expect(p *rawport.Packet, right bool, what string) {
	s.require(right, "want %s, but got %s", what, describe(p))
}

func describe(p *rawport.Packet) string {
	return fmt.Sprintf("%s with PSN %d (%s)", p.Opcode, p.PSN, decode.Detail(&p.Packet))
}

func operationOf(p *rawport.Packet) wire.Operation { return p.Opcode.Layout().Operation }
