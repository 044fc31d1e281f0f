package iwarp_test

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// A program's MR lies between two guards, which nothing may touch.
const (
	mrSize, guardSize = 8192, 64
	mrAddr            = 0x10000
)

// A program is xroce's end, on the loopback interface.
type program struct {
	*cm.Host
	device   *verbs.Device
	pd       *verbs.PD
	listener *cm.Listener
}

func start(tb testing.TB, options cm.IWARPOptions) *program {
	p := &program{Host: rig.Must(cm.OpenIWARP(options))}
	tb.Cleanup(func() { check(tb, p.Close()) })
	p.device = rig.Must(p.Device("lo"))
	p.pd = rig.Must(p.device.NewPD())
	p.listener = rig.Must(p.Listen("127.0.0.1:0"))
	return p
}

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func patiently(tb testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(tb.Context(), xrocetest.Patience)
	tb.Cleanup(cancel)
	return ctx
}

// An end is one of a program's QPs.
type end struct {
	*verbs.QP
	tb     testing.TB
	cq     *verbs.CQ
	mr     *verbs.MR
	memory []byte
	conn   *cm.Conn
}

func (p *program) newEnd(tb testing.TB) *end {
	e := &end{tb: tb, cq: rig.Must(p.device.NewCQ(512)), memory: make([]byte, mrSize+2*guardSize)}
	e.mr = rig.Must(p.pd.RegisterAt(e.memory[guardSize:][:mrSize], mrAddr, rig.Rights))
	e.QP = rig.Must(p.pd.NewQP(verbs.QPConfig{SendCQ: e.cq, RecvCQ: e.cq}))
	check(tb, e.Init())
	tb.Cleanup(func() {
		if e.conn != nil {
			check(tb, e.conn.Close())
		}
		check(tb, errors.Join(e.Close(), e.mr.Close(), e.cq.Close()))
	})
	return e
}

func (e *end) receive(offset, length int) {
	rig.Must(e.PostRecv(verbs.RecvWR{Local: e.mr.Slice(offset, length)}))
}

func (e *end) next(want verbs.Status) verbs.Completion {
	e.tb.Helper()
	var done [1]verbs.Completion
	_, err := e.cq.Wait(patiently(e.tb), done[:])
	if check(e.tb, err); done[0].Status != want {
		e.tb.Fatalf("%s ended with %q, want %q (%v)", done[0].Op, done[0].Status, want, rig.Must(e.Query()).Err)
	}
	return done[0]
}

// failure waits for the connection to end, and returns why the QP has failed.
func (e *end) failure() error {
	select {
	case <-e.conn.Done():
	case <-patiently(e.tb).Done():
		e.tb.Fatal("the connection goes on")
	}
	return rig.Must(e.Query()).Err
}

// contents returns the MR and its guards, ordered after the device's work.
func (e *end) contents() []byte {
	e.PD().Device().Port()
	return e.memory
}

func (e *end) untouched() {
	e.tb.Helper()
	if i := slices.IndexFunc(e.contents(), func(b byte) bool { return b != 0 }); i >= 0 {
		e.tb.Errorf("byte %d of the MR has been written", i-guardSize)
	}
}

// A peer is the other end, which the test plays byte by byte.
type peer struct {
	*net.TCPConn
	tb      testing.TB
	in, out wire.Framing
	pending []byte
}

func newPeer(tb testing.TB, conn net.Conn) *peer {
	p := &peer{TCPConn: conn.(*net.TCPConn), tb: tb}
	tb.Cleanup(func() { _ = errors.Join(p.SetLinger(0), p.Close()) }) // it may be closed; a fuzzer would run out of ports
	check(tb, p.SetDeadline(time.Now().Add(xrocetest.Patience)))
	return p
}

func (p *program) dial(tb testing.TB) *peer {
	return newPeer(tb, rig.Must(net.Dial("tcp", p.listener.Addr().String())))
}

var usualRequest = wire.Startup{Revision: 2, Enhanced: true, CRC: true, IRD: 4, ORD: 4}

// accept has a peer send the request, and the program accept it.
func (p *program) accept(tb testing.TB, request wire.Startup) (*end, *peer, wire.Startup) {
	e, other := p.newEnd(tb), p.dial(tb)
	other.write(request.Append(nil))
	e.conn = rig.Must(rig.Must(p.listener.Accept(patiently(tb))).Accept(patiently(tb), e.QP, cm.Options{}))
	reply := rig.Must(wire.ReadStartup(other))
	other.in, other.out = wire.Framing{CRC: reply.CRC, Markers: request.Markers}, wire.Framing{CRC: reply.CRC}
	return e, other, reply
}

func (p *peer) write(pieces ...[]byte) {
	p.tb.Helper()
	_, err := p.Write(bytes.Join(pieces, nil))
	check(p.tb, err)
}

func (p *peer) fpdu(h wire.Header, payload []byte) []byte { return p.out.Append(nil, &h, payload) }

func (p *peer) send(h wire.Header, payload []byte) { p.write(p.fpdu(h, payload)) }

// next returns the next segment, or false at the end of the stream.
func (p *peer) next() (h wire.Header, payload []byte, ok bool) {
	p.tb.Helper()
	for {
		segment, n, err := p.in.Next(p.pending)
		if check(p.tb, err); n > 0 {
			p.pending = p.pending[n:]
			payload, err = h.Parse(segment)
			check(p.tb, err)
			return h, payload, true
		}
		chunk := make([]byte, 1<<16)
		if n, err = p.Read(chunk); errors.Is(err, io.EOF) && len(p.pending) == 0 {
			return h, nil, false
		}
		check(p.tb, err)
		p.pending = append(p.pending, chunk[:n]...)
	}
}

// expect skips the empty WRITEs with which an initiator asks for an answer.
func (p *peer) expect(opcode wire.Opcode) (wire.Header, []byte) {
	p.tb.Helper()
	for {
		h, payload, ok := p.next()
		if ok && h.Opcode == opcode {
			return h, payload
		}
		if !ok || h.Opcode != wire.Write || len(payload) > 0 {
			p.tb.Fatalf("got %+v with % x (or the end: %t), want a %s", h, payload, !ok, opcode)
		}
	}
}

// terminated requires a Terminate and then the end of the stream.
func (p *peer) terminated(want wire.Cause) {
	p.tb.Helper()
	h, body := p.expect(wire.Terminate)
	if got, _ := wire.ParseTerminate(body); got.Cause != want || got.Reversed || h.MSN != 1 || !h.Last {
		p.tb.Errorf("terminated for %q with %+v, want %q", got.Cause, h, want)
	}
	if h, _, ok := p.next(); ok {
		p.tb.Errorf("%+v follows the Terminate", h)
	}
}

// ping has an empty READ answered, which proves that all before it has been carried out.
func (p *peer) ping(msn uint32) {
	p.tb.Helper()
	p.send(wire.Header{Opcode: wire.ReadRequest, Last: true, MSN: msn}, new(wire.Read).Append(nil))
	p.expect(wire.ReadResponse)
}
