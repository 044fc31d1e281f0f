package decode_test

import (
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/gopacket/gopacket/layers"

	"github.com/xroce/xroce/internal/roce/wire"
)

func TestSoftRoCE(t *testing.T) {
	for path, patterns := range map[string][]string{
		samples + "rc-loss-read.pcap":    {`^4 .*\[gap: 1 skipped\]$`, `^7 .*READ Request: 3952 bytes.*\[resent\]$`, `0x000020 +9 +8928 +1 +4 +0 `},
		samples + "rc-loss-seq-nak.pcap": {`^7 .*psn 3330 .*NAK \(sequence error`, `0x0000c4 +10 +9952 +0 +4 +0 `, `0x00001f +2 +0 +0 +0 +1 +0 `},
		samples + "rc-rnr-nak.pcap":      {`RNR NAK .*81.92ms`, `0x00001c +4 +0 +0 +0 +0 +3 `},
		samples + "rc-flush.pcap":        {`^3 .*FLUSH.*to visibility.*\[BAD ICRC\]$`, `0x0000e8 .* 1$`},
		samples + "rc-mw-send-inv.pcap":  {`invalidates rkey`, `NAK \(remote access error`},
		samples + "rc-cmp-swap.pcap":     {`Compare-and-Swap: if 0x102030405060708 then`, `was 0x102030405060708`},
		samples + "cm-rping.pcap": {
			`^1 .*CM REQ, to port 7174, from port 59667, RC, mtu 1024, its qp 0x000024 expects psn 15809632`,
			`^2 .*CM REP, its qp 0x0000f5 expects psn 2280517`, `CM RTU`, `CM DREQ`, `CM DREP`, `0x000024 +\d+ +\d+ +0 +0 `,
		},
		samples + "cm-reject.pcap":  {`CM REJ, reason 8 \(nothing listens`},
		samples + "cm-sidr-ud.pcap": {`CM SIDR_REP, use qp 0x0000f7, qkey 0x1234567`},
	} {
		t.Run(filepath.Base(path), func(t *testing.T) {
			r := mustRead(t, load(t, path))
			r.want(t, patterns...)
			var got strings.Builder
			for _, p := range r.records {
				fmt.Fprintf(&got, "%d\t%#06x\t%d\n", *p.Opcode, *p.DestQPN, *p.PSN)
			}
			want := run(t, "tshark -n -T fields -e infiniband.bth.opcode -e infiniband.bth.destqp -e infiniband.bth.psn -r "+path)
			if got.String() != string(want) {
				t.Errorf("got\n%stshark says\n%s", &got, want)
			}
		})
	}
}

var template = (&wire.Envelope{Source: netip.MustParseAddr("192.0.2.1"), Dest: netip.MustParseAddr("192.0.2.2"), SourcePort: 0xc000}).Template()

func header(operation wire.Operation, place wire.Trait, psn wire.PSN) wire.Header {
	return wire.Header{Opcode: wire.OpcodeFor(wire.RC, operation, place), PKey: wire.DefaultPKey, DestQPN: 7, PSN: psn}
}

func write(psn wire.PSN) wire.Header { return header(wire.Write, wire.Only, psn) }

func readOf(psn wire.PSN, address uint64, length uint32) wire.Header {
	h := header(wire.Read, wire.Only, psn)
	h.Address, h.Length = address, length
	return h
}

// frameOf gives a packet that is not its message's last a payload of 1024 bytes.
func frameOf(h wire.Header) []byte {
	if h.Opcode.Layout().Has(wire.Last) {
		return template.Frame(&h, nil)
	}
	return template.Frame(&h, make([]byte, 1024))
}

func bundle(headers ...wire.Header) []byte {
	var body []byte
	for _, h := range headers {
		packet := make([]byte, wire.PacketLen(h.Opcode, 33))
		wire.PutBundled(packet, &h, 33)
		body = append(body, packet...)
	}
	return template.Frame(&wire.Header{Opcode: wire.OpcodeRequestBundle, DestQPN: 7, PSN: wire.BundleVersion}, body)
}

func readFrames(t *testing.T, frames ...[]byte) reading {
	t.Helper()
	return mustRead(t, bigEndianPcap(layers.LinkTypeEthernet, frames...))
}

func TestSequences(t *testing.T) {
	response := func(place wire.Trait, psn wire.PSN) wire.Header { return header(wire.ReadResponse, place, psn) }
	for _, c := range []struct {
		name    string
		packets []wire.Header
		want    string // for each packet its gap, or r if resent
	}{
		{"across the wrap", []wire.Header{write(wire.MaxPSN), write(0), write(3), write(wire.MaxPSN), write(4)}, "002r0"},
		{"a new connection", []wire.Header{write(5), write(5 << 20), write(5<<20 + 1), write(9), write(10)}, "00000"},
		{"READs at an unknown MTU", []wire.Header{readOf(0, 0, 8192), write(2), readOf(3, 0, 8192), write(35)}, "0000"},
		{"READs at a known MTU", []wire.Header{header(wire.Write, wire.First, 0), readOf(1, 0, 8192), write(9), readOf(10, 0, 8192), write(20)}, "00002"},
		{"the rest of a READ", []wire.Header{readOf(0, 0, 4096), readOf(2, 2048, 2048), readOf(4, 0, 4096)}, "0r0"},
		{"the next piece of a READ", []wire.Header{readOf(0, 0, 4096), readOf(4, 4096, 4096)}, "00"},
		{"responses among WRITEs", []wire.Header{response(wire.Only, 0), response(wire.First, 9), response(wire.Last, 10), write(500)}, "0000"},
		{"a lost last response", []wire.Header{response(wire.First, 0), response(wire.Only, 7)}, "01"},
	} {
		var frames [][]byte
		for _, h := range c.packets {
			frames = append(frames, frameOf(h))
		}
		got := ""
		for _, p := range readFrames(t, frames...).records {
			got += map[bool]string{true: "r", false: fmt.Sprint(p.Gap)}[p.Resent]
		}
		if got != c.want {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}

func TestDamage(t *testing.T) {
	const psnByte, udpLengthByte, trafficClass = 53, 39, 15
	damaged, marked, short := frameOf(write(2)), frameOf(write(2)), frameOf(write(3))
	damaged[psnByte] = 99
	marked[trafficClass] |= 3 // the ICRC does not cover it
	short[udpLengthByte] = 12
	readFrames(t, frameOf(write(1)), damaged, marked, short, frameOf(write(3))[:60], []byte("other traffic"), frameOf(wire.Header{Opcode: wire.OpcodeCNP, DestQPN: 7})).want(t,
		`^2 .*payload 0 \[BAD ICRC\]$`, `^3 .*payload 0 \[congestion mark\]$`, `^4 .*\[malformed.*\]$`, `^5 .*\[malformed.*\]$`,
		`0x000007 +4 +0 +0 +0 +0 +0 +0 +1 +1 +1$`, `^6 of 7 frames`)
}

func TestExtensions(t *testing.T) {
	sack := header(wire.SelectiveAck, wire.Only, 4)
	sack.Syndrome, sack.Original = wire.Ack, 1<<56|1<<32|3
	frames := [][]byte{bundle(write(1), write(2), write(3)), bundle(write(5), write(6)), frameOf(sack)}
	readFrames(t, frames...).want(t, `^1\.1 .*psn 1 .*WRITE Only.*payload 33$`, `^1\.3 .*psn 3 `, `^2\.1 .*\[gap: 1 skipped\]$`,
		`^3 .*Selective Acknowledge.*keeps psn 16777215 to 1$`, `0x000007 +6 +165 +1 +0 +0 +0 +1 `)

	path := filepath.Join(t.TempDir(), "bundles")
	check(t, os.WriteFile(path, bigEndianPcap(layers.LinkTypeEthernet, bundle(write(1), write(2), write(3)), frameOf(write(4))), 0o600))
	for snap := 54; snap < 250; snap += 14 { // what was cut off must not look lost
		r := mustRead(t, run(t, fmt.Sprintf("editcap -s %d %s -", snap, path)))
		if strings.Contains(r.text, "gap:") || strings.Contains(r.text, "malformed") || strings.Contains(r.text, "[BAD") {
			t.Errorf("-s %d:\n%s", snap, r.text)
		}
	}
}
