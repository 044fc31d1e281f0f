package mad

import (
	"bytes"
	"errors"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"testing"

	"github.com/gopacket/gopacket/pcapgo"

	"github.com/xroce/xroce/internal/roce/wire"
)

// captured returns the management datagrams that two Soft-RoCE devices exchanged.
func captured(tb testing.TB, name string) (datagrams [][]byte) {
	tb.Helper()
	file, err := os.ReadFile(filepath.Join("testdata", name))
	if err != nil {
		tb.Fatal(err)
	}
	reader, err := pcapgo.NewReader(bytes.NewReader(file))
	for err == nil {
		var frame []byte
		frame, _, err = reader.ReadPacketData()
		if start := len(frame) - wire.ICRCLen - Size; start > 0 && bytes.HasPrefix(frame[start:], []byte(preamble)) {
			datagrams = append(datagrams, frame[start:][:Size])
		}
	}
	if !errors.Is(err, io.EOF) {
		tb.Fatal(err)
	}
	return datagrams
}

func parse(t *testing.T, b []byte) *Message {
	t.Helper()
	m, err := Parse(b)
	if err != nil {
		t.Fatal(err)
	}
	return m
}

var exchanges = map[string][]Kind{
	"cm-rping.pcap":      {REQ, REP, RTU, DREQ, DREP},
	"cm-rping-ipv6.pcap": {REQ, REP, RTU, DREQ, DREP},
	"cm-reject.pcap":     {REQ, REJ},
	"cm-sidr-ud.pcap":    {SIDRREQ, SIDRREP},
}

func TestCapturesEncodeAsTheyCame(t *testing.T) {
	for name, want := range exchanges {
		var kinds []Kind
		for _, b := range captured(t, name) {
			m := parse(t, b)
			kinds = append(kinds, m.Kind)
			if again := m.Encode(); !bytes.Equal(again[:], b) {
				t.Errorf("%s: %s\n got %x\nwant %x", name, m.Kind, again, b)
			}
		}
		if !slices.Equal(kinds, want) {
			t.Errorf("%s holds %v, want %v", name, kinds, want)
		}
	}
}

func TestCapturedFields(t *testing.T) {
	for _, name := range []string{"cm-rping.pcap", "cm-rping-ipv6.pcap"} {
		b := captured(t, name)
		req, rep, dreq := parse(t, b[0]), parse(t, b[1]), parse(t, b[3])
		if req.Service != SpaceTCP.Service(7174) || req.Transport != RC || req.MTU != 1024 || req.PKey != wire.DefaultPKey ||
			req.RemoteTimeout != 20 || req.MaxResends != 15 || req.ResponderResources != 1 || req.InitiatorDepth != 1 || req.Retries != 7 {
			t.Errorf("%s: the REQ is %+v", name, req)
		}
		header, private, ok := CutIPHeader(req.Private)
		if !ok || header.Source.Addr() != req.LocalGID || header.Dest != req.RemoteGID || !bytes.Equal(header.Prepend(private), req.Private) {
			t.Errorf("%s: the IP header of %s to %s is %+v", name, req.LocalGID, req.RemoteGID, header)
		}
		if rep.RemoteID != req.LocalID || rep.Transaction != req.Transaction || dreq.QPN != rep.QPN && dreq.QPN != req.QPN {
			t.Errorf("%s: %+v and %+v do not belong to the REQ", name, rep, dreq)
		}
	}
	if rej := parse(t, captured(t, "cm-reject.pcap")[1]); rej.Reason != NoListener || rej.Subject != AboutREQ {
		t.Errorf("the REJ is %+v", rej)
	}
	if rep := parse(t, captured(t, "cm-sidr-ud.pcap")[1]); rep.Status != SIDRSuccess || rep.QKey != 0x01234567 || rep.QPN == 0 {
		t.Errorf("the SIDR_REP is %+v", rep)
	}
}

// The captures have none of these fields set.
func TestPlacesOfOtherFields(t *testing.T) {
	ece := Offer{ECE: ECE{Vendor: 0xa1a2a3, Options: 0xb1b2b3b4}}
	for _, c := range []struct {
		message Message
		// want is by offset in the body, which the attribute modifier precedes.
		want map[int]byte
	}{
		{Message{Kind: REQ, Offer: ece}, map[int]byte{-4: 0xb1, -1: 0xb4, 5: 0xa1, 6: 0xa2, 7: 0xa3}},
		{Message{Kind: REP, Offer: ece, EECN: 0xc1c2c3}, map[int]byte{-4: 0xb1, 15: 0xa1, 16: 0xc1, 18: 0xc3, 19: 0xa2, 23: 0xa3}},
		{Message{Kind: SIDRREP, Offer: ece}, map[int]byte{-4: 0xb1, 6: 0xa1, 7: 0xa2, 11: 0xa3}},
		{Message{Kind: REQ, Offer: Offer{SRQ: true, Terms: Terms{Transport: XRC, TrafficClass: 0x60}}}, map[int]byte{43: 6, 51: 9, 92: 0x60}},
		{Message{Kind: MRA, Subject: AboutREP, ServiceTimeout: 24}, map[int]byte{8: 0x40, 9: 24 << 3}},
		{Message{Kind: REJ, Info: []byte{1, 2, 3}, Private: []byte{4}}, map[int]byte{9: 3 << 1, 12: 1, 14: 3, 84: 4}},
		{Message{Kind: APR, Status: APRUnsupported}, map[int]byte{9: 2}},
	} {
		b := c.message.Encode()
		for offset, want := range c.want {
			if got := b[headerLen+offset]; got != want {
				t.Errorf("%s: byte %d is %#x, want %#x", c.message.Kind, offset, got, want)
			}
		}
	}
}

func FuzzParse(f *testing.F) {
	for name := range exchanges {
		for _, b := range captured(f, name) {
			f.Add(b)
		}
	}
	for kind := REQ; kind <= APR; kind++ {
		b := Message{Kind: kind}.Encode()
		f.Add(append(b[:20], bytes.Repeat([]byte{0xff}, Size-20)...))
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		m, err := Parse(b)
		if err != nil {
			return
		}
		encoded := m.Encode()
		if again := parse(t, encoded[:]); !reflect.DeepEqual(m, again) {
			t.Errorf("%+v came back as %+v", m, again)
		}
		if header, _, ok := CutIPHeader(m.Private); ok && (header.Dest == netip.Addr{} || !header.Source.IsValid()) {
			t.Errorf("accepted the header %+v", header)
		}
	})
}
