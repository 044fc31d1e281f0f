package udp

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/testenv"
)

const patience = 20 * time.Second

func must(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

// An end is a context's link, and what it has received.
type end struct {
	*Link
	t       *testing.T
	qpn     wire.QPN
	trains  []driver.Train
	packets [][]byte
	corrupt int
}

func listen(t *testing.T, host *testenv.Host, ifindex int) *Group {
	g := NewGroup(ifindex)
	must(t, host.Do(g.Bind))
	t.Cleanup(func() { must(t, g.Close()) })
	return g
}

func open(t *testing.T, host *testenv.Host, g *Group, slot maps.Slot) *end {
	e := &end{t: t, qpn: slot.QPN(5)}
	must(t, host.Do(func() error {
		socket, err := g.Socket(slot)
		if err == nil {
			e.Link, err = New(socket, g.ifindex)
		}
		return err
	}))
	t.Cleanup(func() { must(t, e.Close()) })
	return e
}

func openPair(t *testing.T) (pair *testenv.Pair, a, b *end) {
	pair = testenv.StartPair(t, testenv.Options{MTU: 1500})
	return pair, open(t, pair.A, listen(t, pair.A, pair.A.Index), 1), open(t, pair.B, listen(t, pair.B, pair.B.Index), 2)
}

func bothFamilies(t *testing.T, pair *testenv.Pair, run func(*testing.T, wire.Envelope)) {
	t.Run("IPv4", func(t *testing.T) {
		run(t, wire.Envelope{Source: pair.A.IPv4, Dest: pair.B.IPv4, TrafficClass: 0x6a, HopLimit: 9})
	})
	t.Run("IPv6", func(t *testing.T) {
		run(t, wire.Envelope{Source: pair.A.IPv6, Dest: pair.B.IPv6, TrafficClass: 0x6b, HopLimit: 9, FlowLabel: 0x12345})
	})
}

func (e *end) Corrupt() { e.corrupt++ }

func (e *end) Deliver(train *driver.Train) {
	e.trains = append(e.trains, *train)
	for packet := range slices.Chunk(train.Bytes, train.Stride) {
		e.packets = append(e.packets, slices.Clone(packet[:len(packet)-train.Trailer]))
	}
}

// send queues a SEND for each length, and returns the packets.
func (e *end) send(envelope wire.Envelope, to wire.QPN, lengths ...int) (packets [][]byte) {
	template := envelope.Template()
	for i, length := range lengths {
		h := wire.Header{Opcode: wire.OpcodeFor(wire.RC, wire.Send, wire.Only), DestQPN: to, PSN: wire.PSN(i)}
		b, size := e.Next(&template, to), wire.PacketLen(h.Opcode, length)
		copy(wire.PutPacket(b, &h, length), bytes.Repeat([]byte{byte(i + 1)}, length))
		packets = append(packets, slices.Clone(b[:size]))
		e.Queue(size)
	}
	return packets
}

func (e *end) flush() {
	e.t.Helper()
	if !e.Flush() {
		e.t.Fatal("the socket is full")
	}
}

// expect receives exactly these packets, and returns their trains.
func (e *end) expect(want [][]byte) (trains []driver.Train) {
	e.t.Helper()
	for deadline := time.Now().Add(patience); e.Receive(e) || len(e.packets) < len(want) && time.Now().Before(deadline); {
		time.Sleep(100 * time.Microsecond)
	}
	if !slices.EqualFunc(e.packets, want, bytes.Equal) {
		e.t.Fatalf("got %d packets and %d corrupt ones, which are not the %d that were sent", len(e.packets), e.corrupt, len(want))
	}
	trains = e.trains
	e.trains, e.packets = nil, nil
	return trains
}

// message is like a WRITE's packets, whose first is longer, and then a run that is longer than a train.
var message = slices.Concat([]int{1040}, slices.Repeat([]int{1024}, 70), []int{5, 8, 8})

func TestTrainsArriveWholeWithTheirEnvelope(t *testing.T) {
	pair, a, b := openPair(t)
	bothFamilies(t, pair, func(t *testing.T, envelope wire.Envelope) {
		sent := a.send(envelope, b.qpn, message...)
		a.flush()
		var lengths []int
		for _, train := range b.expect(sent) {
			lengths = append(lengths, (len(train.Bytes)+train.Stride-1)/train.Stride)
			if train.SourcePort == 0 {
				t.Error("the train has no source port")
			}
			envelope.SourcePort = train.SourcePort // the kernel's choice
			if got := train.Envelope(); got != envelope {
				t.Errorf("got %+v, want %+v", got, envelope)
			}
		}
		if want := []int{2, 62, 8, 2}; !slices.Equal(lengths, want) {
			t.Errorf("trains of %v packets, want %v", lengths, want)
		}
	})
}

func packetSocket(t *testing.T, host *testenv.Host) (fd int) {
	all := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	must(t, host.Do(func() (err error) {
		fd, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
		return err
	}))
	t.Cleanup(func() { must(t, unix.Close(fd)) })
	timeout := unix.NsecToTimeval(int64(patience))
	must(t, unix.SetsockoptTimeval(fd, unix.SOL_SOCKET, unix.SO_RCVTIMEO, &timeout))
	must(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, bufferSize))
	must(t, unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: all, Ifindex: host.Index}))
	return fd
}

func TestSegmentedTrainsAreStandardPackets(t *testing.T) {
	for name, prepare := range map[string]func(*testenv.Host, *end) error{
		"segmented by the kernel": func(host *testenv.Host, _ *end) error {
			return netlink.LinkSetGSOMaxSegs(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: host.Index}}, 1)
		},
		// The kernel refuses a train that is to have no UDP checksum.
		"refused": func(_ *testenv.Host, a *end) error {
			return a.ports.opened[0].set(option{unix.SOL_SOCKET, unix.SO_NO_CHECK, 1}, option{unix.SOL_UDP, unix.UDP_NO_CHECK6_TX, 1})
		},
	} {
		t.Run(name, func(t *testing.T) {
			pair, a, _ := openPair(t)
			must(t, pair.A.Do(func() error { return prepare(pair.A, a) }))
			tap, frame := packetSocket(t, pair.B), make([]byte, 1<<16)
			bothFamilies(t, pair, func(t *testing.T, envelope wire.Envelope) {
				a.send(envelope, 77, message...)
				a.flush()
				for i := 0; i < len(message); {
					n, err := unix.Read(tap, frame)
					if errors.Is(err, unix.EINTR) {
						continue
					}
					must(t, err)
					var p wire.Packet
					if p.Parse(frame[:n]) != nil {
						continue
					}
					if !p.ICRCOK || p.PSN != wire.PSN(i) || len(p.Payload) != message[i] || p.TrafficClass != envelope.TrafficClass {
						t.Fatalf("packet %d: ICRC right: %v, PSN %d, %d bytes, %+v", i, p.ICRCOK, p.PSN, len(p.Payload), p.Envelope)
					}
					i++
				}
			})
		})
	}
}

func TestOnlyIntactPacketsAreDeliveredWhateverTheirIDs(t *testing.T) {
	pair, a, b := openPair(t)
	bothFamilies(t, pair, func(t *testing.T, envelope wire.Envelope) {
		sent := a.send(envelope, b.qpn, 64, 64, 64, 64, 64)
		train := a.batch.Trains()[0]
		a.route.flow.Seal(train.Packet(3), 54321)
		train.Packet(1)[20] ^= 1
		a.flush()
		b.corrupt = 0
		b.expect(slices.Delete(sent, 1, 2))
		if b.corrupt != 1 {
			t.Errorf("%d corrupt packets, want 1", b.corrupt)
		}
	})
}

func TestFramesOfOtherDevicesAreTaken(t *testing.T) {
	pair, _, b := openPair(t)
	out := packetSocket(t, pair.A)
	bothFamilies(t, pair, func(t *testing.T, envelope wire.Envelope) {
		envelope.SourceMAC, envelope.DestMAC = wire.MAC(pair.A.MAC), wire.MAC(pair.B.MAC)
		envelope.SourcePort = 0xc123
		template := envelope.Template()
		frame := template.Frame(&wire.Header{DestQPN: b.qpn}, make([]byte, 100))
		_, err := unix.Write(out, frame)
		must(t, err)
		b.expect([][]byte{frame[template.BTHOffset() : len(frame)-wire.ICRCLen]})
	})
}

func TestEachContextGetsItsOwnPacketsFromItsOwnPort(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	a, g := open(t, pair.A, listen(t, pair.A, pair.A.Index), 0), listen(t, pair.B, pair.B.Index)
	ends := []*end{open(t, pair.B, g, 3), open(t, pair.B, g, 0), open(t, pair.B, g, 40)}
	// One comes and goes, which must move no other.
	socket, err := g.Socket(1)
	must(t, errors.Join(err, socket.Close()))
	bothFamilies(t, pair, func(t *testing.T, envelope wire.Envelope) {
		sent, ports := map[*end][][]byte{}, map[uint16]bool{}
		for _, e := range ends {
			sent[e] = a.send(envelope, e.qpn, 32, 32, 32)
		}
		a.flush()
		for _, e := range ends {
			e.expect(sent[e])
			_, port := e.in.datagrams[0].name.get()
			ports[port] = true
		}
		if len(ports) != len(ends) {
			t.Errorf("%d source ports for %d contexts", len(ports), len(ends))
		}
	})
}

func TestContextsThatShareAPortShareNoTrain(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	a, g := open(t, pair.A, listen(t, pair.A, pair.A.Index), 0), listen(t, pair.B, pair.B.Index)
	first, second := open(t, pair.B, g, 1), open(t, pair.B, g, 1+maxPorts)
	bothFamilies(t, pair, func(_ *testing.T, envelope wire.Envelope) {
		toFirst, toSecond := a.send(envelope, first.qpn, 32, 32), a.send(envelope, second.qpn, 32, 32)
		a.flush()
		first.expect(toFirst)
		second.expect(toSecond)
	})
}

func TestPortIsTakenOnceItIsFree(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	a := open(t, pair.A, listen(t, pair.A, pair.A.Index), 0)
	holder, g := listen(t, pair.B, pair.B.Index), NewGroup(pair.B.Index)
	t.Cleanup(func() { must(t, g.Close()) })
	b := open(t, pair.B, g, 2)
	if err := pair.B.Do(g.Bind); !errors.Is(err, unix.EADDRINUSE) {
		t.Fatalf("a second group: %v", err)
	}
	must(t, holder.Close())
	must(t, pair.B.Do(g.Bind))
	sent := a.send(wire.Envelope{Source: pair.A.IPv4, Dest: pair.B.IPv4, HopLimit: 1}, b.qpn, 8)
	a.flush()
	b.expect(sent)
}

func TestOwnAddressesAndLoopback(t *testing.T) {
	host := testenv.StartPair(t, testenv.Options{}).A
	for ifindex, addresses := range map[int][]netip.Addr{
		1:          {netip.MustParseAddr("127.0.0.1"), netip.IPv6Loopback()},
		host.Index: {host.IPv4, host.IPv6},
	} {
		g := listen(t, host, ifindex)
		a, b := open(t, host, g, 1), open(t, host, g, 2)
		for _, addr := range addresses {
			sent := a.send(wire.Envelope{Source: addr, Dest: addr, HopLimit: 1}, b.qpn, message...)
			a.flush()
			b.expect(sent)
		}
	}
}

func TestMulticastReachesOnlyContextsThatAsk(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	a, g := open(t, pair.A, listen(t, pair.A, pair.A.Index), 0), listen(t, pair.B, pair.B.Index)
	first, second, other := open(t, pair.B, g, 1), open(t, pair.B, g, 2), open(t, pair.B, g, 3)
	must(t, errors.Join(a.SetMulticast(true), first.SetMulticast(true), second.SetMulticast(true)))
	bothFamilies(t, pair, func(t *testing.T, envelope wire.Envelope) {
		envelope.Dest = netip.MustParseAddr("239.1.2.3")
		if envelope.Source.Is6() {
			envelope.Dest = netip.MustParseAddr("ff0e::123")
		}
		for _, host := range pair.Hosts {
			must(t, host.Do(func() error {
				member, err := net.ListenMulticastUDP("udp", &net.Interface{Index: host.Index}, &net.UDPAddr{IP: envelope.Dest.AsSlice()})
				t.Cleanup(func() { member.Close() })
				return err
			}))
		}
		sent := a.send(envelope, wire.MulticastQPN, 100, 100, 100)
		a.flush()
		first.expect(sent)
		second.expect(sent)
		a.expect(sent)
		other.expect(nil)
	})
}

func TestDoorbellRingsOnlyWhileArmedAndForWhatIsLeft(t *testing.T) {
	pair, a, b := openPair(t)
	envelope := wire.Envelope{Source: pair.A.IPv4, Dest: pair.B.IPv4, HopLimit: 1}
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	must(t, err)
	defer unix.Close(epoll)
	must(t, unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, b.FD(), &unix.EpollEvent{Events: unix.EPOLLIN | unix.EPOLLET}))
	wantRing := func(want bool, when string) {
		t.Helper()
		if n, err := unix.EpollWait(epoll, make([]unix.EpollEvent, 1), 0); err != nil || (n == 1) != want {
			t.Fatalf("%s: %d events, %v", when, n, err)
		}
	}
	var sent [][]byte
	for range receiveBatch + 1 {
		sent = append(sent, a.send(envelope, b.qpn, 8)...)
		a.flush()
	}
	for deadline := time.Now().Add(patience); !b.readable() && time.Now().Before(deadline); {
		time.Sleep(time.Millisecond)
	}
	wantRing(false, "disarmed")
	b.Arm(true)
	wantRing(true, "armed late")
	b.Answer()
	b.Arm(true)
	wantRing(true, "answered, but not read")
	b.Receive(b)
	wantRing(true, "read in part")
	b.expect(sent)
	wantRing(false, "read")
}

type discard struct{ packets int }

func (d *discard) Deliver(t *driver.Train) { d.packets += len(t.Bytes) / t.Stride }
func (d *discard) Corrupt()                {}

func TestNothingAllocates(t *testing.T) {
	pair, a, b := openPair(t)
	templates := []wire.Template{
		(&wire.Envelope{Source: pair.A.IPv4, Dest: pair.B.IPv4, HopLimit: 1}).Template(),
		(&wire.Envelope{Source: pair.A.IPv6, Dest: pair.B.IPv6, HopLimit: 1}).Template(),
	}
	var to discard
	h := wire.Header{DestQPN: b.qpn}
	allocations := testing.AllocsPerRun(100, func() {
		for i := range 8 {
			wire.PutPacket(a.Next(&templates[i/4], b.qpn), &h, 0)
			a.Queue(wire.BTHLen)
		}
		a.Flush()
		b.Arm(true)
		b.Receive(&to)
		b.Arm(false)
	})
	if allocations != 0 || to.packets == 0 {
		t.Errorf("%v allocations for each round; %d packets arrived", allocations, to.packets)
	}
}
