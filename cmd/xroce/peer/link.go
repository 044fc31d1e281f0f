package peer

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	xlink "github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// backlog is how many packets may wait for the responder.
	backlog = 4096
	// burst is how many are sent or received at a time.
	burst = 16
	// window fits a socket's default buffer, should the peer be another xroce peer.
	window = 32
)

// A link is the driver.PacketLink and the driver.Prober of the one QP. The device picks its
// own QP number and key, so the link puts the chosen ones in their place on the wire.
type link struct {
	port   *rawport.Port
	chosen *Options
	report *reporter
	// own is nil until the QP exists.
	own atomic.Pointer[numbers]

	arrived chan *rawport.Packet
	bell    int
	armed   atomic.Bool

	next  [xlink.MaxFrame]byte
	marks rawport.Marks

	probe     uint64
	answered  atomic.Int64
	measuring sync.Once
	pathMTU   atomic.Uint32
}

// numbers are those that the device has picked.
type numbers struct {
	qpn wire.QPN
	key wire.Key
}

func openLink(route rawport.Route, options *Options, report *reporter) (_ *link, err error) {
	l := &link{
		chosen: options, report: report, arrived: make(chan *rawport.Packet, backlog),
		probe: rand.Uint64(),
	}
	if l.bell, err = unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK); err != nil {
		return nil, fmt.Errorf("create an eventfd: %w", err)
	}
	if l.port, err = rawport.Open(route, options.QPN, l.arrive); err != nil {
		return nil, errors.Join(err, unix.Close(l.bell))
	}
	return l, nil
}

// arrive runs on the port's goroutine.
func (l *link) arrive(p *rawport.Packet) {
	l.chosen.Trace.Add(p.Frame, p.At)
	own := l.own.Load()
	switch {
	case p.Bytes == nil:
		l.report.once("the peer sends packets that are shorter than their headers say")
	case !p.ICRCOK:
		l.report.once("the peer sends packets with a wrong ICRC")
		l.enqueue(p)
	case p.DestQPN == wire.ManagementQPN:
		l.manage(p)
	case p.DestQPN != l.chosen.QPN:
		l.strayed(p)
	case own != nil:
		l.translate(p, own)
		l.enqueue(p)
	}
}

func (l *link) strayed(p *rawport.Packet) {
	if l.port.Agent == nil || len(l.port.Agent.Contexts) == 0 { // or else it may be another program's
		l.report.once(fmt.Sprintf("wrong QP number: the peer sends to QP %#06x, but this is %#06x", uint32(p.DestQPN), uint32(l.chosen.QPN)))
	}
}

func (l *link) translate(p *rawport.Packet, own *numbers) {
	const destQPN, keyOffset = 4, 8 // in the BTH, and in a RETH or an AtomicETH
	binary.BigEndian.PutUint32(p.Bytes[destQPN:], uint32(own.qpn))
	layout := p.Opcode.Layout()
	switch at := max(layout.RETH, layout.AtomicETH); {
	case at == 0:
	case p.Key == l.chosen.RKey:
		binary.BigEndian.PutUint32(p.Bytes[at+keyOffset:], uint32(own.key))
	case p.Length > 0 || at == layout.AtomicETH:
		binary.BigEndian.PutUint32(p.Bytes[at+keyOffset:], 0) // which is never a key
		l.report.once(fmt.Sprintf("wrong R_Key: the peer uses %#x, but the buffer has %#x", uint32(p.Key), uint32(l.chosen.RKey)))
	}
}

func (l *link) enqueue(p *rawport.Packet) {
	select {
	case l.arrived <- p:
	default:
		l.report.once("packets come faster than this process takes them, and some are lost")
	}
	if l.armed.Load() {
		_, _ = unix.Write(l.bell, binary.NativeEndian.AppendUint64(nil, 1)) // if it is full, it rings
	}
}

// manage plays as much of a connection manager as probes need, unless an agent does.
func (l *link) manage(p *rawport.Packet) {
	message, err := mad.Parse(p.Payload)
	switch {
	case err != nil:
	case message.Kind == mad.DREP && message.Transaction == l.probe:
		l.answered.Store(int64(mono.Now()))
	case message.Kind == mad.DREQ && l.port.Agent == nil:
		l.sendManagement(&mad.Message{Kind: mad.DREP, Transaction: message.Transaction, LocalID: message.RemoteID, RemoteID: message.LocalID})
	}
}

func (l *link) sendManagement(message *mad.Message) {
	h := wire.Header{
		Opcode: wire.OpcodeFor(wire.UD, wire.Send, wire.Only), PKey: wire.DefaultPKey,
		DestQPN: wire.ManagementQPN, SourceQPN: wire.ManagementQPN, QKey: mad.QKey,
	}
	payload := message.Encode()
	l.send(rawport.Encode(&h, payload[:]), rawport.Marks{})
}

func (l *link) send(packet []byte, marks rawport.Marks) {
	at := time.Now()
	if frame, err := l.port.Send(packet, marks); err != nil {
		l.report.once(err.Error())
	} else {
		l.chosen.Trace.Add(frame, at)
	}
}

func (l *link) Probe(driver.Ends) {
	l.sendManagement(mad.Probe(l.probe))
	l.measuring.Do(func() { go l.measure() })
}

func (l *link) measure() {
	ctx, cancel := context.WithTimeout(context.Background(), time.Second)
	defer cancel()
	if mtu, answered := l.port.Way().Measure(ctx, l.chosen.MTU); answered {
		l.pathMTU.Store(uint32(mtu))
	}
}

func (l *link) Findings(driver.Ends) driver.Findings {
	return driver.Findings{Asked: true, AnsweredAt: mono.Time(l.answered.Load()), MTU: wire.MTU(l.pathMTU.Load())}
}

// Identify keeps the wire standard, whatever the peer is.
func (l *link) Identify(driver.Ends, mono.Time) driver.Peer { return driver.Foreign }

func (l *link) Room() int      { return backlog }
func (l *link) Uncouple()      {}
func (l *link) Burst() int     { return burst }
func (l *link) Window(int) int { return window }
func (l *link) Flush() bool    { return true }
func (l *link) Drained() bool  { return true }

func (l *link) Next(t *wire.Template, _ wire.QPN) []byte {
	l.marks.TrafficClass = t.ParseIP().TrafficClass
	return l.next[:]
}

func (l *link) Queue(n int) {
	if at := wire.Opcode(l.next[0]).Layout().DETH; at != 0 {
		binary.BigEndian.PutUint32(l.next[at+4:], uint32(l.chosen.QPN))
	}
	l.send(l.next[:n], l.marks)
}

func (l *link) Receive(to driver.Receiver) bool {
	waiting := min(len(l.arrived), burst)
	for range waiting {
		if p := <-l.arrived; p.ICRCOK {
			to.Deliver(&driver.Train{
				Source: p.Source, Dest: p.Dest, TrafficClass: p.TrafficClass, HopLimit: p.HopLimit,
				Bytes: p.Bytes, Stride: len(p.Bytes),
			})
		} else {
			to.Corrupt()
		}
	}
	return waiting > 0
}

func (l *link) Pending() bool              { return len(l.arrived) > 0 }
func (l *link) Arm(on bool) (changed bool) { return l.armed.Swap(on) != on }
func (l *link) FD() int                    { return l.bell }
func (l *link) Answer()                    { _, _ = unix.Read(l.bell, make([]byte, 8)) } // it may be empty
func (l *link) SetMulticast(bool) error    { return errors.ErrUnsupported }
func (l *link) Close() error               { return errors.Join(l.port.Close(), unix.Close(l.bell)) }
