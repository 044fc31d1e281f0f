package wire_test

import (
	"bytes"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"io"
	"reflect"
	"slices"
	"strings"
	"testing"

	"pgregory.net/rapid"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/pattern"
)

func unhex(text string) []byte {
	b, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		panic(err)
	}
	return b
}

func TestFPDUThatSiwAccepted(t *testing.T) {
	f := wire.Framing{CRC: true}
	got := f.Append(nil, &wire.Header{Opcode: wire.Send, Last: true, MSN: 1}, []byte("hello"))
	if want := unhex("0017 4143 00000000 00000000 00000001 00000000 68656c6c6f 000000 b990b10c"); !bytes.Equal(got, want) {
		t.Errorf("got % x", got)
	}
}

// The examples of RFC 5044 section 4.4: a marker before an FPDU, and one inside.
func TestMarkers(t *testing.T) {
	zeros := strings.Repeat("00", 24)
	f := wire.Framing{CRC: true, Markers: true}
	got := f.Append(nil, &wire.Header{Opcode: wire.Send, Last: true, MSN: 1}, make([]byte, 24))
	if want := unhex("00000000 002a 4143 00000000 00000000 00000001 00000000" + zeros + "52239983"); !bytes.Equal(got, want) {
		t.Errorf("got % x", got)
	}
	f = wire.Framing{CRC: true, Markers: true}
	f.Append(nil, &wire.Header{Opcode: wire.Send, Last: true, MSN: 1}, make([]byte, 464))
	got = f.Append(nil, &wire.Header{Opcode: wire.Send, Last: true, MSN: 2}, make([]byte, 24))
	if want := unhex("002a 4143 00000000 00000000 00000002 00000000 00000014" + zeros + "84925898"); !bytes.Equal(got, want) {
		t.Errorf("got % x", got)
	}
}

type parsed struct {
	Header  wire.Header
	Payload string
	Err     error
}

// parse feeds a stream to the parser in the given pieces.
func parse(f wire.Framing, pieces ...[]byte) (all []parsed) {
	var pending []byte
	for _, piece := range pieces {
		pending = append(pending, piece...)
		for {
			segment, n, err := f.Next(pending)
			if n == 0 {
				break
			}
			p := parsed{Err: err}
			if err == nil {
				var payload []byte
				payload, p.Err = p.Header.Parse(segment)
				p.Payload = string(payload)
			}
			all, pending = append(all, p), pending[n:]
		}
	}
	return all
}

func TestRoundTrip(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		start := wire.Framing{CRC: rapid.Bool().Draw(t, "CRC"), Markers: rapid.Bool().Draw(t, "markers")}
		f := start
		var stream []byte
		var want []parsed
		for i, size := range rapid.SliceOfN(rapid.IntRange(0, 1100), 1, 20).Draw(t, "sizes") {
			h := wire.Header{Opcode: wire.Write, STag: 7, TO: 1<<40 + uint64(i)}
			if i%2 == 1 {
				h = wire.Header{Opcode: wire.SendInvalidate, Last: true, STag: 9, MSN: uint32(i), MO: 5}
			}
			payload := strings.Repeat("abcdefg", size)[:size]
			stream = f.Append(stream, &h, []byte(payload))
			want = append(want, parsed{Header: h, Payload: payload})
		}
		cut := rapid.IntRange(0, len(stream)).Draw(t, "cut")
		if got := parse(start, stream[:cut], stream[cut:]); !slices.Equal(got, want) {
			t.Fatalf("got %+v", got)
		}
	})
}

func TestSumIsCRC32C(t *testing.T) {
	b := make([]byte, wire.MaxFPDU+64)
	pattern.Seed(1).Fill(b)
	rapid.Check(t, func(t *rapid.T) {
		start, length := rapid.Uint32().Draw(t, "start"), rapid.IntRange(0, 255).Draw(t, "blocks")*256+rapid.IntRange(0, 255).Draw(t, "rest")
		part := b[rapid.IntRange(0, 63).Draw(t, "offset"):][:length]
		if got, want := (&wire.Framing{CRC: true}).Sum(start, part), crc32.Update(start, crc32.MakeTable(crc32.Castagnoli), part); got != want {
			t.Fatalf("got %#x, want %#x", got, want)
		}
	})
}

func BenchmarkSum(b *testing.B) {
	payload, f := make([]byte, 32<<10), wire.Framing{CRC: true}
	b.SetBytes(int64(len(payload)))
	for b.Loop() {
		f.Sum(0, payload)
	}
}

func TestEveryFlippedBitIsNoticed(t *testing.T) {
	f := wire.Framing{CRC: true}
	stream := f.Append(nil, &wire.Header{Opcode: wire.Write, Last: true}, []byte("hello"))
	for i := range 8 * len(stream) {
		spoilt := slices.Clone(stream)
		spoilt[i/8] ^= 1 << (i % 8)
		if got := parse(f, spoilt); len(got) > 0 && !errors.Is(got[0].Err, wire.BadCRC) {
			t.Errorf("bit %d: %+v", i, got)
		}
	}
}

func TestMaskedAtomics(t *testing.T) {
	for _, c := range []struct {
		atomic     wire.Atomic
		word, want uint64
	}{
		{wire.Atomic{Op: wire.FetchAdd, Operand: 1}, 0xffffffff, 0x100000000},
		{wire.Atomic{Op: wire.FetchAdd, Operand: 0x200000001, OperandMask: 1 << 31}, 0xffffffff, 0x200000000},
		{wire.Atomic{Op: wire.CompareSwap, Compare: 0x04, CompareMask: 0x0f, Operand: 0xaaaa, OperandMask: 0xff00}, 0x1234, 0xaa34},
		{wire.Atomic{Op: wire.CompareSwap, Compare: 0x05, CompareMask: 0x0f, Operand: 0xaaaa, OperandMask: 0xff00}, 0x1234, 0x1234},
	} {
		again := wire.ParseAtomic(c.atomic.Append(nil))
		if got := again.Apply(c.word); got != c.want || again != c.atomic {
			t.Errorf("%+v made %#x of %#x", again, got, c.word)
		}
	}
}

// However the stream is cut, the same segments and errors come out.
func FuzzStream(f *testing.F) {
	for _, path := range captures(f) {
		for _, stream := range streams(f, path) {
			r := bytes.NewReader(stream)
			if _, err := wire.ReadStartup(r); err == nil {
				f.Add(stream[len(stream)-r.Len():], false, false)
			}
		}
	}
	marked := wire.Framing{CRC: true, Markers: true}
	f.Add(marked.Append(nil, &wire.Header{Opcode: wire.Write}, make([]byte, 1100)), true, true)
	f.Fuzz(func(t *testing.T, stream []byte, crc, markers bool) {
		stream = stream[:min(len(stream), 2048)]
		framing := wire.Framing{CRC: crc, Markers: markers}
		whole := parse(framing, stream)
		for cut := range stream {
			if got := parse(framing, stream[:cut], stream[cut:]); !slices.Equal(got, whole) {
				t.Fatalf("cut at %d: %+v, but whole: %+v", cut, got, whole)
			}
		}
		wire.ParseTerminate(stream)
		quoting := parse(wire.Framing{}, new(wire.Framing).AppendTerminate(nil, wire.BadMSN, stream))
		if got, _ := wire.ParseTerminate([]byte(quoting[0].Payload)); got.Cause != wire.BadMSN || got.Reversed {
			t.Fatalf("a Terminate that quotes it reads as %+v", got)
		}
	})
}

func FuzzStartup(f *testing.F) {
	for _, path := range captures(f) {
		for _, stream := range streams(f, path) {
			f.Add(stream[:min(len(stream), 100)])
		}
	}
	f.Fuzz(func(t *testing.T, stream []byte) {
		s, err := wire.ReadStartup(bytes.NewReader(stream))
		if err != nil {
			return
		}
		frame := s.Append(nil)
		for cut := range frame {
			again, err := wire.ReadStartup(io.MultiReader(bytes.NewReader(frame[:cut]), bytes.NewReader(frame[cut:])))
			if err != nil || !reflect.DeepEqual(again, s) {
				t.Fatalf("cut at %d: %+v (%v), want %+v", cut, again, err, s)
			}
			if _, err := wire.ReadStartup(bytes.NewReader(frame[:cut])); err == nil {
				t.Fatalf("%d bytes of %d were enough", cut, len(frame))
			}
		}
	})
}
