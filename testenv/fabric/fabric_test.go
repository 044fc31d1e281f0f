package fabric_test

import (
	"bytes"
	"encoding/binary"
	"math"
	"math/bits"
	"net/netip"
	"reflect"
	"slices"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/verbs/congestion"
)

const (
	frameLen = 1250 // 10 µs at 1 Gbit/s
	ect0     = 2
)

func mac(port fabric.PortID) wire.MAC { return wire.MAC{2, 0, 0, 0, 0, byte(port)} }

// newSwitch has three ports, and the settings apply to port 0.
func newSwitch(t *testing.T, seed uint64, port fabric.Port) *fabric.Switch {
	s := fabric.New(seed)
	for range 3 {
		id := s.AddPort()
		s.Learn(mac(id), id)
	}
	if err := s.Configure(0, 0, port); err != nil {
		t.Fatal(err)
	}
	return s
}

func envelope(from fabric.PortID, trafficClass uint8) wire.Envelope {
	return wire.Envelope{
		SourceMAC: mac(from), DestMAC: mac(0), TrafficClass: trafficClass,
		Source: netip.MustParseAddr("192.0.2.2"), Dest: netip.MustParseAddr("192.0.2.1"),
	}
}

func packet(e wire.Envelope, psn int) []byte {
	template := e.Template()
	frame := template.Frame(&wire.Header{Opcode: wire.OpcodeFor(wire.RC, wire.Send, wire.Only), PSN: wire.PSN(psn)}, nil)
	return append(frame, make([]byte, frameLen-len(frame))...)
}

func burst(s *fabric.Switch, e wire.Envelope, count int) {
	for i := range count {
		s.Receive(0, fabric.PortID(e.SourceMAC[5]), packet(e, i))
	}
}

// drain follows the deadlines, and requires that they are never late.
func drain(t *testing.T, s *fabric.Switch) (out []fabric.Delivery) {
	for now := s.Deadline(); now != fabric.Never; now = s.Deadline() {
		if d, ok := s.Next(now); ok {
			if d.At != now {
				t.Fatalf("a frame due at %v came at %v", d.At, now)
			}
			d.Frame = slices.Clone(d.Frame)
			out = append(out, d)
		}
	}
	return out
}

func parse(t *testing.T, frame []byte) (p wire.Packet) {
	if err := p.Parse(frame); err != nil || !p.ICRCOK {
		t.Fatalf("frame %x: %v, ICRC valid %t", frame[:80], err, p.ICRCOK)
	}
	return p
}

func TestRateQueueAndDelay(t *testing.T) {
	// At this rate a frame takes no whole number of nanoseconds.
	s := newSwitch(t, 0, fabric.Port{Rate: 3 * congestion.Gbps, QueueLimit: 300 * frameLen, Delay: time.Millisecond})
	s.Sample(0, 0, 250*time.Microsecond)
	burst(s, envelope(1, 0), 310)
	out := drain(t, s)
	if len(out) != 300 || out[299].At != 2*time.Millisecond || parse(t, out[299].Frame).PSN != 299 {
		t.Errorf("%d frames came, the last at %v", len(out), out[len(out)-1].At)
	}
	want := fabric.Stats{Frames: 300, Bytes: 300 * frameLen, Overflows: 10, PeakDepth: 300 * frameLen}
	if got := s.Stats(0, 0); got != want {
		t.Errorf("stats %+v, want %+v", got, want)
	}
	depths := []int{300 * frameLen, 225 * frameLen, 150 * frameLen, 75 * frameLen, 0, 0, 0, 0}
	if got := s.Samples(0, 0); !slices.Equal(got, depths) {
		t.Errorf("depths %v, want %v", got, depths)
	}
}

func TestForwarding(t *testing.T) {
	s := newSwitch(t, 0, fabric.Port{})
	stranger := wire.MAC{2, 9, 9, 9, 9, 9}
	for _, c := range []struct {
		name         string
		from         fabric.PortID
		source, dest wire.MAC
		want         []fabric.PortID
	}{
		{"known", 1, mac(1), mac(2), []fabric.PortID{2}},
		{"own port", 1, mac(1), mac(1), nil},
		{"unknown", 1, mac(1), stranger, []fabric.PortID{0, 2}},
		{"multicast", 2, stranger, wire.MAC{0x33, 0x33, 0, 0, 0, 1}, []fabric.PortID{0, 1}},
		{"learnt", 1, mac(1), stranger, []fabric.PortID{2}},
		{"pause", 0, stranger, wire.MAC{0x01, 0x80, 0xc2, 0, 0, 1}, nil},
		{"moving", 0, stranger, mac(1), []fabric.PortID{1}},
		{"moved", 1, mac(1), stranger, []fabric.PortID{0}},
	} {
		s.Receive(0, c.from, slices.Concat(c.dest[:], c.source[:], make([]byte, 48)))
		var got []fabric.PortID
		for _, d := range drain(t, s) {
			got = append(got, d.To)
		}
		if !slices.Equal(got, c.want) {
			t.Errorf("%s: reached %v, want %v", c.name, got, c.want)
		}
	}
}

func TestMarking(t *testing.T) {
	const count, low, high = 3000, 500, 2500
	port := fabric.Port{
		Rate: congestion.Gbps, QueueLimit: count * frameLen,
		ECN: fabric.ECN{Min: low * frameLen, Max: high * frameLen, Probability: 0.5},
	}
	v4, tagged, v6 := envelope(1, 0x68|ect0), envelope(1, 0x68|1), envelope(1, 0x68|ect0)
	tagged.VLAN = 7
	v6.Source, v6.Dest, v6.FlowLabel = netip.MustParseAddr("2001:db8::2"), netip.MustParseAddr("2001:db8::1"), 0xabcde
	for name, e := range map[string]wire.Envelope{"IPv4": v4, "VLAN": tagged, "IPv6": v6} {
		s := newSwitch(t, 1, port)
		burst(s, e, count)
		marked := e
		marked.TrafficClass |= 3
		onSlope := 0
		for i, d := range drain(t, s) {
			// Comparing with a frame that was built marked checks the IPv4 checksum too.
			isMarked, behind := bytes.Equal(d.Frame, packet(marked, i)), count-1-i
			switch {
			case !isMarked && !bytes.Equal(d.Frame, packet(e, i)):
				t.Fatalf("%s: frame %d is damaged", name, i)
			case behind > high && !isMarked, behind <= low && isMarked:
				t.Fatalf("%s: with %d frames behind it, marked is %t", name, behind, isMarked)
			case behind <= high && isMarked:
				onSlope++
			}
		}
		if onSlope < 440 || onSlope > 560 {
			t.Errorf("%s: %d marks between the thresholds, want about 500", name, onSlope)
		}
	}

	s := newSwitch(t, 1, port)
	burst(s, envelope(1, 0x68), count)
	for _, d := range drain(t, s) {
		if class := parse(t, d.Frame).TrafficClass; class != 0x68 {
			t.Fatalf("a packet that is not ECN-capable has class %#x", class)
		}
	}
}

func TestPause(t *testing.T) {
	s := newSwitch(t, 0, fabric.Port{Rate: congestion.Gbps})
	for id := range fabric.PortID(2) {
		if err := s.Configure(0, id+1, fabric.Port{PFC: fabric.PFC{XOff: 50 * frameLen, XOn: 10 * frameLen}}); err != nil {
			t.Fatal(err)
		}
	}
	burst(s, envelope(1, 3<<5), 70)
	burst(s, envelope(1, 5<<5), 50)
	burst(s, envelope(2, 3<<5), 50)
	type pause struct {
		at     time.Duration
		quanta uint16
	}
	var got []pause
	for _, d := range drain(t, s) {
		if d.To == 0 {
			continue
		}
		if d.To != 1 || !bytes.Equal(d.Frame[12:18], []byte{0x88, 0x08, 1, 1, 0, 1 << 3}) {
			t.Fatalf("port %d got %x", d.To, d.Frame)
		}
		got = append(got, pause{d.At, binary.BigEndian.Uint16(d.Frame[24:])})
	}
	const µs = time.Microsecond
	if want := []pause{{0, 65535}, {250 * µs, 65535}, {500 * µs, 65535}, {600 * µs, 0}}; !slices.Equal(got, want) {
		t.Errorf("pauses %v, want %v", got, want)
	}
}

func TestFaults(t *testing.T) {
	const count = 20000
	run := func(seed uint64, faults fabric.Faults) ([]fabric.Delivery, fabric.Stats) {
		s := newSwitch(t, seed, fabric.Port{Delay: time.Millisecond, Faults: faults})
		burst(s, envelope(1, 0), count)
		return drain(t, s), s.Stats(0, 0)
	}
	check := func(what string, seen int, counted uint64) {
		if math.Abs(float64(seen)/count-0.1) > 0.01 || uint64(seen) != counted {
			t.Errorf("%d of %d frames were %s, and %d counted; want a tenth", seen, count, what, counted)
		}
	}
	out, stats := run(1, fabric.Faults{Loss: 0.1})
	check("lost", count-len(out), stats.Lost)
	out, stats = run(1, fabric.Faults{Duplicate: 0.1})
	check("duplicated", len(out)-count, stats.Duplicated)
	out, stats = run(1, fabric.Faults{Reorder: 0.1})
	check("reordered", len(slices.DeleteFunc(out, func(d fabric.Delivery) bool { return d.At == time.Millisecond })), stats.Reordered)
	out, stats = run(1, fabric.Faults{Corrupt: 0.1})
	flips := 0
	for i, d := range out {
		for j, b := range packet(envelope(1, 0), i) {
			flips += bits.OnesCount8(b ^ d.Frame[j])
		}
	}
	check("corrupted", flips, stats.Corrupted)

	all := fabric.Faults{Loss: 0.1, Duplicate: 0.1, Reorder: 0.1, Corrupt: 0.1}
	first, _ := run(1, all)
	again, _ := run(1, all)
	other, _ := run(2, all)
	if !reflect.DeepEqual(first, again) || reflect.DeepEqual(first, other) {
		t.Error("the seed does not decide the run")
	}
}

func TestSenselessPortsAreRefused(t *testing.T) {
	for _, port := range []fabric.Port{
		{Rate: 1}, {Delay: -1}, {Delay: time.Hour}, {Rate: 1e9, QueueLimit: -1},
		{Rate: 1e9, ECN: fabric.ECN{Min: 2, Max: 1}}, {PFC: fabric.PFC{XOff: 1, XOn: 2}},
		{Faults: fabric.Faults{Loss: 5}}, {Faults: fabric.Faults{Corrupt: math.NaN()}},
	} {
		if port.Check() == nil {
			t.Errorf("%+v was accepted", port)
		}
	}
}

func TestForwardingDoesNotAllocate(t *testing.T) {
	s, frame := newSwitch(t, 0, fabric.Port{Rate: congestion.Gbps}), packet(envelope(1, 0), 0)
	allocations := testing.AllocsPerRun(1000, func() {
		s.Receive(0, 1, frame)
		if _, ok := s.Next(s.Deadline()); !ok {
			t.Fatal("no frame came")
		}
	})
	if allocations > 0 {
		t.Errorf("%v allocations a frame", allocations)
	}
}

func FuzzReceive(f *testing.F) {
	frame := packet(envelope(1, ect0), 0)
	for _, length := range []int{0, 13, 14, 17, 33, 34, 60} {
		f.Add(frame[:length])
		f.Add(slices.Concat(frame[:12], []byte{0x81, 0, 0, 1}, frame[12:])[:length])
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		s := newSwitch(t, 0, fabric.Port{Rate: congestion.Gbps, ECN: fabric.ECN{Max: 1}})
		s.Receive(0, 1, frame)
		s.Receive(0, 1, frame)
		for _, d := range drain(t, s) {
			if len(d.Frame) != len(frame) {
				t.Fatalf("%d bytes became %d", len(frame), len(d.Frame))
			}
		}
	})
}
