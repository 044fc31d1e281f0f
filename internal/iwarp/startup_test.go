package iwarp_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"reflect"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// expectMessage has the end SEND its whole MR but for a byte, and checks what arrives.
func expectMessage(e *end, p *peer, first func()) {
	e.tb.Helper()
	pattern.Seed(1).Fill(e.mr.Bytes())
	rig.Must(e.PostSend(verbs.SendWR{Op: verbs.Send, Local: e.mr.Slice(0, mrSize-1)}))
	first()
	var got []byte
	for last := false; !last; {
		h, payload := p.expect(wire.Send)
		got, last = append(got, payload...), h.Last
	}
	if e.next(verbs.Success); !bytes.Equal(got, e.mr.Bytes()[:mrSize-1]) {
		e.tb.Errorf("%d other bytes have arrived", len(got))
	}
}

func TestResponder(t *testing.T) {
	enhanced := func(rtr wire.RTR, ird, ord int) wire.Startup {
		return wire.Startup{Revision: 2, Enhanced: true, PeerToPeer: rtr != 0, RTR: rtr, IRD: ird, ORD: ord}
	}
	const anyRTR = wire.RTRSend | wire.RTRWrite | wire.RTRRead
	program := start(t, cm.IWARPOptions{NoCRC: true})
	for name, c := range map[string]struct{ request, reply wire.Startup }{
		"revision 1":       {wire.Startup{Revision: 1, CRC: true}, wire.Startup{Revision: 1, CRC: true}},
		"markers":          {wire.Startup{Revision: 1, CRC: true, Markers: true}, wire.Startup{Revision: 1, CRC: true}},
		"a later revision": {wire.Startup{Revision: 3}, wire.Startup{Revision: 2}},
		"depths":           {enhanced(0, 128, 3), enhanced(0, 3, verbs.MaxReads)},
		"no depths":        {enhanced(0, wire.AnyDepth, wire.AnyDepth), enhanced(0, wire.AnyDepth, wire.AnyDepth)},
		"RTR by WRITE":     {enhanced(anyRTR, 1, 0), enhanced(wire.RTRWrite, 0, 1)},
		"RTR by READ":      {enhanced(wire.RTRRead, 0, 0), enhanced(wire.RTRRead, 1, 0)},
		"RTR by SEND":      {enhanced(wire.RTRSend, 2, 2), enhanced(wire.RTRSend, 2, 2)},
	} {
		t.Run(name, func(t *testing.T) {
			e, p, reply := program.accept(t, c.request)
			if c.reply.Reply, c.reply.Private = true, []byte{}; !reflect.DeepEqual(reply, c.reply) {
				t.Fatalf("the reply is %+v, want %+v", reply, c.reply)
			}
			msn := uint32(1)
			expectMessage(e, p, func() {
				if n, _ := e.cq.Poll(make([]verbs.Completion, 1)); n > 0 && reply.PeerToPeer {
					t.Fatal("the responder has sent before the RTR")
				}
				switch reply.RTR {
				case wire.RTRWrite:
					p.send(write(0, 0), nil)
				case wire.RTRRead:
					p.ping(1)
				case wire.RTRSend:
					p.send(untagged(wire.Send, msn), nil)
					msn++
				}
			})
			e.receive(0, len(data))
			p.send(untagged(wire.Send, msn), data)
			if got := e.next(verbs.Success); got.Len != len(data) {
				t.Errorf("the first receive took %d bytes", got.Len)
			}
		})
	}
}

func TestListenerIgnoresWhatIsNotARequest(t *testing.T) {
	program := start(t, cm.IWARPOptions{})
	for _, text := range []string{
		"GET / HTTP/1.1\r\n\r\n\r\n", "MPA ID Rep Frame\x40\x01\x00\x00", "MPA ID Req Frame\x40\x00\x00\x00",
		"MPA ID Req Frame\x40\x01\x02\x01", "MPA ID Req Frame\x50\x02\x00\x03",
	} {
		p := program.dial(t)
		if p.write([]byte(text)); len(rig.Must(io.ReadAll(p))) > 0 {
			t.Errorf("%q was answered", text)
		}
	}
	program.dial(t) // says nothing, and delays nobody
	_, p, _ := program.accept(t, usualRequest)
	p.ping(1)
}

func TestPrivateData(t *testing.T) {
	program := start(t, cm.IWARPOptions{})
	address, longest := program.listener.Addr().String(), []byte(strings.Repeat("x", 508))
	go func() {
		request := rig.Must(program.listener.Accept(patiently(t)))
		_ = request.Reject(request.Peer().PrivateData[1:]) // the dialler checks
	}()
	_, err := program.Dial(patiently(t), address, program.newEnd(t).QP, cm.Options{PrivateData: longest})
	if rejected, ok := errors.AsType[*cm.RejectedError](err); !ok || rejected.Reason != cm.ByApplication || len(rejected.PrivateData) != 507 {
		t.Errorf("got %v", err)
	}
	if _, err := program.Dial(patiently(t), address, program.newEnd(t).QP, cm.Options{PrivateData: append(longest, 0)}); !errors.Is(err, syscall.EINVAL) {
		t.Errorf("509 bytes: got %v", err)
	}
	if _, err := program.Listen(address); !errors.Is(err, syscall.EADDRINUSE) {
		t.Errorf("a second listener: got %v", err)
	}
	check(t, program.listener.Close())
	_, err = program.Dial(patiently(t), address, program.newEnd(t).QP, cm.Options{})
	if rejected, ok := errors.AsType[*cm.RejectedError](err); !ok || rejected.Reason != cm.NoListener {
		t.Errorf("no listener: got %v", err)
	}
}

func TestAConnectedClientWaitsForTheNextListener(t *testing.T) {
	program := start(t, cm.IWARPOptions{})
	address := program.listener.Addr().String()
	connect := func(listen func() *cm.Listener) {
		dialled := make(chan error, 1)
		active, passive := program.newEnd(t), program.newEnd(t)
		go func() {
			_, err := program.Dial(patiently(t), address, active.QP, cm.Options{})
			dialled <- err
		}()
		listener := listen()
		defer listener.Close()
		go func() {
			if request, err := listener.Accept(patiently(t)); err == nil {
				_, _ = request.Accept(patiently(t), passive.QP, cm.Options{}) // the dialler checks
			}
		}()
		check(t, <-dialled)
	}
	connect(func() *cm.Listener { return program.listener })
	connect(func() *cm.Listener {
		time.Sleep(50 * time.Millisecond)
		return rig.Must(program.Listen(address))
	})
}

func TestAConnectedServerKeepsItsPortForTheNextListener(t *testing.T) {
	program := start(t, cm.IWARPOptions{})
	address := program.listener.Addr().String()
	relisten := func() { program.listener = rig.Must(program.Listen(address)) }
	check(t, program.listener.Close())
	relisten()
	first, p, _ := program.accept(t, usualRequest)

	check(t, program.listener.Close())
	closed := time.Now()
	early, err := net.Dial("tcp", address)
	if relisten(); time.Since(closed) < 2*time.Second { // or the test was held up for too long
		check(t, err)
		newPeer(t, early).write(usualRequest.Append(nil))
		check(t, rig.Must(program.listener.Accept(patiently(t))).Reject(nil))
	}

	check(t, program.listener.Close())
	check(t, p.Close())
	check(t, first.failure())
	if _, err := net.Dial("tcp", address); !errors.Is(err, syscall.ECONNREFUSED) {
		t.Errorf("after the last connection: got %v", err)
	}
}

func TestAFINFollowsAnEmptyREAD(t *testing.T) {
	e, p, _ := start(t, cm.IWARPOptions{}).accept(t, usualRequest)
	began := time.Now()
	p.ping(1)
	check(t, e.conn.Close())
	// A test that was held up for longer than the grace sees only the FIN.
	if h, _, ok := p.next(); ok && h.Opcode != wire.ReadRequest || !ok && time.Since(began) < 100*time.Millisecond {
		t.Fatalf("got %+v, or the end (%t), at once", h, !ok)
	}
	if _, _, ok := p.next(); ok {
		t.Error("no FIN follows")
	}
}

// dialled has the program connect to the test. next returns each connection that it makes.
func dialled(t *testing.T, options cm.IWARPOptions) (e *end, next func() (*peer, wire.Startup), outcome func() error) {
	program := start(t, options)
	listener := rig.Must(net.Listen("tcp", "127.0.0.1:0"))
	t.Cleanup(func() { check(t, listener.Close()) })
	e = program.newEnd(t)
	done := make(chan error, 1)
	go func() {
		var err error
		e.conn, err = program.Dial(patiently(t), listener.Addr().String(), e.QP, cm.Options{})
		done <- err
	}()
	return e, func() (*peer, wire.Startup) {
		p := newPeer(t, rig.Must(listener.Accept()))
		p.in.CRC, p.out.CRC = true, true
		return p, rig.Must(wire.ReadStartup(p))
	}, func() error { return <-done }
}

func TestInitiator(t *testing.T) {
	t.Run("asks again until its RTR is answered", func(t *testing.T) {
		e, next, outcome := dialled(t, cm.IWARPOptions{})
		p, request := next()
		if !request.CRC || request.Markers || request.RTR != wire.RTRRead || request.ORD != verbs.MaxReads {
			t.Errorf("the request is %+v", request)
		}
		p.write((&wire.Startup{Reply: true, Revision: 2, Enhanced: true, PeerToPeer: true, RTR: wire.RTRRead, IRD: 1, ORD: 2}).Append(nil))
		check(t, outcome())
		p.expect(wire.ReadRequest)
		p.expect(wire.Write)
		p.expect(wire.Write)
		if info := rig.Must(e.Query()); info.MaxReads != 1 || info.State != verbs.ReadyToSend {
			t.Errorf("the QP is %+v", info)
		}
		// The RTR has the only place, so the SEND behind the READ waits too.
		rig.Must(e.PostSend(verbs.SendWR{Op: verbs.Read, Flags: verbs.Unsignaled}))
		expectMessage(e, p, func() {
			p.send(wire.Header{Opcode: wire.ReadResponse, Last: true}, nil)
			p.expect(wire.ReadRequest)
			p.send(wire.Header{Opcode: wire.ReadResponse, Last: true}, nil)
		})
	})
	t.Run("falls back to revision 1, and sends markers", func(t *testing.T) {
		e, next, outcome := dialled(t, cm.IWARPOptions{NoCRC: true})
		p, _ := next()
		check(t, p.Close())
		p, request := next()
		if request.Revision != 1 || request.CRC {
			t.Errorf("the second request is %+v", request)
		}
		p.write((&wire.Startup{Reply: true, Revision: 1, CRC: true, Markers: true}).Append(nil))
		p.in.Markers = true
		check(t, outcome())
		expectMessage(e, p, func() {})
	})
	for cause, reply := range map[wire.Cause]wire.Startup{wire.SmallIRD: {ORD: verbs.MaxReads + 1}, wire.NoRTR: {PeerToPeer: true}} {
		t.Run(cause.Error(), func(t *testing.T) {
			_, next, outcome := dialled(t, cm.IWARPOptions{})
			p, _ := next()
			reply.Reply, reply.Revision, reply.Enhanced = true, 2, true
			p.write(reply.Append(nil))
			if p.terminated(cause); !errors.Is(outcome(), syscall.EPROTO) {
				t.Error("the program was not told")
			}
		})
	}
	t.Run("gives up on silence", func(t *testing.T) {
		_, _, outcome := dialled(t, cm.IWARPOptions{Patience: 50 * time.Millisecond})
		if err := outcome(); !errors.Is(err, syscall.ETIMEDOUT) {
			t.Errorf("got %v", err)
		}
	})
	t.Run("names another protocol", func(t *testing.T) {
		_, next, outcome := dialled(t, cm.IWARPOptions{})
		p, _ := next()
		p.write([]byte("SSH-2.0-OpenSSH_9.2p1\r\n"))
		if err := outcome(); !errors.Is(err, syscall.EPROTO) || !strings.Contains(err.Error(), "SSH-2.0") {
			t.Errorf("got %v", err)
		}
	})
}
