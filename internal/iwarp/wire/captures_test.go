package wire_test

import (
	"bytes"
	"path/filepath"
	"slices"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/test/rig"
)

func captures(tb testing.TB) []string {
	paths := rig.Must(filepath.Glob("testdata/*.pcap"))
	if len(paths) != 4 {
		tb.Fatalf("found %d captures", len(paths))
	}
	return paths
}

// streams returns each direction of each connection, in the order of their first bytes.
func streams(tb testing.TB, path string) (all [][]byte) {
	var flows []gopacket.Flow
	var starts []uint32
	for _, frame := range rig.ReadCapture(tb, path) {
		tcp, ok := gopacket.NewPacket(frame, layers.LayerTypeEthernet, gopacket.Default).TransportLayer().(*layers.TCP)
		if !ok || len(tcp.Payload) == 0 {
			continue
		}
		i := slices.Index(flows, tcp.TransportFlow())
		if i < 0 {
			i = len(flows)
			flows, starts, all = append(flows, tcp.TransportFlow()), append(starts, tcp.Seq), append(all, nil)
		}
		if tcp.Seq-starts[i] == uint32(len(all[i])) {
			all[i] = append(all[i], tcp.Payload...)
		}
	}
	return all
}

// Building each stream again checks the encoder against an outside implementation too.
func TestCapturesParseAndRebuild(t *testing.T) {
	seen := map[wire.Opcode]bool{}
	for _, path := range captures(t) {
		for _, stream := range streams(t, path) {
			startup := rig.Must(wire.ReadStartup(bytes.NewReader(stream)))
			rest, ok := bytes.CutPrefix(stream, startup.Append(nil))
			if !ok {
				t.Fatalf("%s: %+v is not % x", path, startup, stream)
			}
			for _, p := range parse(wire.Framing{}, rest) {
				seen[p.Header.Opcode] = true
				payload := []byte(p.Payload)
				if p.Header.Opcode == wire.ReadRequest {
					read := wire.ParseRead(payload)
					payload = read.Append(nil)
				}
				// siw's padding is not always zero.
				again := append(wire.Begin(nil, &p.Header, len(payload)), payload...)
				if p.Err != nil || !bytes.HasPrefix(rest, again) {
					t.Fatalf("%s: %+v is not % x", path, p, rest)
				}
				rest = rest[len(new(wire.Framing).Seal(again, 0)):]
			}
			if len(rest) > 0 {
				t.Errorf("%s: %d bytes are left", path, len(rest))
			}
		}
	}
	for opcode := wire.Write; opcode <= wire.Terminate; opcode++ {
		if !seen[opcode] && opcode != wire.SendSolicitedInvalidate {
			t.Errorf("no capture has a %s", opcode)
		}
	}
}

func TestSiwsTerminates(t *testing.T) {
	var got []wire.Termination
	for _, stream := range streams(t, "testdata/iwarp-terminate.pcap") {
		startup := rig.Must(wire.ReadStartup(bytes.NewReader(stream)))
		for _, p := range parse(wire.Framing{}, stream[len(startup.Append(nil)):]) {
			if termination, ok := wire.ParseTerminate([]byte(p.Payload)); ok && p.Header.Opcode == wire.Terminate {
				got = append(got, termination)
			}
		}
	}
	want := []wire.Termination{
		{Cause: wire.NoBuffer, Quotes: true, Opcode: wire.Send, Reversed: true},
		{Cause: wire.TaggedBadSTag, Quotes: true, Opcode: wire.Write, Reversed: true},
		{Cause: wire.BadRights, Quotes: true, Opcode: wire.ReadRequest, Reversed: true},
		{Cause: wire.LocalFailure},
	}
	if !slices.Equal(got, want) {
		t.Errorf("got %+v", got)
	}
}
