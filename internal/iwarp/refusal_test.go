package iwarp_test

import (
	"bytes"
	"errors"
	"io"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

var data = bytes.Repeat([]byte{0xaa}, 16)

func write(key rdma.Key, to uint64) wire.Header {
	return wire.Header{Opcode: wire.Write, Last: true, STag: key, TO: to}
}

func untagged(opcode wire.Opcode, msn uint32) wire.Header {
	return wire.Header{Opcode: opcode, Last: true, MSN: msn}
}

func (p *peer) readRequest(msn uint32, key rdma.Key, from uint64, length uint32) []byte {
	read := wire.Read{Length: length, Source: rdma.Remote{Key: key, Addr: from}}
	return p.fpdu(untagged(wire.ReadRequest, msn), read.Append(nil))
}

func (p *peer) atomic(a wire.Atomic) []byte {
	return p.fpdu(untagged(wire.AtomicRequest, 1), a.Append(nil))
}

// altered is an FPDU with a right CRC and one wrong byte.
func (p *peer) altered(h wire.Header, at int, value byte) []byte {
	b := append(wire.Begin(nil, &h, len(data)), data...)
	b[at] = value
	return p.out.Seal(b, 0)
}

// alias registers the end's memory again, on other terms.
func (e *end) alias(pd *verbs.PD, access verbs.Access) rdma.Key {
	return rig.Must(pd.RegisterAt(e.mr.Bytes(), mrAddr, access)).Key()
}

func (e *end) foreign() rdma.Key { return e.alias(rig.Must(e.PD().Device().NewPD()), rig.Rights) }

func (e *end) at(addr uint64) rdma.Remote { return rdma.Remote{Key: e.mr.Key(), Addr: addr} }

var faults = []struct {
	name  string
	cause wire.Cause
	bytes func(*end, *peer) []byte
}{
	{"WRITE/STag", wire.TaggedBadSTag, func(e *end, p *peer) []byte { return p.fpdu(write(e.mr.Key()^1, mrAddr), data) }},
	{"WRITE/before", wire.TaggedBadBounds, func(e *end, p *peer) []byte { return p.fpdu(write(e.mr.Key(), mrAddr-1), data) }},
	{"WRITE/past", wire.TaggedBadBounds, func(e *end, p *peer) []byte { return p.fpdu(write(e.mr.Key(), mrAddr+mrSize-15), data) }},
	{"WRITE/wraps", wire.TaggedTOWraps, func(e *end, p *peer) []byte { return p.fpdu(write(e.mr.Key(), ^uint64(7)), data) }},
	{"WRITE/PD", wire.TaggedForeignSTag, func(e *end, p *peer) []byte { return p.fpdu(write(e.foreign(), mrAddr), data) }},
	{"WRITE/rights", wire.BadRights, func(e *end, p *peer) []byte {
		return p.fpdu(write(e.alias(e.PD(), verbs.LocalWrite|verbs.RemoteRead), mrAddr), data)
	}},
	{"WRITE/CRC", wire.BadCRC, func(e *end, p *peer) []byte {
		b := p.fpdu(write(e.mr.Key(), mrAddr), data)
		b[len(b)-5] ^= 1
		return b
	}},
	{"WRITE/DDP version", wire.TaggedVersion, func(e *end, p *peer) []byte { return p.altered(write(e.mr.Key(), mrAddr), 2, 0xc2) }},
	{"WRITE/RDMAP version", wire.BadVersion, func(e *end, p *peer) []byte { return p.altered(write(e.mr.Key(), mrAddr), 3, 0x80) }},
	{"WRITE/as a SEND", wire.BadOpcode, func(e *end, p *peer) []byte { return p.altered(write(e.mr.Key(), mrAddr), 3, 0x43) }},
	{"no header", wire.StreamFailed, func(_ *end, p *peer) []byte { return p.out.Seal([]byte{0, 2, 0x41, 0x43}, 0) }},
	{"no length", wire.StreamFailed, func(_ *end, p *peer) []byte { return p.out.Seal([]byte{0, 0}, 0) }},
	{"unknown opcode", wire.BadOpcode, func(_ *end, p *peer) []byte { return p.altered(untagged(wire.Send, 1), 3, 0x4f) }},
	{"SEND/DDP version", wire.UntaggedVersion, func(_ *end, p *peer) []byte { return p.altered(untagged(wire.Send, 1), 2, 0x40) }},
	{"SEND/queue", wire.BadQueue, func(_ *end, p *peer) []byte { return p.altered(untagged(wire.Send, 1), 11, 7) }},
	{"SEND/MSN", wire.BadMSN, func(_ *end, p *peer) []byte { return p.fpdu(untagged(wire.Send, 2), data) }},
	{"SEND/offset", wire.BadMO, func(_ *end, p *peer) []byte { return p.altered(untagged(wire.Send, 1), 19, 4) }},
	{"SEND/too long", wire.TooLong, func(_ *end, p *peer) []byte { return p.fpdu(untagged(wire.Send, 1), slices.Concat(data, data[:1])) }},
	{"SEND/no receive", wire.NoBuffer, func(_ *end, p *peer) []byte {
		return append(p.fpdu(untagged(wire.Send, 1), nil), p.fpdu(untagged(wire.Send, 2), data)...)
	}},
	{"SEND/changes its opcode", wire.BadOpcode, func(_ *end, p *peer) []byte {
		return append(p.fpdu(wire.Header{Opcode: wire.Send, MSN: 1}, nil), p.fpdu(untagged(wire.Immediate, 1), data[:8])...)
	}},
	{"SEND/invalidates an MR", wire.CannotInvalidate, func(e *end, p *peer) []byte {
		return p.fpdu(wire.Header{Opcode: wire.SendInvalidate, Last: true, MSN: 1, STag: e.mr.Key()}, data)
	}},
	{"immediate/length", wire.TooLong, func(_ *end, p *peer) []byte { return p.fpdu(untagged(wire.Immediate, 1), data) }},
	{"READ/STag", wire.BadSTag, func(e *end, p *peer) []byte { return p.readRequest(1, e.mr.Key()^1, mrAddr, 8) }},
	{"READ/past", wire.BadBounds, func(e *end, p *peer) []byte { return p.readRequest(1, e.mr.Key(), mrAddr, mrSize+1) }},
	{"READ/wraps", wire.TOWraps, func(e *end, p *peer) []byte { return p.readRequest(1, e.mr.Key(), ^uint64(0), 2) }},
	{"READ/PD", wire.ForeignSTag, func(e *end, p *peer) []byte { return p.readRequest(1, e.foreign(), mrAddr, 8) }},
	{"READ/rights", wire.BadRights, func(e *end, p *peer) []byte { return p.readRequest(1, e.alias(e.PD(), 0), mrAddr, 8) }},
	{"READ/MSN", wire.BadMSN, func(e *end, p *peer) []byte { return p.readRequest(0, e.mr.Key(), mrAddr, 8) }},
	{"READ/short", wire.StreamFailed, func(_ *end, p *peer) []byte { return p.fpdu(untagged(wire.ReadRequest, 1), data) }},
	{"atomic/misaligned", wire.StreamFailed, func(e *end, p *peer) []byte { return p.atomic(wire.NewFetchAdd(1, e.at(mrAddr+4), 1)) }},
	{"atomic/past", wire.BadBounds, func(e *end, p *peer) []byte { return p.atomic(wire.NewFetchAdd(1, e.at(mrAddr+mrSize), 1)) }},
	{"atomic/operation", wire.BadOpcode, func(e *end, p *peer) []byte { return p.atomic(wire.Atomic{Op: 1, Target: e.at(mrAddr)}) }},
	{"response/to no READ", wire.BadOpcode, func(e *end, p *peer) []byte {
		return p.fpdu(wire.Header{Opcode: wire.ReadResponse, Last: true, STag: e.mr.Key(), TO: mrAddr}, data)
	}},
	{"response/to no atomic", wire.BadOpcode, func(_ *end, p *peer) []byte { return p.fpdu(untagged(wire.AtomicResponse, 1), data[:12]) }},
}

func TestFaultsAreTerminated(t *testing.T) {
	program := start(t, cm.IWARPOptions{})
	_, bystander, _ := program.accept(t, usualRequest)
	pings := uint32(0)
	for _, fault := range faults {
		t.Run(fault.name, func(t *testing.T) {
			e, p, _ := program.accept(t, usualRequest)
			e.receive(0, len(data))
			// What follows a fault is good, and must have no effect either.
			p.write(fault.bytes(e, p), p.fpdu(write(e.mr.Key(), mrAddr), data))
			p.terminated(fault.cause)
			if err := e.failure(); !errors.Is(err, fault.cause) {
				t.Errorf("the QP has failed with %v", err)
			}
			e.untouched()
			pings++
			bystander.ping(pings)
		})
	}
}

func TestREADsPastTheIRDAreTerminated(t *testing.T) {
	e, p, _ := start(t, cm.IWARPOptions{}).accept(t, usualRequest)
	var requests [][]byte
	for msn := range uint32(usualRequest.ORD + 1) {
		requests = append(requests, p.readRequest(msn+1, e.mr.Key(), mrAddr, 8))
	}
	p.write(requests...)
	for range usualRequest.ORD {
		p.expect(wire.ReadResponse)
	}
	p.terminated(wire.NoBuffer)
}

func TestBadResponsesAreTerminated(t *testing.T) {
	program := start(t, cm.IWARPOptions{})
	for name, fault := range map[string]struct {
		cause  wire.Cause
		spoil  func(*wire.Header)
		length int
	}{
		"STag":   {wire.TaggedBadSTag, func(h *wire.Header) { h.STag++ }, 8},
		"offset": {wire.TaggedBadBounds, func(h *wire.Header) { h.TO += 8 }, 8},
		"long":   {wire.TaggedBadBounds, func(*wire.Header) {}, 9},
		"short":  {wire.StreamFailed, func(*wire.Header) {}, 7},
		"atomic": {wire.BadOpcode, func(h *wire.Header) { *h = untagged(wire.AtomicResponse, 1) }, 12},
	} {
		t.Run(name, func(t *testing.T) {
			e, p, _ := program.accept(t, usualRequest)
			p.ping(1)
			rig.Must(e.PostSend(verbs.SendWR{Op: verbs.Read, Local: e.mr.Slice(0, 8)}))
			_, body := p.expect(wire.ReadRequest)
			sink := wire.ParseRead(body).Sink
			h := wire.Header{Opcode: wire.ReadResponse, Last: true, STag: sink.Key, TO: sink.Addr}
			fault.spoil(&h)
			p.send(h, data[:fault.length])
			p.terminated(fault.cause)
			e.next(verbs.ErrFlushed)
			e.untouched()
		})
	}
}

func TestASendWaitsForItsReceive(t *testing.T) {
	const messages = 300
	e, p, _ := start(t, cm.IWARPOptions{}).accept(t, usualRequest)
	e.receive(0, 1)
	for i := range messages {
		p.send(untagged(wire.Send, uint32(i+1)), []byte{byte(i)})
	}
	for i := range messages {
		if e.next(verbs.Success); e.mr.Bytes()[0] != byte(i) {
			t.Fatalf("message %d holds %d", i, e.mr.Bytes()[0])
		}
		e.receive(0, 1)
	}
}

func TestSilentPeersAreGivenUp(t *testing.T) {
	program := start(t, cm.IWARPOptions{Patience: time.Second})
	peerToPeer := usualRequest
	peerToPeer.PeerToPeer, peerToPeer.RTR = true, wire.RTRWrite
	noRTR, _, _ := program.accept(t, peerToPeer)
	idle, idler, _ := program.accept(t, usualRequest)
	idler.ping(1)

	noRequest := program.dial(t)
	noRequest.write([]byte("MPA ID"))

	midFPDU, p, _ := program.accept(t, usualRequest)
	p.write(p.fpdu(write(midFPDU.mr.Key(), mrAddr), data)[:30])

	midMessage, p, _ := program.accept(t, usualRequest)
	midMessage.receive(0, len(data))
	p.send(wire.Header{Opcode: wire.Send, MSN: 1}, nil)

	noResponse, p, _ := program.accept(t, usualRequest)
	p.ping(1)
	rig.Must(noResponse.PostSend(verbs.SendWR{Op: verbs.Read}))

	// The response is far more than two sockets hold.
	unread, p, _ := program.accept(t, usualRequest)
	large := rig.Must(program.pd.RegisterAt(make([]byte, 256<<20), 0, verbs.RemoteRead))
	p.write(p.readRequest(1, large.Key(), 0, 256<<20))

	// That its kernel takes what it is sent is no excuse.
	writtenTo, p, _ := program.accept(t, usualRequest)
	p.ping(1)
	p.write([]byte{0})
	xrocetest.Eventually(t, "a peer that only takes bytes to be given up", func() bool {
		rig.Must(writtenTo.PostSend(verbs.SendWR{Op: verbs.Write, Flags: verbs.Unsignaled}))
		return writtenTo.conn.Err() != nil
	})

	for name, e := range map[string]*end{
		"no RTR": noRTR, "half an FPDU": midFPDU, "half a SEND": midMessage, "no response": noResponse, "never reads": unread, "written to": writtenTo,
	} {
		if err := e.failure(); !errors.Is(err, syscall.ETIMEDOUT) {
			t.Errorf("%s: the QP has failed with %v", name, err)
		}
		e.untouched()
	}
	noResponse.next(verbs.ErrRetryExceeded)
	if _, err := noRequest.Read(make([]byte, 1)); !errors.Is(err, io.EOF) {
		t.Errorf("half a request: got %v", err)
	}
	if idler.ping(2); idle.conn.Err() != nil {
		t.Errorf("a peer that owes nothing: %v", idle.conn.Err())
	}
}

// conversation has every kind of message, and what it leaves at the start of the MR.
func conversation(e *end, p *peer) (stream, result []byte) {
	stream = slices.Concat(
		p.fpdu(wire.Header{Opcode: wire.Send, MSN: 1}, []byte("he")),
		p.fpdu(write(e.mr.Key(), mrAddr+5), []byte("abc")),
		p.fpdu(wire.Header{Opcode: wire.Send, Last: true, MSN: 1, MO: 2}, []byte("llo")),
		p.fpdu(write(e.mr.Key(), mrAddr+8), []byte("22222222")),
		p.fpdu(untagged(wire.Immediate, 2), wire.AppendImmediate(nil, 7)),
		p.atomic(wire.NewFetchAdd(9, e.at(mrAddr+8), 0x0101010101010101)),
		p.readRequest(2, e.mr.Key(), mrAddr, 16),
	)
	return stream, []byte("helloabc33333333")
}

func TestStreamCutAtEveryOffset(t *testing.T) {
	program := start(t, cm.IWARPOptions{})
	for cut, length := 1, 2; cut < length; cut++ {
		e, p, _ := program.accept(t, usualRequest)
		e.receive(0, 5)
		e.receive(0, 0)
		stream, want := conversation(e, p)
		length = len(stream)
		p.write(stream[:cut])
		program.device.Progress()
		p.write(stream[cut:])
		_, result := p.expect(wire.AtomicResponse)
		_, got := p.expect(wire.ReadResponse)
		sent, immediate := e.next(verbs.Success), e.next(verbs.Success)
		if !bytes.Equal(got, want) || wire.ParseAtomicResult(result) != (wire.AtomicResult{ID: 9, Original: 0x3232323232323232}) ||
			sent.Len != 5 || immediate.Op != verbs.RecvWriteImm || immediate.Len != 8 || immediate.Imm != 7 {
			t.Fatalf("cut at %d: read %q, fetched % x, received %+v and %+v", cut, got, result, sent, immediate)
		}
	}
}

// Whatever arrives, the connection ends when the stream does, and only the MR has changed.
func FuzzConnection(f *testing.F) {
	program := start(f, cm.IWARPOptions{NoCRC: true})
	request := usualRequest
	request.CRC = false
	// Each run has a new key, which takes the place of this one.
	model, plain := program.newEnd(f), &peer{}
	keyOf := func(e *end) []byte { return wire.Begin(nil, new(write(e.mr.Key(), 0)), 0)[4:8] }
	stream, _ := conversation(model, plain)
	f.Add(bytes.ReplaceAll(stream, keyOf(model), []byte("STag")), uint16(40))
	for _, fault := range faults {
		f.Add(bytes.ReplaceAll(fault.bytes(model, plain), keyOf(model), []byte("STag")), uint16(9))
	}
	f.Fuzz(func(t *testing.T, stream []byte, cut uint16) {
		e, p, _ := program.accept(t, request)
		for range 128 {
			e.receive(mrSize-len(data), len(data))
		}
		stream = bytes.ReplaceAll(stream, []byte("STag"), keyOf(e))
		at := int(cut) % (len(stream) + 1)
		p.write(stream[:at])
		program.device.Progress()
		p.write(stream[at:])
		check(t, p.CloseWrite())
		for _, _, ok := p.next(); ok; {
			_, _, ok = p.next()
		}
		xrocetest.Eventually(t, "the QP to fail", func() bool { return rig.Must(e.Query()).State == verbs.Error })
		clear(e.mr.Bytes())
		e.untouched()
	})
}
