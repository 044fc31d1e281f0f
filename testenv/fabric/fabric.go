// Package fabric is the model of an Ethernet switch whose ports have rates,
// queues, ECN, PFC, delay and faults. It has no sockets, goroutines or clock:
// frames and the time go in, frames and a deadline come out. Package simnet runs
// it on a simulated clock, and package testenv between real interfaces.
//
// Times count from any origin. One that is earlier than the last is taken as the last.
package fabric

import (
	"cmp"
	"math/rand/v2"
	"time"

	"github.com/xroce/xroce/testenv/internal/agenda"
)

// Never is the deadline of a switch that holds nothing.
const Never = agenda.Never

const (
	// maxStations bounds the address table. Frames for further stations are flooded.
	maxStations = 1 << 16
	// maxDelayed bounds the bytes that wait out a delay, which no queue limit covers.
	maxDelayed = 1 << 30
	// minReorderUnit lets frames be reordered on a port with neither delay nor rate.
	minReorderUnit = 5 * time.Microsecond
)

// PortID numbers a switch's ports from 0.
type PortID int

// A Switch learns addresses, and floods multicast and unknown destinations. All
// priorities share a port's queue. It is not safe for concurrent use.
type Switch struct {
	ports    []port
	stations map[[6]byte]PortID
	random   *rand.Rand
	now      time.Duration
	minDelay time.Duration

	routed, queued, delayed agenda.Agenda[parcel]
	delayedBytes            int
	refreshes               agenda.Agenda[pauseKey]

	spare [][]byte
	lent  []byte
}

// A parcel is a frame inside the switch, which owns its bytes.
type parcel struct {
	frame  []byte
	to     PortID
	source pauseKey
}

// New returns a switch with no ports. The same seed and input give the same output.
func New(seed uint64) *Switch {
	s := &Switch{stations: map[[6]byte]PortID{}}
	s.Seed(seed)
	return s
}

// Seed restarts the random numbers.
func (s *Switch) Seed(seed uint64) { s.random = rand.New(rand.NewPCG(seed, 0)) }

// AddPort adds a port with the zero Port's settings.
func (s *Switch) AddPort() PortID {
	s.ports, s.minDelay = append(s.ports, port{}), 0
	return PortID(len(s.ports) - 1)
}

// Configure changes a port. Frames in its queue leave as the old rate had planned.
func (s *Switch) Configure(now time.Duration, id PortID, config Port) error {
	if err := config.Check(); err != nil {
		return err
	}
	s.advance(now)
	s.ports[id].Port, s.ports[id].idleFraction = config, 0
	s.minDelay = config.Delay
	for i := range s.ports {
		s.minDelay = min(s.minDelay, s.ports[i].Delay)
	}
	return nil
}

// Learn notes which port a station is on, as a frame from it would.
func (s *Switch) Learn(mac [6]byte, id PortID) {
	if known, ok := s.stations[mac]; ok && known != id || !ok && len(s.stations) < maxStations {
		s.stations[mac] = id
	}
}

// Receive takes a copy of a frame that has arrived on a port.
func (s *Switch) Receive(now time.Duration, from PortID, frame []byte) {
	s.advance(now)
	if len(frame) < ethernetLen || isLinkLocal(frame) {
		return
	}
	s.Learn([6]byte(frame[6:]), from)
	if to, known := s.stations[[6]byte(frame)]; known && !isMulticast(frame) {
		s.route(from, to, frame)
		return
	}
	for to := range s.ports {
		s.route(from, PortID(to), frame)
	}
}

// Deadline returns when Next is due, unless a frame arrives first.
func (s *Switch) Deadline() time.Duration {
	// Nothing that happens inside shows until it has crossed some port's delay.
	inside := min(s.routed.Due(), s.queued.Due(), s.refreshes.Due(), Never-s.minDelay)
	return min(s.delayed.Due(), inside+s.minDelay)
}

// MinDelay returns a time within which nothing that arrives can leave.
func (s *Switch) MinDelay() time.Duration { return s.minDelay }

// A Delivery is a frame that has reached a host.
type Delivery struct {
	To PortID
	// At is when it was due.
	At time.Duration
	// Frame is valid until the next call of Next.
	Frame []byte
}

// Next returns the first frame that is due by now, if there is one.
func (s *Switch) Next(now time.Duration) (Delivery, bool) {
	s.advance(now)
	if s.lent != nil {
		s.release(s.lent)
		s.lent = nil
	}
	if s.delayed.Due() > s.now {
		return Delivery{}, false
	}
	at, p := s.delayed.Take()
	s.lent = p.frame
	s.delayedBytes -= len(p.frame)
	return Delivery{p.to, at, p.frame}, true
}

// Stats returns a port's counts.
func (s *Switch) Stats(now time.Duration, id PortID) Stats {
	s.advance(now)
	return s.ports[id].Stats
}

// Sample starts to record a port's queue depth at an interval, from now. An
// interval of 0 stops.
func (s *Switch) Sample(now time.Duration, id PortID, every time.Duration) {
	s.advance(now)
	p := &s.ports[id]
	p.sampleEvery, p.sampleAt, p.samples = every, s.now, nil
}

// Samples hands over the depths, in bytes, that were recorded since it was last called.
func (s *Switch) Samples(now time.Duration, id PortID) []int {
	s.advance(now)
	p := &s.ports[id]
	p.sample(s.now)
	samples := p.samples
	p.samples = nil
	return samples
}

// advance does what is due inside the switch, each thing at its own time.
func (s *Switch) advance(now time.Duration) {
	for min(s.routed.Due(), s.queued.Due(), s.refreshes.Due()) <= now {
		if s.routed.Due() < min(s.queued.Due(), s.refreshes.Due()) {
			var p parcel
			s.now, p = s.routed.Take()
			s.leaveRoute(p)
			continue
		}
		if s.refreshes.Due() < s.queued.Due() {
			var key pauseKey
			s.now, key = s.refreshes.Take()
			s.refreshPause(key)
			continue
		}
		var p parcel
		s.now, p = s.queued.Take()
		s.dequeue(p)
	}
	s.now = max(s.now, now)
}

func (s *Switch) enqueue(from, to PortID, frame []byte) {
	out := &s.ports[to]
	switch {
	case from == to:
	case out.Rate == 0:
		s.depart(to, s.hold(frame))
	case out.Depth+len(frame) > cmp.Or(out.QueueLimit, DefaultQueueLimit):
		out.Overflows++
	default:
		p := parcel{s.hold(frame), to, pauseKey{from, priorityOf(frame)}}
		out.grow(s.now, len(frame))
		s.account(p.source, len(frame))
		s.queued.Add(out.transmit(s.now, len(frame)), p)
	}
}

func (s *Switch) dequeue(p parcel) {
	out := &s.ports[p.to]
	out.grow(s.now, -len(p.frame))
	s.account(p.source, -len(p.frame))
	if s.chance(out.ECN.chance(out.Depth)) && Mark(p.frame) {
		out.Marked++
	}
	s.depart(p.to, p.frame)
}

func (s *Switch) depart(to PortID, frame []byte) {
	out := &s.ports[to]
	out.Frames++
	out.Bytes += uint64(len(frame))
	if s.chance(out.Duplicate) {
		out.Duplicated++
		s.impair(to, s.hold(frame))
	}
	s.impair(to, frame)
}

func (s *Switch) impair(to PortID, frame []byte) {
	out := &s.ports[to]
	if s.chance(out.Loss) {
		out.Lost++
		s.release(frame)
		return
	}
	if s.chance(out.Corrupt) {
		out.Corrupted++
		frame[s.random.IntN(len(frame))] ^= 1 << s.random.IntN(8)
	}
	delay := out.Delay
	if s.chance(out.Reorder) {
		out.Reordered++
		unit := max(out.Delay, out.Rate.Time(len(frame)), minReorderUnit)
		delay += time.Duration(s.random.Int64N(int64(8*unit) + 1))
	}
	s.deliver(to, frame, delay)
}

func (s *Switch) deliver(to PortID, frame []byte, delay time.Duration) {
	if s.delayedBytes+len(frame) > maxDelayed {
		s.ports[to].Overflows++
		s.release(frame)
		return
	}
	s.delayedBytes += len(frame)
	s.delayed.Add(s.now+delay, parcel{frame: frame, to: to})
}

func (s *Switch) chance(p float64) bool { return p > 0 && s.random.Float64() < p }

// hold copies a frame into a spare buffer.
func (s *Switch) hold(frame []byte) []byte {
	var buffer []byte
	if last := len(s.spare) - 1; last >= 0 {
		buffer, s.spare = s.spare[last], s.spare[:last]
	}
	return append(buffer, frame...)
}

func (s *Switch) release(frame []byte) { s.spare = append(s.spare, frame[:0]) }
