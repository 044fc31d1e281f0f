package fabric

import (
	"cmp"
	"hash/crc32"
	"time"

	"github.com/xroce/xroce/verbs/congestion"
)

// A Route is one of several ways to a port. A hash of its addresses and ports picks a frame's,
// as in ECMP. Each has a queue of its own, with the port's QueueLimit and ECN.
type Route struct {
	// Rate is 0 for no queue.
	Rate  congestion.Rate
	Delay time.Duration
	// Dead loses every frame.
	Dead bool
}

// flowHash covers the addresses and what follows them, which in UDP and TCP are the ports.
func flowHash(frame []byte) uint32 {
	ip, shift, ok := trafficClass(frame)
	if !ok {
		return 0
	}
	from, to := 12, ipv4Len+4
	if isIPv6 := shift != 0; isIPv6 {
		from, to = 8, 44
	}
	// A CRC alone would spread ports that differ in a few bits more evenly than a router does.
	hash := crc32.ChecksumIEEE(ip[from:min(to, len(ip))]) * 0x9e3779b1
	return (hash ^ hash>>15) * 0x85ebca6b >> 16
}

// route takes a frame to a port's queue.
func (s *Switch) route(from, to PortID, frame []byte) {
	out := &s.ports[to]
	if len(out.Routes) == 0 || from == to {
		s.enqueue(from, to, frame)
		return
	}
	which := flowHash(frame) % uint32(len(out.Routes))
	route, start := out.Routes[which], max(out.routeIdleAt[which], s.now)
	depth := int((start - s.now).Seconds() * float64(route.Rate) / 8)
	switch {
	case route.Dead:
		out.Lost++
	case depth+len(frame) > cmp.Or(out.QueueLimit, DefaultQueueLimit), s.delayedBytes+len(frame) > maxDelayed:
		out.Overflows++
	default:
		frame = s.hold(frame)
		if s.chance(out.ECN.chance(depth)) && Mark(frame) {
			out.Marked++
		}
		out.routeIdleAt[which] = start + route.Rate.Time(len(frame))
		s.delayedBytes += len(frame)
		s.routed.Add(out.routeIdleAt[which]+route.Delay, parcel{frame, to, pauseKey{port: from}})
	}
}

func (s *Switch) leaveRoute(p parcel) {
	s.delayedBytes -= len(p.frame)
	s.enqueue(p.source.port, p.to, p.frame)
	s.release(p.frame)
}
