package decode_test

import (
	"bytes"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/xroce/xroce/cmd/xroce/decode"
	iwarp "github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/test/rig"
)

// explainIWARP returns a capture's lines, and then its summary.
func explainIWARP(t *testing.T, capture []byte) string {
	var text strings.Builder
	d := rig.Must(decode.New(bytes.NewReader(capture)))
	d.OnIWARP(func(m *decode.Message) { text.WriteString(m.Line(d.Start()) + "\n") })
	if _, err := d.Next(); err != io.EOF { //nolint:errorlint // it is never wrapped
		t.Fatal(err)
	}
	summary := d.Summary()
	if err := summary.Print(&text); err != nil {
		t.Fatal(err)
	}
	return text.String()
}

func requireInOrder(t *testing.T, text string, parts ...string) {
	t.Helper()
	rest := text
	for _, part := range parts {
		var found bool
		if _, rest, found = strings.Cut(rest, part); !found {
			t.Fatalf("%q is missing, or out of order, in:\n%s", part, text)
		}
	}
}

func TestSiwsCaptures(t *testing.T) {
	for name, parts := range map[string][]string{
		"siw-rping":       {"MPA Request: revision 2", "MPA Reply", "SEND: msn 1, payload 16", "READ Request", "READ Response", "WRITE", "no CRC"},
		"iwarp-ops":       {"SEND: msn 1, payload 13", "SEND with SE: msn 3", "more follows", "offset 1424", "3003 bytes at", "SEND with Invalidate"},
		"iwarp-reject":    {"MPA Request", "MPA Reject: revision 2", "private data 7"},
		"iwarp-terminate": {"no buffer for the message (layer 1, type 2, code 0x02), about a SEND, in siw's", "invalid STag", "access rights", "local failure"},
	} {
		text := explainIWARP(t, rig.Must(os.ReadFile("../../../internal/iwarp/wire/testdata/"+name+".pcap")))
		if requireInOrder(t, text, parts...); strings.Contains(text, "malformed") || strings.Contains(text, "lacks") {
			t.Errorf("%s:\n%s", name, text)
		}
	}
}

func TestTCPIsReassembled(t *testing.T) {
	framing := iwarp.Framing{CRC: true, Markers: true}
	request := (&iwarp.Startup{Revision: 1}).Append(nil)
	stream := slices.Clone(request)
	for msn := range uint32(3) {
		stream = framing.Append(stream, &iwarp.Header{Opcode: iwarp.Send, Last: true, MSN: msn + 1}, make([]byte, 600))
	}
	stream[1000] ^= 1
	capture := func(pieces ...[2]int) []byte {
		var file bytes.Buffer
		w := pcapgo.NewWriter(&file)
		_ = w.WriteFileHeader(1<<16, layers.LinkTypeRaw) // a buffer cannot fail
		add := func(from, to byte, seq int, payload []byte) {
			b := gopacket.NewSerializeBuffer()
			ip := &layers.IPv4{Version: 4, Protocol: layers.IPProtocolTCP, SrcIP: net.IP{192, 0, 2, from}, DstIP: net.IP{192, 0, 2, to}}
			tcp := &layers.TCP{SrcPort: layers.TCPPort(from), DstPort: layers.TCPPort(to), Seq: uint32(seq - 700)} // it wraps
			if err := gopacket.SerializeLayers(b, gopacket.SerializeOptions{FixLengths: true}, ip, tcp, gopacket.Payload(payload)); err != nil {
				t.Fatal(err)
			}
			_ = w.WritePacket(gopacket.CaptureInfo{CaptureLength: len(b.Bytes()), Length: len(b.Bytes())}, b.Bytes())
		}
		add(1, 2, 0, request[:3])
		add(1, 2, 3, request[3:])
		add(2, 1, 0, (&iwarp.Startup{Reply: true, Revision: 1, CRC: true, Markers: true}).Append(nil))
		for _, piece := range pieces {
			add(1, 2, piece[0], stream[piece[0]:piece[1]])
		}
		return file.Bytes()
	}
	start, end := len(request), len(stream)
	text := explainIWARP(t, capture([2]int{start, 300}, [2]int{900, end}, [2]int{start, 300}, [2]int{200, 900}))
	requireInOrder(t, text, "msn 1, payload 600\n", "msn 2, payload 600 [BAD CRC]\n", "msn 3, payload 600\n", "192.0.2.1:1 > 192.0.2.2:2  3 ")
	text = explainIWARP(t, capture([2]int{start, 700}, [2]int{900, end}))
	requireInOrder(t, text, "msn 1, payload 600\nFLOW", "lacks some of the stream")
}
