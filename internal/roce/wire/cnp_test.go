package wire_test

import (
	"net/netip"
	"testing"

	"github.com/xroce/xroce/internal/roce/wire"
)

func TestCNPCarriesBECN(t *testing.T) {
	envelope := wire.Envelope{Source: netip.MustParseAddr("192.0.2.1"), Dest: netip.MustParseAddr("192.0.2.2")}
	template := envelope.Template()
	frame := template.Frame(&wire.Header{Opcode: wire.OpcodeCNP, DestQPN: 7}, nil)
	if flags := frame[template.BTHOffset()+4]; flags != 0x40 {
		t.Errorf("byte 4 of the BTH is %#x", flags)
	}
	var p wire.Packet
	if err := p.Parse(frame); err != nil || !p.ICRCOK || p.DestQPN != 7 {
		t.Errorf("it parses as %+v, %v", p, err)
	}
}
