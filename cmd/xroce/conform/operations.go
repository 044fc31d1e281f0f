package conform

import (
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

// badKey differs from the buffer's in the tag alone, so that it names no other region.
func (s *session) badKey() wire.Key { return s.buffer.Key ^ 0x55 }

var writeCases = []Case{
	{Name: "write-segmented", Rule: "A WRITE's packets land one after the other (IBA 9.4.3)", needs: writesMemory, run: func(s *session) {
		w := s.longWrite(0)
		s.send(w...)
		s.acked(2)
		s.holds(3, payloadOf(w))
	}},
	{Name: "write-full-packet", Rule: "An Only packet may carry a whole path MTU (IBA 9.7.4.1.6)", needs: writesMemory, run: func(s *session) {
		p := s.packet(wire.Write, wire.Only, s.at(0), int(s.mtu))
		s.send(p)
		s.acked(0)
		s.holds(1, p.payload)
	}},
	{Name: "write-padded", Rule: "The pad is no part of the payload (IBA 9.2)", needs: writesMemory, run: func(s *session) {
		s.accepted(0)
		want := s.plain(0).payload
		for n := 1; n <= 3; n++ {
			p := s.packet(wire.Write, wire.Only, s.at(n), 4-n)
			copy(want, p.payload)
			s.send(p)
			s.acked(n)
		}
		s.holds(4, want)
	}},
	{Name: "write-empty", Rule: "An empty WRITE is not checked against a key (IBA 9.7.4.1.5)", needs: writes, run: func(s *session) {
		p := s.packet(wire.Write, wire.Only, s.at(0), 0)
		p.Key, p.Address = s.badKey(), s.buffer.Addr+farAway
		s.send(p)
		s.acked(0)
	}},
	{
		Name: "write-last-byte", Rule: "A key covers the last byte of its region (IBA 9.7.4.1.5)",
		needs: needs{access: verbs.RemoteWrite, memory: true, end: true},
		run: func(s *session) {
			p := s.plain(0)
			p.Address += s.buffer.Len - 8
			s.send(p)
			s.acked(0)
		},
	},
}

var receiveCases = []Case{
	{Name: "send-only", Rule: "A SEND that finds a receive is acknowledged (IBA 9.4.1)", needs: needs{receives: someReceives}, run: func(s *session) {
		p := s.packet(wire.Send, wire.Only, s.at(0), 0)
		p.payload = advertise(shortLength)
		s.send(p)
		s.acked(0)
	}},
	{Name: "send-segmented", Rule: "A SEND's packets fill one receive (IBA 9.4.1)", needs: needs{receives: longReceives}, run: func(s *session) {
		s.send(s.message(wire.Send, s.at(0), s.threePackets())...)
		s.acked(2)
	}},
	{
		Name: "write-immediate", Rule: "A WRITE's immediate is no part of its payload (IBA 9.4.3)",
		needs: needs{access: verbs.RemoteWrite, memory: true, receives: someReceives},
		run: func(s *session) {
			p := s.packet(wire.Write, wire.Only|wire.HasImm, s.at(0), 8)
			p.Imm = 0x01020304
			s.send(p)
			s.acked(0)
			s.holds(1, p.payload)
		},
	},
	{Name: "rnr-send", Rule: "A SEND that finds no receive draws an RNR NAK (IBA 9.7.5.2.8)", needs: needs{receives: noReceives}, run: func(s *session) {
		s.send(s.packet(wire.Send, wire.Only, s.at(0), shortLength))
		s.notReady(0)
	}},
	{
		Name: "rnr-write-immediate", Rule: "A WRITE with immediate needs a receive too (IBA 9.7.5.2.8)",
		needs: needs{access: verbs.RemoteWrite, receives: noReceives},
		run: func(s *session) {
			s.send(s.packet(wire.Write, wire.Only|wire.HasImm, s.at(0), 0))
			s.notReady(0)
		},
	},
	{
		Name: "rnr-keeps-psn", Rule: "An RNR NAK leaves the QP working, and its expected PSN as it was (IBA 9.7.5.2.8)",
		needs: needs{access: verbs.RemoteWrite, receives: noReceives},
		run: func(s *session) {
			before := s.accepted(0)
			for range 2 {
				s.send(s.packet(wire.Send, wire.Only, s.at(1), shortLength))
				s.notReady(1)
			}
			s.msnGrows(before, s.accepted(1), 1)
		},
	},
}

var reads = needs{access: verbs.RemoteRead, memory: true}

var readCases = []Case{
	{Name: "read-only", Rule: "A short READ gets one padded Only packet, with the request's PSN (IBA 9.4.4)", needs: reads, run: func(s *session) {
		s.send(s.read(0, 5))
		s.fetched(0, 5)
	}},
	{Name: "read-segmented", Rule: "A long READ gets First, Middle and Last, with PSNs that count up (IBA 9.4.4)", needs: reads, run: func(s *session) {
		s.send(s.read(0, s.threePackets()))
		s.fetched(0, s.threePackets())
	}},
	{Name: "read-takes-psns", Rule: "A READ takes a PSN for each packet of its response (IBA 9.7.3.1)", needs: reads, run: func(s *session) {
		s.send(s.read(0, 2*int(s.mtu)))
		data := s.fetched(0, 2*int(s.mtu))
		s.send(s.read(3, 8))
		s.refused(2, wire.NakSequence)
		s.holds(2, data[:min(len(data), 8)])
	}},
	{Name: "read-empty", Rule: "An empty READ gets one empty packet, and is not checked against a key (IBA 9.7.4.1.5)", needs: reads, run: func(s *session) {
		p := s.read(0, 0)
		p.Key = s.badKey()
		s.send(p)
		s.fetched(0, 0)
	}},
	{Name: "read-after-write", Rule: "A READ sees the WRITEs before it (IBA 9.5)", needs: writesReads, run: func(s *session) {
		w := s.longWrite(0)
		w[2].AckReq = false
		s.send(w...)
		s.holds(3, payloadOf(w))
	}},
	{Name: "read-replayed", Rule: "A duplicate READ is answered again, and takes no new PSN (IBA 9.7.5.1.4)", needs: reads, run: func(s *session) {
		s.send(s.read(0, s.threePackets()))
		data := s.fetched(0, s.threePackets())
		s.holds(0, data)
		s.holds(3, data)
	}},
	{Name: "read-resumed", Rule: "A duplicate READ may ask for just the rest (IBA 9.7.5.1.4)", needs: reads, run: func(s *session) {
		length, mtu := s.threePackets(), int(s.mtu)
		s.send(s.read(0, length))
		data, rest := s.fetched(0, length), s.read(1, length-mtu)
		rest.Address += uint64(mtu)
		s.send(rest)
		s.same(s.fetchedAgain(1, length-mtu, true), data[min(mtu, len(data)):])
	}},
}

var atomics = needs{access: verbs.RemoteAtomic, memory: true}

// carry changes both halves of the target.
const carry = 0x01020304_fffffffe

func (s *session) targetIs(got, want uint64) {
	s.require(got == want, "the target held %#x, and should have held %#x", got, want)
}

var atomicCases = []Case{
	{Name: "fetch-add", Rule: "Fetch-and-Add adds 64 bits, and returns what was there (IBA 9.4.5)", needs: atomics, run: func(s *session) {
		first := s.fetchAdd(0, carry)
		s.targetIs(s.fetchAdd(1, carry), first+carry)
		s.targetIs(s.fetchAdd(2, 0), first+2*carry)
	}},
	{Name: "compare-swap-equal", Rule: "Compare-and-Swap stores its operand if the target is equal (IBA 9.4.5)", needs: atomics, run: func(s *session) {
		first := s.fetchAdd(0, 0)
		s.send(s.atomic(wire.CompareSwap, 1, first, ^first))
		s.targetIs(s.original(1), first)
		s.targetIs(s.fetchAdd(2, 0), ^first)
	}},
	{Name: "compare-swap-unequal", Rule: "Compare-and-Swap stores nothing if any bit differs (IBA 9.4.5)", needs: atomics, run: func(s *session) {
		first := s.fetchAdd(0, 0)
		s.send(s.atomic(wire.CompareSwap, 1, first^1<<63, ^first))
		s.targetIs(s.original(1), first)
		s.targetIs(s.fetchAdd(2, 0), first)
	}},
	{Name: "atomic-replayed", Rule: "A duplicate atomic gets its first result, and is not executed (IBA 9.7.5.1.4)", needs: atomics, run: func(s *session) {
		first := s.fetchAdd(0, 7)
		s.targetIs(s.fetchAdd(0, 7), first)
		s.targetIs(s.fetchAdd(1, 0), first+7)
	}},
}
