package wire_test

import (
	"net/netip"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/xroce/xroce/internal/roce/wire"
)

// psns favours both sides of the wrap.
var psns = rapid.Custom(func(t *rapid.T) wire.PSN {
	return wire.PSN(rapid.Int32Range(-1<<23, 1<<23-1).Draw(t, "from the wrap")) & wire.MaxPSN
})

func TestPSNArithmetic(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		p, q := psns.Draw(t, "p"), psns.Draw(t, "q")
		n, m := rapid.Uint32Range(0, 1<<23-1).Draw(t, "n"), rapid.Uint32().Draw(t, "m")
		for law, holds := range map[string]bool{
			"Add counts modulo 2^24":      uint64(p.Add(m)) == (uint64(p)+uint64(m))%(1<<24),
			"Add is associative":          p.Add(n).Add(m) == p.Add(n+m),
			"Sub undoes Add":              p.Add(n).Sub(p) == int32(n) && p.Sub(p.Add(n)) == -int32(n),
			"Add undoes Sub":              q.Add(uint32(p.Sub(q))) == p,
			"distance ignores a shift":    p.Add(m).Sub(q.Add(m)) == p.Sub(q),
			"halfway round is a PSN past": p.Add(1<<23).Sub(p) == -1<<23,
		} {
			if !holds {
				t.Errorf("not so: %s", law)
			}
		}
	})
}

func TestSyndromeScales(t *testing.T) {
	credits := []uint32{0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536,
		2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768}
	for code := range 256 {
		got, known := wire.Syndrome(code).Credits()
		if known != (code < len(credits)) || known && got != credits[code] {
			t.Errorf("syndrome %#x gives %d credits, known: %t", code, got, known)
		}
	}
	microseconds := []int{655360, 10, 20, 30, 40, 60, 80, 120, 160, 240, 320, 480, 640, 960, 1280, 1920, 2560, 3840,
		5120, 7680, 10240, 15360, 20480, 30720, 40960, 61440, 81920, 122880, 163840, 245760, 327680, 491520}
	for code, want := range microseconds {
		if s := wire.RNR | wire.Syndrome(code); !s.IsRNR() || s.IsAck() || s.RNRDelay() != time.Duration(want)*time.Microsecond {
			t.Errorf("RNR code %d waits %v, want %d µs", code, s.RNRDelay(), want)
		}
	}
}

func TestMTU(t *testing.T) {
	for link, want := range map[int]wire.MTU{343: 0, 344: 256, 1500: 1024, 2144: 2048, 4183: 2048, 4184: 4096, 9000: 4096} {
		if got := wire.MTUForLink(link); got != want {
			t.Errorf("link MTU %d gives %d, want %d", link, got, want)
		}
	}
	for code, want := range []wire.MTU{0, 256, 512, 1024, 2048, 4096, 0} {
		got, err := wire.MTUFromCode(uint8(code))
		if got != want || (err == nil) != want.Valid() || err == nil && got.Code() != uint8(code) {
			t.Errorf("code %d gives %d, %v", code, got, err)
		}
	}
	for length, want := range map[uint32]uint32{0: 1, 1: 1, 256: 1, 257: 2, wire.MaxMessage: 1 << 23} {
		if got := wire.MinMTU.Packets(length); got != want {
			t.Errorf("%d bytes take %d packets, want %d", length, got, want)
		}
	}
}

func TestShortFramesArePadded(t *testing.T) {
	envelope := wire.Envelope{Source: netip.MustParseAddr("192.0.2.1"), Dest: netip.MustParseAddr("192.0.2.2")}
	template := envelope.Template()
	frame := template.Frame(&wire.Header{Opcode: 0x04}, nil)
	if p := parse(t, frame); len(frame) != 60 || !p.ICRCOK || len(p.Payload) != 0 {
		t.Errorf("an empty SEND is % x", frame)
	}
}

func TestTaggedEnvelopesSurviveTheWire(t *testing.T) {
	for _, want := range []wire.Envelope{
		{Source: netip.MustParseAddr("192.0.2.1"), Dest: netip.MustParseAddr("192.0.2.2")},
		{Source: netip.MustParseAddr("2001:db8::1"), Dest: netip.MustParseAddr("2001:db8::2"), FlowLabel: 0xabcde},
	} {
		want.SourceMAC, want.DestMAC, want.VLAN, want.Priority = wire.MAC{2, 5: 1}, wire.MAC{2, 5: 2}, 4094, 5
		want.TrafficClass, want.HopLimit, want.SourcePort = 0x6a, 9, 0xc123
		template := want.Template()
		if p := parse(t, template.Frame(&wire.Header{Opcode: 0x04}, []byte("hello"))); p.Envelope != want || !p.ICRCOK || string(p.Payload) != "hello" {
			t.Errorf("got %+v, want %+v", p, want)
		}
	}
}
