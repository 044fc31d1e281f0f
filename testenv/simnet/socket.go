package simnet

import (
	"math"
	"slices"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// trainPackets is as many as GRO joins.
const trainPackets = 64

// socketLink is a process's UDP socket. What arrives before the process next runs is
// joined into trains, as by GRO.
type socketLink struct {
	process *Process

	template wire.Template
	frame    [link.MaxFrame]byte

	trains    []driver.Train
	corrupt   int
	multicast bool
}

func (l *socketLink) Room() int      { return 256 }
func (l *socketLink) Uncouple()      {}
func (l *socketLink) Burst() int     { return trainPackets }
func (l *socketLink) Window(int) int { return math.MaxInt }
func (l *socketLink) Flush() bool    { return true }
func (l *socketLink) Drained() bool  { return true }
func (l *socketLink) Close() error   { return nil }

func (l *socketLink) Next(t *wire.Template, _ wire.QPN) []byte {
	l.template = *t
	return t.Put(l.frame[:])
}

func (l *socketLink) Queue(n int) {
	host, frame := l.process.Host, l.frame[:l.template.SealPacket(l.frame[:], n)]
	own := slices.Contains(host.addresses(), l.template.ParseIP().Dest)
	if own || l.template.Multicast() {
		host.steer(frame)
	}
	if !own {
		host.net.carry(host, frame)
	}
}

// steer gives a frame to the sockets that it is for.
func (h *Host) steer(frame []byte) {
	var p wire.Packet
	if p.Parse(frame) != nil {
		return
	}
	template := p.Template()
	packet := frame[template.BTHOffset():][:wire.PacketLen(p.Opcode, len(p.Payload))+wire.ICRCLen]
	for _, to := range h.processes {
		if l := to.socket; !to.closed && (to.state.Slot == maps.SlotOf(p.DestQPN) || l.multicast && p.Dest.IsMulticast()) {
			l.add(&p, packet)
			to.wakeAt(h.net.now.Add(to.Latency))
		}
	}
}

func (l *socketLink) add(p *wire.Packet, packet []byte) {
	if !p.ICRCOK {
		l.corrupt++
		return
	}
	next := driver.Train{
		Source: p.Source, Dest: p.Dest, TrafficClass: p.TrafficClass, HopLimit: p.HopLimit, FlowLabel: p.FlowLabel,
		SourcePort: p.SourcePort, Stride: len(packet), Trailer: wire.ICRCLen,
	}
	if len(l.trains) == 0 || !joins(&l.trains[len(l.trains)-1], &next) {
		l.trains = append(l.trains, next)
	}
	last := &l.trains[len(l.trains)-1]
	last.Bytes = append(last.Bytes, packet...)
}

func joins(train, next *driver.Train) bool {
	return train.Envelope() == next.Envelope() && next.Stride <= train.Stride &&
		len(train.Bytes)%train.Stride == 0 && len(train.Bytes) < trainPackets*train.Stride
}

func (l *socketLink) Receive(to driver.Receiver) bool {
	for ; l.corrupt > 0; l.corrupt-- {
		to.Corrupt()
	}
	trains := l.trains
	l.trains = nil
	for i := range trains {
		to.Deliver(&trains[i])
	}
	return len(trains) > 0
}

func (l *socketLink) SetMulticast(on bool) error {
	l.multicast = on
	return nil
}

// The network wakes the process itself, so there is no doorbell.
func (l *socketLink) Pending() bool { return len(l.trains) > 0 }
func (l *socketLink) Arm(bool) bool { return false }
func (l *socketLink) FD() int       { return -1 }
func (l *socketLink) Answer()       {}

// InjectTrain puts any train in the socket of a process whose host has Sockets.
func (p *Process) InjectTrain(train driver.Train) {
	p.socket.trains = append(p.socket.trains, train)
	p.wakeAt(p.Host.net.now)
}
