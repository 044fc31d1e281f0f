package decode

import "github.com/xroce/xroce/internal/roce/wire"

// maxJump is more PSNs than a sender has outstanding. A longer jump is taken for
// a new connection that reuses the QP's number.
const maxJump = 1 << 16

// A sequence follows the PSNs of a flow's requests, or of its READ responses.
// The zero value has seen none.
type sequence struct {
	started bool
	// newest is the packet with the highest PSN, and sized says that its RETH was captured.
	newest wire.Header
	sized  bool
	// mtu is the path MTU, once a full packet has shown it.
	mtu wire.MTU
}

// follow sets p.Gap or p.Resent if p is not the next packet.
func (s *sequence) follow(p *Packet) {
	var gap uint32
	var resent bool
	if s.started {
		gap, resent = s.place(p)
	}
	// The PSN of a damaged packet counts only if it is the expected one.
	if ok, known := p.ICRC(); known && !ok && (gap > 0 || resent) {
		return
	}
	p.Gap, p.Resent = gap, resent
	if mtu := wire.MTU(len(p.Payload)); !p.Opcode.Layout().Has(wire.Last) && mtu.Valid() {
		s.mtu = mtu
	}
	if !resent {
		s.started, s.newest, s.sized = true, p.Header, p.Extent >= Headers
	}
}

func (s *sequence) place(p *Packet) (gap uint32, resent bool) {
	ahead := p.PSN.Sub(s.newest.PSN)
	before := s.newest.Opcode.Layout()
	switch {
	case ahead < -maxJump:
		return 0, false
	case ahead <= 0:
		return 0, true
	case before.Operation == wire.Read:
		gap, resent = s.placeAfterRead(p, uint32(ahead))
	case before.Operation == wire.ReadResponse && before.Has(wire.Last) && p.Opcode.Layout().Has(wire.First):
		return 0, false // other requests may have used the PSNs between two READs
	case before.Operation == wire.ReadResponse && (before.Has(wire.Last) || p.Opcode.Layout().Has(wire.First)):
		gap = min(uint32(ahead-1), 1) // at least the end of one, or the start of the other
	default:
		gap = uint32(ahead - 1)
	}
	if gap > maxJump {
		gap = 0
	}
	return gap, resent
}

// placeAfterRead allows for a READ's taking one PSN for each packet of its
// response. Until the path MTU is known, any of the five will do.
func (s *sequence) placeAfterRead(p *Packet, ahead uint32) (gap uint32, resent bool) {
	read := &s.newest
	if !s.sized {
		return 0, false
	}
	// After a loss, a requester asks again for some of the rest.
	if offset := p.Address - read.Address; p.Opcode == read.Opcode && p.Key == read.Key && offset < uint64(read.Length) &&
		offset%uint64(ahead) == 0 && wire.MTU(offset/uint64(ahead)).Valid() {
		return 0, true
	}
	for mtu := wire.MinMTU; mtu <= wire.MaxMTU; mtu *= 2 {
		if taken := mtu.Packets(read.Length); taken <= ahead && (s.mtu == 0 || s.mtu == mtu) {
			return ahead - taken, false
		}
	}
	return 0, true
}
