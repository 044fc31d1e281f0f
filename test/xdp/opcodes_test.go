package xdp_test

import (
	"encoding/binary"
	"fmt"
	"slices"
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

var (
	everyService = rig.Services
	connected    = []verbs.QPType{verbs.RC, verbs.UC, verbs.XRCInitiator}
	reliable     = []verbs.QPType{verbs.RC, verbs.XRCInitiator}
)

// transfer is a SEND or a WRITE: the low bits of its packets' opcodes, as the
// standard gives them, and the receive completion that it makes.
type transfer struct {
	op       verbs.Op
	opcodes  []wire.Opcode
	services []verbs.QPType
	receive  verbs.Completion
}

var (
	plain       = verbs.Completion{Op: verbs.Recv}
	withImm     = verbs.Completion{Op: verbs.Recv, Flags: verbs.HasImm, Imm: immediate}
	invalidated = verbs.Completion{Op: verbs.Recv, Flags: verbs.HasInvalidated}
	written     = verbs.Completion{Op: verbs.RecvWriteImm, Flags: verbs.HasImm, Imm: immediate}

	transfers = []transfer{
		{verbs.Send, []wire.Opcode{0x00, 0x01, 0x02}, connected, plain},
		{verbs.SendImm, []wire.Opcode{0x00, 0x03}, connected, withImm},
		{verbs.Send, []wire.Opcode{0x04}, everyService, plain},
		{verbs.SendImm, []wire.Opcode{0x05}, everyService, withImm},
		{verbs.Write, []wire.Opcode{0x06, 0x07, 0x08}, connected, verbs.Completion{}},
		{verbs.WriteImm, []wire.Opcode{0x06, 0x09}, connected, written},
		{verbs.Write, []wire.Opcode{0x0a}, connected, verbs.Completion{}},
		{verbs.WriteImm, []wire.Opcode{0x0b}, connected, written},
		{verbs.SendInvalidate, []wire.Opcode{0x00, 0x16}, reliable, invalidated},
		{verbs.SendInvalidate, []wire.Opcode{0x17}, reliable, invalidated},
	}
)

// length leaves the last packet in need of a pad.
func (x *transfer) length() int { return (len(x.opcodes)-1)*mtu + 101 }

func eachTransfer(t *testing.T, run func(*rig.Case, verbs.QPType, *transfer)) {
	w := rig.InKernel(t)
	for _, x := range transfers {
		for _, service := range x.services {
			w.Each(t, fmt.Sprintf("%s/%x", service, x.opcodes), func(c *rig.Case) { run(c, service, &x) })
		}
	}
}

func TestTransfersIn(t *testing.T) {
	eachTransfer(t, func(c *rig.Case, service verbs.QPType, x *transfer) {
		p := probeResponder(c, service)
		p.qp.Recv(1, 0, 4*mtu)
		want, status, start, key := x.receive, verbs.Success, 0, p.qp.MR.Key()
		switch {
		case service == verbs.UD:
			want.Flags, start = want.Flags|c.GRHFlags(), verbs.GRHLen
		case x.op == verbs.SendInvalidate && service == verbs.RC:
			key = p.qp.Bind(p.qp.NewWindow(verbs.Type2), 0, 8, verbs.RemoteRead).Key
			want.Invalidated = key
		case x.op == verbs.SendInvalidate:
			status = verbs.ErrLocalAccess // an XRC target cannot have bound a window
		}

		p.deliver(service, x, key)
		c.Holds(p.qp.Bytes(start, x.length()), 1)
		c.Untouched(p.qp.MR.Bytes()[start+x.length():])
		if x.op != verbs.Write {
			got := p.qp.Received(1, status)
			want.ID, want.Len, want.Time = 1, start+x.length(), got.Time
			want.QPN, want.SourceQPN = p.qp.Number(), p.peer.Number()
			if status == verbs.Success && got != want {
				c.Errorf("completion %+v, want %+v", got, want)
			}
		}
		p.qp.Quiet()
	})
}

// deliver sends a transfer's packets, and checks the verdict on each and its answer.
func (p *probe) deliver(service verbs.QPType, x *transfer, key verbs.Key) {
	acks, verdict := slices.Contains(reliable, service), simnet.Drop
	if acks && (!p.Ordinary || x.op < verbs.Write) {
		verdict = simnet.Reply
	}
	for i, part := range slices.Collect(slices.Chunk(message(1, x.length()), mtu)) {
		h := p.header(x.opcodes[i], x.length())
		h.Key = key
		p.wantVerdict(p.send(h, part), verdict)
		if !acks {
			p.take()
			continue
		}
		if ack := p.take(0x11)[0]; ack.Syndrome != wire.Ack || ack.PSN != h.PSN || int(ack.MSN) != (i+1)/len(x.opcodes) {
			p.Errorf("packet %d drew %+v", i, ack.Header)
		}
	}
}

func TestTransfersOut(t *testing.T) {
	eachTransfer(t, func(c *rig.Case, service verbs.QPType, x *transfer) {
		p := probeRequester(c, service)
		pattern.Seed(1).Fill(p.qp.MR.Bytes())
		remote := verbs.Remote{Addr: 0x1122334455667788, Key: 0x99aabbcc}
		p.qp.Post(verbs.SendWR{ID: 1, Op: x.op, Flags: verbs.Solicited, Local: p.qp.MR.Slice(0, x.length()), Remote: remote, Imm: immediate})

		var payload []byte
		packets := p.take(x.opcodes...)
		for i, packet := range packets {
			payload = append(payload, packet.Payload...)
			l, last := packet.Opcode.Layout(), i == len(packets)-1
			if packet.PSN != rig.FirstPSN.Add(uint32(i)) || packet.Solicited != (last && x.op != verbs.Write) ||
				l.Has(wire.HasRETH) && (packet.Address != remote.Addr || int(packet.Length) != x.length()) ||
				l.Traits&(wire.HasRETH|wire.HasIETH) != 0 && packet.Key != remote.Key ||
				l.Has(wire.HasImm) && packet.Imm != immediate ||
				l.Has(wire.HasXRCETH) && packet.SRQ != p.peer.SRQ.Number() ||
				l.Has(wire.HasDETH) && (packet.QKey != rig.QKey || packet.SourceQPN != p.qp.Number()) {
				c.Errorf("packet %d is %+v", i, packet.Header)
			}
		}
		p.wantData(payload, 1, x.length())

		if last := packets[len(packets)-1]; slices.Contains(reliable, service) {
			if !last.AckReq {
				c.Error("the last packet asks for no ACK")
			}
			p.qp.Quiet()
			p.psn = last.PSN
			p.wantVerdict(p.send(p.header(0x11, 0), nil), simnet.Drop)
		}
		if got := p.qp.Sent(1, verbs.Success); got.Op != x.op || got.QPN != p.qp.Number() {
			c.Errorf("completion %+v", got)
		}
	})
}

// fetch is a request that only its own response completes. The word at its
// address starts as 5, and every operand is 2.
type fetch struct {
	op        verbs.Op
	request   wire.Opcode
	length    int
	compare   uint64
	responses []wire.Opcode
	after     uint64
}

var fetches = []fetch{
	{verbs.Read, 0x0c, 0, 0, []wire.Opcode{0x10}, 5},
	{verbs.Read, 0x0c, 101, 0, []wire.Opcode{0x10}, 5},
	{verbs.Read, 0x0c, 257, 0, []wire.Opcode{0x10}, 5},
	{verbs.Read, 0x0c, 2*mtu + 1, 0, []wire.Opcode{0x0d, 0x0e, 0x0f}, 5},
	{verbs.CompareSwap, 0x13, 8, 5, []wire.Opcode{0x12}, 2},
	{verbs.CompareSwap, 0x13, 8, 6, []wire.Opcode{0x12}, 5},
	{verbs.FetchAdd, 0x14, 8, 0, []wire.Opcode{0x12}, 7},
	{verbs.Flush, 0x1c, 0, 0, []wire.Opcode{0x10}, 5},
	{verbs.AtomicWrite, 0x1d, 8, 0, []wire.Opcode{0x10}, 2},
}

func eachFetch(t *testing.T, run func(*rig.Case, verbs.QPType, *fetch)) {
	w := rig.InKernel(t)
	for _, f := range fetches {
		for _, service := range reliable {
			w.Each(t, fmt.Sprintf("%s/%s,%d,%d", service, f.op, f.length, f.compare), func(c *rig.Case) { run(c, service, &f) })
		}
	}
}

func TestFetchesIn(t *testing.T) {
	eachFetch(t, func(c *rig.Case, service verbs.QPType, f *fetch) {
		p := probeResponder(c, service)
		memory := p.qp.MR.Bytes()
		pattern.Seed(1).Fill(memory)
		binary.NativeEndian.PutUint64(memory, 5)
		h := p.header(f.request, f.length)
		h.Operand, h.Compare = 2, f.compare
		var payload, read []byte
		switch f.op {
		case verbs.AtomicWrite:
			payload = binary.NativeEndian.AppendUint64(nil, 2)
		case verbs.Read:
			read = memory[:f.length]
		default:
		}
		verdict := simnet.Reply
		if f.length > 256 || f.length > 0 && c.Ordinary {
			verdict = simnet.Drop
		}
		p.wantVerdict(p.send(h, payload), verdict)

		// A duplicate gets the same answer, and is not executed again.
		for range 2 {
			var data []byte
			for i, r := range p.take(f.responses...) {
				data = append(data, r.Payload...)
				l := r.Opcode.Layout()
				if r.PSN != h.PSN.Add(uint32(i)) || l.Has(wire.HasAETH) && (r.Syndrome != wire.Ack || r.MSN != 1) ||
					l.Has(wire.HasAtomicAckETH) && r.Original != 5 {
					c.Errorf("response %d is %+v", i, r.Header)
				}
			}
			if word := binary.NativeEndian.Uint64(memory); word != f.after || !slices.Equal(data, read) {
				c.Fatalf("the word is %d, want %d; read % x", word, f.after, data)
			}
			p.send(h, payload)
		}
		if got, want := rig.Must(p.qp.Query()).RecvPSN, h.PSN.Add(uint32(len(f.responses))); got != want {
			c.Errorf("the next PSN is %#x, want %#x", got, want)
		}
		p.qp.Quiet()
	})
}

func TestFetchesOut(t *testing.T) {
	eachFetch(t, func(c *rig.Case, service verbs.QPType, f *fetch) {
		p := probeRequester(c, service)
		p.qp.Post(verbs.SendWR{
			ID: 1, Op: f.op, Local: p.qp.MR.Slice(0, f.length), Remote: verbs.Remote{Addr: 64, Key: 77},
			Operand: 2, Compare: f.compare, FlushScope: verbs.FlushGlobal,
		})
		request, atomic := p.take(f.request)[0], f.responses[0] == 0x12
		if request.Address != 64 || request.Key != 77 || request.PSN != rig.FirstPSN ||
			atomic && (request.Operand != 2 || request.Compare != f.compare) || !atomic && int(request.Length) != f.length {
			c.Errorf("the request is %+v", request.Header)
		}

		var data []byte
		if f.op == verbs.Read {
			data = message(1, f.length)
		}
		for i, response := range f.responses {
			p.qp.Quiet()
			h := p.header(response, 0)
			h.Original = 5
			p.wantVerdict(p.send(h, data[i*mtu:min((i+1)*mtu, len(data))]), simnet.Drop)
		}
		p.qp.Sent(1, verbs.Success)
		if atomic {
			data = binary.NativeEndian.AppendUint64(nil, 5)
		}
		if !slices.Equal(p.qp.Bytes(0, len(data)), data) {
			c.Errorf("the buffer holds % x", p.qp.Bytes(0, len(data)))
		}
		c.Untouched(p.qp.MR.Bytes()[len(data):])
	})
}

// defined returns the opcodes that the tables above give a service.
func defined(service verbs.QPType) (opcodes []wire.Opcode) {
	for _, x := range transfers {
		if slices.Contains(x.services, service) {
			opcodes = append(opcodes, x.opcodes...)
		}
	}
	if slices.Contains(reliable, service) {
		for _, f := range fetches {
			opcodes = append(append(opcodes, f.request, 0x11), f.responses...)
		}
	}
	return opcodes
}

func TestEveryOtherOpcode(t *testing.T) {
	w := rig.InKernel(t)
	for _, service := range everyService {
		w.Once(t, service.String()+"/of another service", func(c *rig.Case) {
			p := probeResponder(c, service)
			h := p.header(0, 0)
			for code := range 256 {
				if h.Opcode = wire.Opcode(code); h.Opcode&0xe0 != serviceBits(service) {
					p.wantVerdict(p.send(h, nil), simnet.Drop)
				}
			}
			p.take()
			p.qp.WantState(verbs.ReadyToSend)
			c.WantCount(c.B, "cnp_received", 1)
			if drops := c.Counted(c.B, "drop_wrong_service") + c.Counted(c.B, "drop_qp_state"); drops != 256-32-2 { // all but the CNP and the Offer
				c.Errorf("%d drops were counted", drops)
			}
		})
		for operation := range wire.Opcode(32) {
			if slices.Contains(defined(service), operation) {
				continue
			}
			w.Once(t, fmt.Sprintf("%s/reserved %#x", service, uint8(operation)), func(c *rig.Case) {
				p := probeResponder(c, service)
				p.send(p.header(operation, 0), nil)
				if slices.Contains(reliable, service) {
					p.wantAnswer(0x61, rig.FirstPSN)
					p.qp.WantState(verbs.Error)
					return
				}
				p.take()
				p.qp.WantState(verbs.ReadyToSend)
				if c.Counted(c.B, "drop_invalid_unreliable")+c.Counted(c.B, "drop_out_of_sequence") != 1 {
					c.Error("the drop was not counted")
				}
			})
		}
	}
}
