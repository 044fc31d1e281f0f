package tc_test

import (
	"bytes"
	"context"
	"fmt"
	"testing"

	"github.com/gopacket/gopacket/pcapgo"

	"github.com/xroce/xroce/cmd/xroce/capture"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

const seed = pattern.Seed(9)

// writes returns WRITEs of size bytes each, which fill the start of the MR with the seed's message.
func (f *flow) writes(total, size int) (packets []packet) {
	message := make([]byte, total)
	seed.Fill(message)
	for at := 0; at < total; at += size {
		next := f.request(wire.Write, at, min(size, total-at))
		next.payload = message[at:][:next.Length]
		packets = append(packets, next)
	}
	return packets
}

func (f *flow) last() wire.PSN { return f.psn.Add(uint32(wire.MaxPSN)) }

// eachIP runs a case on device memory, for which the hook does all the work.
func (l lab) eachIP(t *testing.T, name string, run func(*peer)) {
	for _, ipv6 := range []bool{false, true} {
		l.Once(t, fmt.Sprint(name, ",IPv6=", ipv6), func(c *rig.Case) {
			c.IPv6 = ipv6
			run(l.newPeer(c))
		})
	}
}

func (p *peer) wantPlaced(f *flow, length int) {
	p.Helper()
	f.Synchronize()
	p.Holds(f.Bytes(0, length), seed)
	p.Untouched(f.MR.Bytes()[length:])
	f.Synchronize() // with what is placed next
}

func TestTrains(t *testing.T) {
	l := startLab(t)
	for _, shape := range []struct{ total, size, packets int }{
		{2 * 64, 64, 2}, {64 * 64, 64, 64}, {60 << 10, 1024, 60}, {15 << 12, 4096, 15}, {3000, 1024, 3}, {1025, 1024, 2},
	} {
		l.Each(t, fmt.Sprint(shape), func(c *rig.Case) {
			c.Attr.MTU = wire.MaxMTU
			p := l.newPeer(c)
			f := p.connect()
			p.send(p.train(f.writes(shape.total, shape.size)...))
			if c.Ordinary {
				p.awaitAck(f.last())
			} else {
				p.wantAck(f, wire.Ack, f.last()) // the only one
				c.WantCount(c.B, "placed_in_xdp", shape.packets)
			}
			p.wantPlaced(f, shape.total)
			c.WantCount(c.B, "rx_packets", shape.packets)
		})
	}
	l.eachIP(t, "one message", func(p *peer) {
		const total = 50_000
		f := p.connect()
		packets := f.writes(total, 1024)
		for i := range packets {
			packets[i].Opcode = wire.OpcodeFor(wire.RC, wire.Write, map[int]wire.Trait{0: wire.First, len(packets) - 1: wire.Last}[i])
			packets[i].AckReq = i == len(packets)-1
		}
		packets[0].Length = total
		p.send(p.train(packets[0]))
		p.send(p.train(packets[1:]...))
		p.wantAck(f, wire.Ack, f.last())
		p.wantPlaced(f, total)
	})
	l.eachIP(t, "a damaged packet is lost alone", func(p *peer) {
		f := p.connect()
		packets := f.writes(8<<10, 1024)
		train := p.train(packets...)
		train.segment(3)[500] ^= 1
		p.send(train)
		p.wantAck(f, wire.NakSequence, packets[3].PSN)
		p.wantPlaced(f, 3<<10)
		p.WantCount(p.B, "drop_bad_icrc", 1)
		p.WantCount(p.B, "rx_packets", 8)
	})
	l.eachIP(t, "a stub of a packet at the end", func(p *peer) {
		f := p.connect()
		packets := f.writes(3<<10, 1024)
		train := p.train(packets...)
		train.frame = train.frame[:train.headers+2*train.stride+4]
		setLengths(train.frame[ethernetLen:])
		p.send(train)
		p.wantAck(f, wire.Ack, packets[1].PSN)
		p.wantPlaced(f, 2<<10)
		p.WantCount(p.B, "drop_bad_length", 1)
	})
	l.Once(t, "IPv4 IDs that are all the same", func(c *rig.Case) {
		p := l.newPeer(c)
		f := p.connect()
		p.idStep = 0
		p.send(p.train(f.writes(8<<10, 1024)...))
		p.wantAck(f, wire.Ack, f.last())
		p.wantPlaced(f, 8<<10)
		c.WantCount(c.B, "drop_bad_icrc", 0)
	})
	l.Once(t, "IPv4 IDs that no train has", func(c *rig.Case) {
		p := l.newPeer(c)
		f := p.connect()
		p.idStep = 2
		packets := f.writes(8<<10, 1024)
		p.send(p.train(packets...))
		p.wantAck(f, wire.Ack, packets[0].PSN)
		p.wantPlaced(f, 1024)
		c.WantCount(c.B, "drop_bad_icrc", 7)
	})
	l.Once(t, "a wrong IPv4 checksum", func(c *rig.Case) {
		p := l.newPeer(c)
		f := p.connect()
		train := p.train(f.writes(8<<10, 1024)...)
		train.frame[ethernetLen+10] ^= 1
		p.send(train)
		p.awaitCount("drop_bad_ip_header", 1)
		p.wantPlaced(f, 0)
	})
	l.eachIP(t, "captured as on the wire", captureATrain)
}

func captureATrain(p *peer) {
	const count = 5
	f := p.connect()
	var running *capture.Capture
	xrocetest.Do(p.T, p.B.Host.Namespace, func() (err error) {
		running, err = capture.Start(p.B.Host.Interface, capture.Options{Count: count + 1})
		return err
	})
	rig.Keep(p.Case, running)
	packets := f.writes(count*1000, 1000)
	p.send(p.train(packets...))
	ctx, cancel := context.WithTimeout(p.Context(), xrocetest.Patience)
	defer cancel()
	var file bytes.Buffer
	rig.Must(running.Record(ctx, &file))
	reader := rig.Must(pcapgo.NewNgReader(&file, pcapgo.DefaultNgReaderOptions))
	for i, sent := range packets {
		got, _, err := reader.ReadPacketData()
		if want, _ := p.datagram(sent, firstID+uint16(i)); err != nil || !bytes.Equal(got, want) {
			p.Fatalf("frame %d is\n% x\nwant\n% x\n(%v)", i, got, want, err)
		}
	}
	var ack wire.Packet
	if frame, _, err := reader.ReadPacketData(); err != nil || ack.Parse(frame) != nil || !ack.ICRCOK || ack.PSN != f.last() {
		p.Errorf("the ACK is % x (%v)", frame, err)
	}
}

func TestTrainsThatNeedSeveralReplies(t *testing.T) {
	l := startLab(t)
	l.eachIP(t, "READs", func(p *peer) {
		f := p.connect()
		seed.Fill(f.MR.Bytes())
		var packets []packet
		for i := range verbs.MaxReads {
			packets = append(packets, f.request(wire.Read, 256*i, 256-17*i))
		}
		p.send(p.train(packets...))
		for i, sent := range packets {
			if r := p.next(); r.PSN != sent.PSN || !bytes.Equal(r.Payload, f.Bytes(256*i, int(sent.Length))) {
				p.Fatalf("READ %d drew %+v", i, r.Packet)
			}
		}
		p.WantCount(p.B, "passed_to_library", 0)
	})
	l.eachIP(t, "WRITEs to two QPs", func(p *peer) {
		f, g := p.connect(), p.connect()
		first, second := f.writes(4<<10, 1024), g.writes(2<<10, 1024)
		p.send(p.train(first[0], first[1], second[0], second[1], first[2], first[3]))
		p.wantAck(f, wire.Ack, first[1].PSN)
		p.wantAck(g, wire.Ack, g.last())
		p.wantAck(f, wire.Ack, f.last())
		p.wantPlaced(f, 4<<10)
		p.wantPlaced(g, 2<<10)
	})
	l.eachIP(t, "more atomics than the hook holds replies for", func(p *peer) {
		var packets []packet
		for range 3 {
			f := p.connect()
			for range verbs.MaxReads {
				packets = append(packets, f.request(wire.FetchAdd, 0, 8))
			}
		}
		p.send(p.train(packets...))
		answered := map[wire.QPN]uint64{}
		for range packets {
			r := p.next()
			if r.Original != answered[r.DestQPN] {
				p.Fatalf("atomic %d drew %+v", answered[r.DestQPN], r.Header)
			}
			answered[r.DestQPN]++
		}
		p.awaitCount("answered_in_xdp", 2*verbs.MaxReads)
		p.WantCount(p.B, "passed_to_library", verbs.MaxReads)
	})
}

// The sender's kernel segments the train, and GRO puts it together again.
func TestTrainsFromGRO(t *testing.T) {
	l := startLab(t)
	xrocetest.Run(t, l.bare.Namespace, "ethtool", "-K", l.bare.Interface, "tso", "off", "tx-udp-segmentation", "off")
	xrocetest.Run(t, l.B.Host.Namespace, "ethtool", "-K", l.B.Host.Interface, "gro", "on", "rx-udp-gro-forwarding", "on")
	l.eachIP(t, "WRITEs", func(p *peer) {
		const count = 20
		p.Await("packets that GRO has merged", func() bool {
			f := p.connect()
			p.send(p.train(f.writes(count<<10, 1024)...))
			p.awaitAck(f.last())
			p.wantPlaced(f, count<<10)
			return p.Counted(p.B, "answered_in_xdp") < count
		})
	})
}

// With no offload, the kernel finishes whatever checksum the reply's buffer is marked for.
func TestRepliesHaveNoWrongUDPChecksum(t *testing.T) {
	l := startLab(t)
	xrocetest.Run(t, l.B.Host.Namespace, "ethtool", "-K", l.B.Host.Interface, "tx", "off")
	l.eachIP(t, "WRITE", func(p *peer) {
		f := p.connect()
		for name, send := range map[string]func(){
			"a train":               func() { p.send(p.train(f.writes(2<<10, 1024)...)) },
			"a checksum to finish":  func() { p.send(p.train(f.writes(8, 8)...)) },
			"a finished checksum":   func() { p.sendChecksummed(f.writes(8, 8)[0]) },
			"a request without one": func() { p.sendLone(f.writes(8, 8)[0]) },
		} {
			send()
			udp, pseudo := udpOf(p.wantAck(f, wire.Ack, f.last()).ip)
			if field := be.Uint16(udp[udpChecksum:]); field != 0 && onesSum(be.AppendUint16(nil, pseudo), udp) != 0xffff {
				p.Errorf("the reply to %s has the checksum %#04x", name, field)
			}
		}
	})
}

// The kernel moves a tag out of the frame before tc sees it, whether or not it has VLANs.
func TestTags(t *testing.T) {
	l := startLab(t)
	l.eachIP(t, "WRITE", func(p *peer) {
		f := p.connect()
		packets := f.writes(2<<10, 1024)
		p.envelope.VLAN = 10
		p.sendLone(packets[1])

		p.envelope.Priority = 3
		frame, _ := p.datagram(packets[0], 0)
		frame[15] = 0 // only the priority is left
		p.write(noOffload, frame)
		if p.wantAck(f, wire.Ack, packets[0].PSN).tagged {
			p.Error("the reply kept its request's tag")
		}
		p.wantPlaced(f, 1024)
		p.WantCount(p.B, "rx_packets", 1) // VLAN 10 has none of the device's addresses
	})
}
