package iwcm

import (
	"github.com/xroce/xroce/internal/iwarp"
	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/rdma"
)

// MaxPrivate is how much private data fits beside the depths.
const MaxPrivate = wire.MaxPrivate - wire.DepthsLen

// Offer is what an end brings to a connection.
type Offer struct {
	// IRD and ORD are how many READs and atomics the end serves and issues at once.
	IRD, ORD int
	Private  []byte
	// QPN and TrafficClass are only ever this end's.
	QPN          rdma.QPN
	TrafficClass uint8
}

// offerOf returns what a peer has said, as far as this end could take it up.
func offerOf(s *wire.Startup) Offer {
	if !s.Enhanced {
		return Offer{IRD: iwarp.MaxReads, ORD: iwarp.MaxReads, Private: s.Private}
	}
	return Offer{IRD: min(s.IRD, iwarp.MaxReads), ORD: min(s.ORD, iwarp.MaxReads), Private: s.Private}
}

// request offers only a READ as its RTR: the answer proves that the peer is reading.
// That takes one place of the ORD, even if the program wants none.
func request(ours Offer, revision uint8, crc bool) wire.Startup {
	s := wire.Startup{Revision: revision, CRC: crc, Private: ours.Private}
	if revision >= 2 {
		s.Enhanced, s.PeerToPeer, s.RTR = true, true, wire.RTRRead
		s.IRD, s.ORD = ours.IRD, max(ours.ORD, 1)
	}
	return s
}

// pick returns the kind of RTR that costs a responder least.
func pick(offered wire.RTR) wire.RTR {
	for _, kind := range []wire.RTR{wire.RTRWrite, wire.RTRRead, wire.RTRSend} {
		if offered&kind != 0 {
			return kind
		}
	}
	return 0
}

// answer settles the terms at the responder (RFC 6581 section 9).
func answer(request *wire.Startup, ours Offer, crc bool) (wire.Startup, iwarp.Terms) {
	terms := iwarp.Terms{
		Revision: min(request.Revision, 2), CRC: crc || request.CRC, Markers: request.Markers,
		IRD: ours.IRD, ORD: min(ours.ORD, offerOf(request).IRD),
	}
	if request.PeerToPeer {
		terms.RTR = pick(request.RTR)
	}
	if terms.RTR == wire.RTRRead {
		terms.IRD = max(terms.IRD, 1)
	}
	reply := wire.Startup{
		Reply: true, Revision: terms.Revision, CRC: terms.CRC, Private: ours.Private,
		Enhanced: request.Enhanced, PeerToPeer: terms.RTR != 0, RTR: terms.RTR, IRD: terms.IRD, ORD: terms.ORD,
	}
	if request.IRD == wire.AnyDepth {
		reply.ORD = wire.AnyDepth
	}
	if request.ORD == wire.AnyDepth {
		reply.IRD = wire.AnyDepth
	}
	if !request.Enhanced || request.ORD == wire.AnyDepth {
		terms.IRD = iwarp.MaxReads
	}
	return reply, terms
}

// conclude settles them at the initiator. An error is the cause for a Terminate.
func conclude(reply *wire.Startup, ours Offer, crc bool) (iwarp.Terms, error) {
	theirs := offerOf(reply)
	terms := iwarp.Terms{
		Initiator: true, Revision: reply.Revision, CRC: crc || reply.CRC, Markers: reply.Markers,
		IRD: max(ours.IRD, theirs.ORD), ORD: min(ours.ORD, theirs.IRD),
	}
	if reply.PeerToPeer {
		terms.RTR = pick(reply.RTR)
	}
	switch {
	case reply.ORD > iwarp.MaxReads && reply.ORD != wire.AnyDepth:
		return terms, wire.SmallIRD
	case reply.PeerToPeer && terms.RTR == 0:
		return terms, wire.NoRTR
	default:
		return terms, nil
	}
}
