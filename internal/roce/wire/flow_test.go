package wire_test

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
)

// Soft-RoCE numbers its packets as it likes, so each of these has another ID.
func TestFlowFindsTheIDsOfCapturedPackets(t *testing.T) {
	var flow wire.Flow
	ids := map[uint16]bool{}
	for _, path := range captures(t) {
		for _, frame := range rig.ReadCapture(t, path) {
			p := parse(t, frame)
			if !p.ICRCOK { // its FLUSH
				continue
			}
			template := p.Template()
			ip, rest := frame[len(template.Link()):], frame[template.BTHOffset():]
			packet := rest[:wire.PacketLen(p.Opcode, len(p.Payload))+wire.ICRCLen]
			want := binary.BigEndian.Uint16(ip[4:])
			if p.Source.Is6() {
				want = 7
			}
			flow.Set(p.Source, p.Dest, p.SourcePort)
			if id, ok := flow.Check(packet, 7); !ok || id != want {
				t.Fatalf("%s: ID %d, %v; want %d", path, id, ok, want)
			}
			again := append(slices.Clone(packet[:len(packet)-wire.ICRCLen]), 1, 2, 3, 4)
			if flow.Seal(again, want); !slices.Equal(again, packet) {
				t.Fatalf("%s: the ICRC is not the captured one: % x", path, again)
			}
			ids[want] = true
		}
	}
	if len(ids) < 100 {
		t.Errorf("only %d IDs", len(ids))
	}
}

func TestFlowNoticesNearlyEveryFlippedBit(t *testing.T) {
	for name, missable := range map[string]int{"testdata/rc-send.pcap": 2, "testdata/rc-send-ipv6.pcap": 0} {
		var frame []byte
		for _, f := range rig.ReadCapture(t, name) {
			if len(f) > len(frame) {
				frame = f
			}
		}
		p := parse(t, frame)
		template := p.Template()
		packet := frame[template.BTHOffset():]
		var flow wire.Flow
		flow.Set(p.Source, p.Dest, p.SourcePort)
		missed := 0
		for bit := range 8 * len(packet) {
			packet[bit/8] ^= 1 << (bit % 8)
			if _, ok := flow.Check(packet, 0); ok && bit/8 != 4 { // that byte is variant
				missed++
			}
			packet[bit/8] ^= 1 << (bit % 8)
		}
		if missed > missable {
			t.Errorf("%s: missed %d of %d bits", name, missed, 8*len(packet))
		}
	}
}
