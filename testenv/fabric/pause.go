package fabric

import (
	"math"
	"time"
)

const (
	priorities = 8
	// pauseRefresh is less than the longest pause lasts on a link of 100 Gbit/s.
	pauseRefresh = 250 * time.Microsecond
)

// pauseKey is what one pause applies to.
type pauseKey struct {
	port     PortID
	priority uint8
}

// ingress is the share of the queues that one host holds at one priority.
type ingress struct {
	bytes              int
	paused, refreshing bool
}

func (s *Switch) account(key pauseKey, bytes int) {
	from := &s.ports[key.port]
	in := &from.ingress[key.priority]
	in.bytes += bytes
	switch {
	case in.paused && in.bytes <= from.PFC.XOn:
		in.paused = false
		s.sendPause(key, 0)
	case !in.paused && from.PFC.XOff > 0 && in.bytes > from.PFC.XOff:
		in.paused = true
		from.Pauses++
		s.sendPause(key, math.MaxUint16)
		s.planRefresh(key, in)
	}
}

func (s *Switch) planRefresh(key pauseKey, in *ingress) {
	if !in.refreshing {
		in.refreshing = true
		s.refreshes.Add(s.now+pauseRefresh, key)
	}
}

func (s *Switch) refreshPause(key pauseKey) {
	in := &s.ports[key.port].ingress[key.priority]
	if in.refreshing = false; in.paused {
		s.sendPause(key, math.MaxUint16)
		s.planRefresh(key, in)
	}
}

// sendPause bypasses the queue and the faults.
func (s *Switch) sendPause(key pauseKey, quanta uint16) {
	frame := PauseFrame(key.priority, quanta)
	s.deliver(key.port, s.hold(frame[:]), s.ports[key.port].Delay)
}

// PauseFrame returns the IEEE 802.1Qbb frame that stops a priority, from 0 to 7,
// for quanta times 512 bit times. With 0 it lets the priority resume.
func PauseFrame(priority uint8, quanta uint16) [60]byte {
	frame := [60]byte{
		0x01, 0x80, 0xc2, 0x00, 0x00, 0x01, // to MAC Control
		0x02, 0xff, 0xff, 0xff, 0xff, 0xfe, // from the switch
		0x88, 0x08, 0x01, 0x01,
		0x00, 1 << priority,
	}
	be.PutUint16(frame[18+2*priority:], quanta)
	return frame
}
