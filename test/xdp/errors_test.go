package xdp_test

import (
	"testing"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

// refusal is a request that ends the connection. The responder reports it in the
// receive if status is set, and otherwise by the event.
type refusal struct {
	name            string
	opcode          wire.Opcode
	payload, length int
	spoil           func(*probe, *wire.Header)
	syndrome        wire.Syndrome
	status          verbs.Status
	event           verbs.EventType
}

const (
	requestError = verbs.EventInvalidRequest
	accessError  = verbs.EventAccessError
)

func asItIs(*probe, *wire.Header)          {}
func wrongTag(_ *probe, h *wire.Header)    { h.Key ^= 1 }
func wrongIndex(_ *probe, h *wire.Header)  { h.Key ^= 0x100 }
func wrongTop(_ *probe, h *wire.Header)    { h.Key ^= 1 << 31 }
func misaligned(_ *probe, h *wire.Header)  { h.Address += 4 }
func beforeStart(_ *probe, h *wire.Header) { h.Address-- }
func wrapping(_ *probe, h *wire.Header)    { h.Address = 1<<64 - 8 }
func atEnd(p *probe, h *wire.Header)       { h.Address += uint64(p.Size) }
func oneTooFar(p *probe, h *wire.Header)   { h.Address += uint64(p.Size) - uint64(h.Length) + 1 }

// after sends a good first packet ahead of the request. It carries zeros.
func after(opcode wire.Opcode, length int) func(*probe, *wire.Header) {
	return func(p *probe, h *wire.Header) {
		p.psn = h.PSN
		p.send(p.header(opcode, length), make([]byte, mtu))
		p.wantAnswer(wire.Ack, h.PSN)
		h.PSN = p.psn
	}
}

func qpWithout(right verbs.Access) func(*probe, *wire.Header) {
	return func(p *probe, _ *wire.Header) {
		p.Check(p.qp.Modify(verbs.Attr{Access: rig.RemoteRights &^ right}, verbs.AttrAccess))
	}
}

func mrWithout(right verbs.Access) func(*probe, *wire.Header) {
	return func(p *probe, _ *wire.Header) {
		p.Check(p.qp.MR.Reregister(p.B.PD, p.qp.MR.Bytes(), p.qp.MR.Addr(), rig.Rights&^right))
	}
}

func otherPD(p *probe, h *wire.Header) {
	pd := rig.Keep(p.Case, rig.Must(p.B.NewPD()))
	h.Key = rig.Keep(p.Case, rig.Must(pd.Register(p.qp.MR.Bytes(), rig.Rights))).Key()
}

func closedMR(p *probe, h *wire.Header) {
	mr := rig.Must(p.B.PD.Register(p.qp.MR.Bytes(), rig.Rights))
	h.Key = mr.Key()
	p.Check(mr.Close())
}

func skewedIOVA(p *probe, h *wire.Header) {
	h.Key, h.Address = rig.Keep(p.Case, rig.Must(p.B.PD.RegisterAt(p.qp.Bytes(1, 64), 0, rig.Rights))).Key(), 0
}

func noReads(p *probe, _ *wire.Header) {
	p.qp.Move(verbs.SendQueueDrain)
	p.Check(p.qp.Modify(verbs.Attr{}, verbs.AttrMaxPeerReads))
}

const receiveLength = mtu + 100

var refusals = []refusal{
	{"unknown opcode", 0x15, 0, 0, asItIs, 0x61, 0, requestError},
	{"SEND Middle first", 0x01, mtu, 0, asItIs, 0x61, 0, requestError},
	{"WRITE Last first", 0x08, 8, 0, asItIs, 0x61, 0, requestError},
	{"WRITE inside a SEND", 0x0a, 8, 8, after(0x00, 0), 0x61, verbs.ErrRemoteInvalidRequest, 0},
	{"SEND Last inside a WRITE", 0x02, 8, 0, after(0x06, 2*mtu), 0x61, 0, requestError},
	{"QP serves no WRITE", 0x0a, 8, 8, qpWithout(verbs.RemoteWrite), 0x61, 0, requestError},
	{"QP serves no READ", 0x0c, 0, 8, qpWithout(verbs.RemoteRead), 0x61, 0, requestError},
	{"QP serves no atomic", 0x14, 0, 8, qpWithout(verbs.RemoteAtomic), 0x61, 0, requestError},
	{"QP serves no ATOMIC WRITE", 0x1d, 8, 8, qpWithout(verbs.RemoteWrite), 0x61, 0, requestError},
	{"QP serves no FLUSH", 0x1c, 0, 8, qpWithout(verbs.RemoteFlushGlobal), 0x61, 0, requestError},
	{"FLUSH to nowhere", 0x1c, 0, 8, func(_ *probe, h *wire.Header) { h.Scope = 0 }, 0x61, 0, requestError},

	{"misaligned atomic", 0x14, 0, 8, misaligned, 0x61, 0, accessError},
	{"misaligned ATOMIC WRITE", 0x1d, 8, 8, misaligned, 0x61, 0, accessError},
	{"atomic aligned only by IOVA", 0x14, 0, 8, skewedIOVA, 0x61, 0, accessError},
	{"too many READs", 0x0c, 0, 8, noReads, 0x61, 0, accessError},

	{"payload past the MTU", 0x0a, mtu + 1, mtu + 1, asItIs, 0x61, 0, accessError},
	{"short First", 0x06, mtu - 4, 2 * mtu, asItIs, 0x61, 0, accessError},
	{"short Middle", 0x07, mtu - 4, 0, after(0x06, 3*mtu), 0x61, 0, accessError},
	{"empty Last", 0x02, 0, 0, after(0x00, 0), 0x61, verbs.ErrRemoteInvalidRequest, 0},
	{"WRITE longer than its RETH", 0x0a, 9, 8, asItIs, 0x61, 0, accessError},
	{"WRITE shorter than its RETH", 0x0a, 7, 8, asItIs, 0x61, 0, accessError},
	{"Last longer than its RETH", 0x08, 9, 0, after(0x06, mtu+8), 0x61, 0, accessError},
	{"First that is all of its RETH", 0x06, mtu, mtu, asItIs, 0x61, 0, accessError},
	{"READ with a payload", 0x0c, 4, 8, asItIs, 0x61, 0, accessError},
	{"READ past 2 GiB", 0x0c, 0, 1<<31 + 1, asItIs, 0x61, 0, accessError},
	{"ATOMIC WRITE of 16 bytes", 0x1d, 16, 16, asItIs, 0x61, 0, accessError},
	{"SEND past the receive", 0x02, receiveLength - mtu + 1, 0, after(0x00, 0), 0x61, verbs.ErrLocalLength, 0},

	{"key's tag", 0x0a, 8, 8, wrongTag, 0x62, 0, accessError},
	{"key's index", 0x0a, 8, 8, wrongIndex, 0x62, 0, accessError},
	{"key's top bit", 0x0a, 8, 8, wrongTop, 0x62, 0, accessError},
	{"key of a READ", 0x0c, 0, 8, wrongTag, 0x62, 0, accessError},
	{"key of an atomic", 0x13, 0, 8, wrongTag, 0x62, 0, accessError},
	{"key of a FLUSH", 0x1c, 0, 8, wrongTag, 0x62, 0, accessError},
	{"key of a WRITE with immediate", 0x0b, 8, 8, wrongTag, 0x62, verbs.ErrLocalAccess, 0},
	{"key of another PD", 0x0a, 8, 8, otherPD, 0x62, 0, accessError},
	{"key of a closed MR", 0x0a, 8, 8, closedMR, 0x62, 0, accessError},
	{"key revoked within a message", 0x08, 8, 0, func(p *probe, h *wire.Header) {
		after(0x06, mtu+8)(p, h)
		mrWithout(verbs.RemoteWrite)(p, h)
	}, 0x62, 0, accessError},
	{"range starts early", 0x0a, 8, 8, beforeStart, 0x62, 0, accessError},
	{"range ends late", 0x0a, 8, 8, oneTooFar, 0x62, 0, accessError},
	{"range of a later packet", 0x06, mtu, 3 * mtu, oneTooFar, 0x62, 0, accessError},
	{"range wraps", 0x0a, 16, 16, wrapping, 0x62, 0, accessError},
	{"range of a READ", 0x0c, 0, 8, oneTooFar, 0x62, 0, accessError},
	{"range of an atomic", 0x14, 0, 8, atEnd, 0x62, 0, accessError},
	{"range of a FLUSH", 0x1c, 0, 8, oneTooFar, 0x62, 0, accessError},
	{"MR allows no WRITE", 0x0a, 8, 8, mrWithout(verbs.RemoteWrite), 0x62, 0, accessError},
	{"MR allows no READ", 0x0c, 0, 8, mrWithout(verbs.RemoteRead), 0x62, 0, accessError},
	{"MR allows no atomic", 0x14, 0, 8, mrWithout(verbs.RemoteAtomic), 0x62, 0, accessError},
	{"MR allows no ATOMIC WRITE", 0x1d, 8, 8, mrWithout(verbs.RemoteWrite), 0x62, 0, accessError},
	{"MR allows no FLUSH", 0x1c, 0, 8, mrWithout(verbs.RemoteFlushGlobal), 0x62, 0, accessError},
	{"MR is not persistent", 0x1c, 0, 8, func(_ *probe, h *wire.Header) { h.Scope = wire.FlushPersistent }, 0x62, 0, accessError},

	{"receive is not writable", 0x04, 8, 0, mrWithout(rig.Rights), 0x63, verbs.ErrLocalProtection, 0},
}

func TestRefusals(t *testing.T) {
	w := rig.InKernel(t)
	for _, r := range refusals {
		for _, service := range reliable {
			w.Each(t, service.String()+"/"+r.name, func(c *rig.Case) { r.run(probeResponder(c, service)) })
		}
	}
}

func (r *refusal) run(p *probe) {
	p.qp.Recv(1, 0, receiveLength)
	p.qp.Recv(2, 0, receiveLength)
	h := p.header(r.opcode, r.length)
	h.Operand = 1
	r.spoil(p, &h)
	p.wantVerdict(p.send(h, message(1, r.payload)), simnet.Reply)
	p.wantAnswer(r.syndrome, h.PSN)
	p.qp.WantState(verbs.Error)

	// Not even a good request gets through afterwards.
	p.psn = h.PSN
	p.wantVerdict(p.send(p.header(0x0a, 8), message(1, 8)), simnet.Drop)
	p.take()
	p.Untouched(p.qp.MR.Bytes())

	flushed := uint64(1)
	if r.status != verbs.Success {
		p.qp.Received(1, r.status)
		p.WantEvents(p.B)
		flushed++
	} else {
		p.WantEvents(p.B, p.qp.Event(r.event))
	}
	for ; flushed <= 2 && p.qp.SRQ == nil; flushed++ {
		p.qp.Received(flushed, verbs.ErrFlushed)
	}
	p.qp.Quiet()
}

func TestSequence(t *testing.T) {
	w := rig.InKernel(t)
	w.Each(t, "one NAK for a gap", func(c *rig.Case) {
		p := probeResponder(c, verbs.RC)
		first, second, third := p.header(0x0a, 8), p.header(0x0a, 8), p.header(0x0a, 8)
		p.wantVerdict(p.send(second, message(2, 8)), simnet.Reply)
		p.wantAnswer(0x60, first.PSN)
		p.wantVerdict(p.send(third, message(3, 8)), simnet.Drop)
		p.take()
		c.Untouched(p.qp.MR.Bytes())

		p.send(first, message(1, 8))
		p.wantAnswer(wire.Ack, first.PSN)
		p.send(third, message(3, 8))
		p.wantAnswer(0x60, second.PSN)
		c.Holds(p.qp.Bytes(0, 8), 1)
	})
	w.Each(t, "a duplicate is only acknowledged", func(c *rig.Case) {
		p := probeResponder(c, verbs.RC)
		p.qp.Recv(1, 0, 8)
		p.qp.Recv(2, 0, 8)
		send, write := p.header(0x04, 8), p.header(0x0a, 8)
		send.AckReq = false
		p.send(send, message(1, 8))
		p.take()
		p.send(write, message(2, 8))
		p.wantAnswer(wire.Ack, write.PSN)
		for _, h := range []wire.Header{send, write} {
			p.send(h, message(3, 8))
			p.wantAnswer(wire.Ack, write.PSN)
		}
		c.Holds(p.qp.Bytes(0, 8), 2)
		p.qp.Received(1, verbs.Success)
		p.qp.Quiet()
	})
	w.Each(t, "a READ resumes with First", func(c *rig.Case) {
		p := probeResponder(c, verbs.RC)
		copy(p.qp.Bytes(mtu, mtu), message(1, mtu))
		h := p.header(0x0c, 3*mtu)
		p.send(h, nil)
		p.take(0x0d, 0x0e, 0x0f)
		h.PSN, h.Address, h.Length = h.PSN.Add(1), h.Address+mtu, 2*mtu
		p.send(h, nil)
		c.Holds(p.take(0x0d, 0x0f)[0].Payload, 1)
	})
	w.Each(t, "answers keep their order", func(c *rig.Case) {
		p := probeResponder(c, verbs.RC)
		p.inject(p.frame(p.header(0x0c, 2*mtu), nil))
		p.psn = p.psn.Add(1)
		p.wantVerdict(p.inject(p.frame(p.header(0x14, 8), nil)), simnet.Drop)
		p.psn = p.psn.Add(1)
		p.wantVerdict(p.inject(p.frame(p.header(0x0a, 0), nil)), simnet.Drop)
		p.take(0x0d, 0x0f, 0x12, 0x11)
	})
	for name, opcode := range map[string]wire.Opcode{"SEND": 0x04, "WRITE with immediate": 0x0b} {
		w.Each(t, "RNR for a "+name, func(c *rig.Case) {
			c.Attr.MinRNRTimer = 26
			p := probeResponder(c, verbs.RC)
			h := p.header(opcode, 8)
			p.wantVerdict(p.send(h, message(1, 8)), simnet.Reply)
			p.wantAnswer(0x20|26, h.PSN)
			c.Untouched(p.qp.MR.Bytes())
			p.qp.Recv(1, 0, 8)
			p.send(h, message(1, 8))
			p.wantAnswer(wire.Ack, h.PSN)
			p.qp.Received(1, verbs.Success)
			c.WantEvents(c.B)
		})
	}
	w.Each(t, "an empty request needs no key", func(c *rig.Case) {
		p := probeResponder(c, verbs.RC)
		for _, pair := range [][2]wire.Opcode{{0x0a, 0x11}, {0x0c, 0x10}} {
			h := p.header(pair[0], 0)
			h.Key, h.Address = 0, 0
			p.send(h, nil)
			if got := p.take(pair[1])[0]; got.Syndrome != wire.Ack {
				c.Errorf("answer %+v", got.Header)
			}
		}
	})
}

// The requester's side of the error table. Work 1 is a WRITE that the response
// acknowledges, 2 is what it answers, and 3 is flushed although it is unsignalled.
func TestFatalResponses(t *testing.T) {
	w := rig.InKernel(t)
	for _, r := range []struct {
		name     string
		op       verbs.Op
		response wire.Opcode
		syndrome wire.Syndrome
		payload  int
		status   verbs.Status
	}{
		{"sequence NAK", verbs.Write, 0x11, 0x60, 0, verbs.ErrRetryExceeded},
		{"RNR NAK", verbs.Send, 0x11, 0x21, 0, verbs.ErrRNRRetryExceeded},
		{"invalid request", verbs.Write, 0x11, 0x61, 0, verbs.ErrRemoteInvalidRequest},
		{"remote access", verbs.Read, 0x11, 0x62, 0, verbs.ErrRemoteAccess},
		{"remote operation", verbs.Send, 0x11, 0x63, 0, verbs.ErrRemoteOperation},
		{"invalid SRQ", verbs.Send, 0x11, 0x64, 0, verbs.ErrRemoteInvalidSRQ},
		{"data for a WRITE", verbs.Write, 0x10, 0x1f, 8, verbs.ErrBadResponse},
		{"data for an atomic", verbs.FetchAdd, 0x10, 0x1f, 8, verbs.ErrBadResponse},
		{"result for a READ", verbs.Read, 0x12, 0x1f, 0, verbs.ErrBadResponse},
		{"long READ response", verbs.Read, 0x10, 0x1f, 9, verbs.ErrLocalLength},
		{"short READ response", verbs.Read, 0x10, 0x1f, 7, verbs.ErrLocalLength},
	} {
		w.Each(t, r.name, func(c *rig.Case) {
			c.Attr.Retries, c.Attr.RNRRetries = 0, 0
			p := probeRequester(c, verbs.RC)
			p.qp.Recv(4, 0, 8)
			p.qp.Post(
				verbs.SendWR{ID: 1, Op: verbs.Write},
				verbs.SendWR{ID: 2, Op: r.op, Local: p.qp.MR.Slice(0, 8)},
				verbs.SendWR{ID: 3, Op: verbs.Write, Flags: verbs.Unsignaled},
			)
			p.psn = p.psn.Add(1)
			h := p.header(r.response, 0)
			h.Syndrome, h.Original = r.syndrome, 5
			p.send(h, message(1, r.payload))

			p.qp.Sent(1, verbs.Success)
			p.qp.Sent(2, r.status)
			p.qp.Sent(3, verbs.ErrFlushed)
			p.qp.Received(4, verbs.ErrFlushed)
			p.qp.WantState(verbs.Error)
			c.Is("the QP's error", rig.Must(p.qp.Query()).Err, r.status)
			c.Untouched(p.qp.MR.Bytes())
		})
	}
}

func TestResponsesThatEndNothing(t *testing.T) {
	w := rig.InKernel(t)
	w.Once(t, "stale and reserved", func(c *rig.Case) {
		p := probeRequester(c, verbs.RC)
		p.qp.Post(verbs.SendWR{ID: 1, Op: verbs.Write})
		p.take(0x0a)
		good := p.header(0x11, 0)
		for _, bad := range []struct {
			syndrome wire.Syndrome
			psn      wire.PSN
		}{{0x62, good.PSN - 1}, {0x1f, good.PSN + 1}, {0x40, good.PSN}, {0x65, good.PSN}, {0x9f, good.PSN}} {
			h := good
			h.Syndrome, h.PSN = bad.syndrome, bad.psn
			p.send(h, nil)
			p.qp.Quiet()
		}
		c.WantCount(c.A, "stale_responses", 5)
		p.send(good, nil)
		p.qp.Sent(1, verbs.Success)
	})
	w.Once(t, "implied NAK", func(c *rig.Case) {
		p := probeRequester(c, verbs.RC)
		p.qp.Post(verbs.SendWR{Op: verbs.Read, Local: p.qp.MR.Slice(0, 3*mtu)}, verbs.SendWR{Op: verbs.Write})
		p.take(0x0c, 0x0a)
		p.send(p.header(0x0d, 0), message(1, mtu))
		lost := p.header(0x0e, 0)
		p.send(p.header(0x0f, 0), message(1, mtu))
		p.send(p.header(0x11, 0), nil)
		if again := p.take(0x0c, 0x0a)[0]; again.PSN != lost.PSN || again.Address != mtu || again.Length != 2*mtu {
			c.Errorf("asked again for %+v", again.Header)
		}
		p.qp.Quiet()
	})
	w.Once(t, "credits", func(c *rig.Case) {
		p := probeRequester(c, verbs.RC)
		ack := func(packets uint32, credits wire.Syndrome) {
			h := p.header(0x11, 0)
			h.PSN, h.MSN, h.Syndrome = rig.FirstPSN.Add(packets-1), packets, credits
			p.send(h, nil)
		}
		p.qp.Post(verbs.SendWR{Op: verbs.Send})
		p.take(0x04)
		ack(1, 2)
		p.qp.Post(verbs.SendWR{Op: verbs.Send}, verbs.SendWR{Op: verbs.Write}, verbs.SendWR{Op: verbs.WriteImm})
		p.take(0x04, 0x0a, 0x0b)
		p.qp.Post(verbs.SendWR{Op: verbs.Send}, verbs.SendWR{Op: verbs.Send}, verbs.SendWR{Op: verbs.Send})
		p.take()
		ack(1, 3) // a repeated ACK may bring more
		p.take(0x04)
		ack(5, 0) // with none left, one message goes to ask for them
		p.take(0x04)
		ack(5, 31)
		p.take(0x04)
	})
}
