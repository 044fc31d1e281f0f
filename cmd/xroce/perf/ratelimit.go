package perf

import (
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

// limitedBacklog is how much time a rate-limited send queue holds by default. A
// deep queue at a low rate would carry a timed test far past its end.
const limitedBacklog = 20 * time.Millisecond

// limitedDepth returns the default depth of a rate-limited send queue.
func (o Options) limitedDepth() int {
	return max(4, int(o.RateLimit*1e9/8*limitedBacklog.Seconds())/max(1, o.size()))
}

// limitRate sets each QP's pacer so that payload meets the limit. The pacer
// counts whole frames.
func (s *session) limitRate(size int) error {
	if s.RateLimit == 0 {
		return nil
	}
	limit := verbs.Rate(s.RateLimit * 1e9 * float64(s.wireBytes(size)) / float64(max(1, size)))
	for _, l := range s.sender.lanes {
		if err := l.qp.SetRateLimit(limit); err != nil {
			return err
		}
	}
	return nil
}

// wireBytes returns the length of the frames that the pacer counts for a message.
func (s *session) wireBytes(size int) int {
	service := map[Connection]wire.Service{RC: wire.RC, UC: wire.UC, UD: wire.UD, XRC: wire.XRC}[s.Connection]
	template := (&wire.Envelope{Source: s.local, Dest: s.local}).Template()
	headers := func(operation wire.Operation, traits wire.Trait) int {
		return template.BTHOffset() + int(wire.OpcodeFor(service, operation, traits).Layout().Payload) + wire.ICRCLen
	}
	operation := map[Verb]wire.Operation{Write: wire.Write, Send: wire.Send, Read: wire.Read, Atomic: wire.FetchAdd}[s.Test.Verb]
	if s.Test.Verb == Atomic {
		return headers(operation, wire.Only)
	}
	return (size+3)&^3 + headers(operation, wire.Only) + int(s.terms.MTU.Packets(uint32(size))-1)*headers(wire.Send, 0)
}
