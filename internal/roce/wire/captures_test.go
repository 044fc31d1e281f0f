package wire_test

import (
	"bytes"
	"encoding/binary"
	"path/filepath"
	"slices"
	"testing"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
)

func parse(t *testing.T, frame []byte) (p wire.Packet) {
	t.Helper()
	if err := p.Parse(frame); err != nil {
		t.Fatalf("%v: % x", err, frame)
	}
	return p
}

func captures(tb testing.TB) []string {
	paths := rig.Must(filepath.Glob("testdata/*.pcap"))
	if len(paths) != 24 {
		tb.Fatalf("found %d captures", len(paths))
	}
	return paths
}

// Building each packet again checks the encoder against an outside implementation too.
func TestCapturesParseAndRebuild(t *testing.T) {
	for _, path := range captures(t) {
		t.Run(filepath.Base(path), func(t *testing.T) {
			for i, frame := range rig.ReadCapture(t, path) {
				p := parse(t, frame)
				operation := p.Opcode.Layout().Operation
				if operation == wire.Undefined || p.ICRCOK != (operation != wire.Flush) {
					t.Errorf("packet %d, %s: ICRC right is %t", i+1, p.Opcode, p.ICRCOK)
				}
				// The IPv4 ID differs, and with it both checks.
				template := p.Template()
				again, from := template.Frame(&p.Header, p.Payload), template.BTHOffset()-8
				to := from + int(binary.BigEndian.Uint16(frame[from+4:]))
				if p.Source.Is6() {
					from = 0
				} else {
					to -= wire.ICRCLen
				}
				if !bytes.Equal(again[from:to], frame[from:to]) {
					t.Errorf("packet %d, %s:\n got % x\nwant % x", i+1, p.Opcode, again, frame)
				}
			}
		})
	}
}

func TestCapturedFields(t *testing.T) {
	carriesPattern := func(p *wire.Packet) bool {
		return len(p.Payload) == 1024 && bytes.Equal(p.Payload[:3], []byte{1, 8, 15}) && p.Payload[1023] == (7*1023+1)%251
	}
	for name, holds := range map[string]func(*wire.Packet) bool{
		"rc-send":      carriesPattern,
		"rc-send-ipv6": carriesPattern,
		"rc-write":     carriesPattern,
		"rc-read":      carriesPattern,
		"uc-send":      carriesPattern,
		"rc-fetch-add": func(p *wire.Packet) bool { return p.Original == 0x0102030405060708 },
		"ud-send":      func(p *wire.Packet) bool { return p.QKey == 0x11111111 },
		"ud-multicast": func(p *wire.Packet) bool {
			return p.DestQPN == wire.MulticastQPN && p.DestMAC == wire.MulticastMAC(p.Dest)
		},
		"cm-reject":          func(p *wire.Packet) bool { return p.SourceQPN == wire.ManagementQPN && len(p.Payload) == 256 },
		"rc-rnr-nak":         func(p *wire.Packet) bool { return p.Syndrome == wire.RNR|26 },
		"rc-nak-access":      func(p *wire.Packet) bool { return p.Syndrome == wire.NakAccess },
		"rc-nak-operational": func(p *wire.Packet) bool { return p.Syndrome == wire.NakOperation },
		"rc-loss-seq-nak":    func(p *wire.Packet) bool { return p.Syndrome == wire.NakSequence },
		"rc-flush":           func(p *wire.Packet) bool { return p.Scope&wire.FlushGlobal != 0 },
		"rc-atomic-write":    func(p *wire.Packet) bool { return p.Length == 8 && len(p.Payload) == 8 },
	} {
		if !slices.ContainsFunc(rig.ReadCapture(t, "testdata/"+name+".pcap"), func(frame []byte) bool { return holds(new(parse(t, frame))) }) {
			t.Errorf("%s has no packet with the fields that it was made to show", name)
		}
	}
}

func FuzzParse(f *testing.F) {
	for _, path := range captures(f) {
		frame := rig.ReadCapture(f, path)[0]
		f.Add(frame)
		f.Add(frame[:len(frame)/2])
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		frame := slices.Clone(input)
		var p wire.Packet
		if p.Parse(frame) == nil {
			_, _ = p.Unbundle() // must only not panic
		}
		if !bytes.Equal(frame, input) {
			t.Fatalf("Parse changed the frame to % x", frame)
		}
	})
}
