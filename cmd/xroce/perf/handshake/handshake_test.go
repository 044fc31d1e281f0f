package handshake

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"strings"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

var (
	sampleKey = Key{
		MaxReads: 16, QPN: 0x11, PSN: 0xabcdef, RKey: 0x2c5, Addr: 0x7f0012345000,
		GID: netip.MustParseAddr("192.0.2.9"), SRQ: 7,
	}
	sampleText = "0000:0010:000011:abcdef:000002c5:00007f0012345000:" +
		"00:00:00:00:00:00:00:00:00:00:ff:ff:c0:00:02:09:00000007:\x00"
	sampleBinary = "\x00\x00\x00\x00\x00\x00\x00\x10\x00\x00\x00\x11\x00\xab\xcd\xef\x00\x00\x02\xc5\x00\x00\x00\x00" +
		"\x00\x00\x7f\x00\x12\x34\x50\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\xff\xff\xc0\x00\x02\x09" +
		"\x00\x00\x00\x07\x00\x00\x00\x00"
)

func TestKeyFormats(t *testing.T) {
	for format, want := range map[Format]string{Text: sampleText, Binary: sampleBinary} {
		if got := string(format.encode(sampleKey)); got != want || len(got) != format.size() {
			t.Errorf("format %d: encoded %q, want %q", format, got, want)
		}
		if got, err := format.decode([]byte(want)); err != nil || got != sampleKey {
			t.Errorf("format %d: decoded %+v, %v", format, got, err)
		}
	}
}

func TestMalformedKeys(t *testing.T) {
	for _, text := range []string{
		"", sampleText[1:], strings.Repeat(":", textKeySize),
		strings.Replace(sampleText, "abcdef", "abcdeg", 1),
		strings.Replace(sampleText, "c0:00", "c0:0\x1b", 1),
		strings.Replace(sampleText, "0010:000011", "010:1000011", 1),
	} {
		if key, err := Text.decode([]byte(text)); err == nil || strings.Contains(err.Error(), "\x1b") {
			t.Errorf("%q: got %+v, %v", text, key, err)
		}
	}
}

func FuzzKey(f *testing.F) {
	f.Add([]byte(sampleText))
	f.Add([]byte(sampleBinary))
	f.Fuzz(func(t *testing.T, b []byte) {
		for _, format := range []Format{Text, Binary} {
			key, err := format.decode(b)
			if err != nil {
				continue
			}
			if again, err := format.decode(format.encode(key)); err != nil || again != key {
				t.Errorf("%+v came back as %+v, %v", key, again, err)
			}
		}
	})
}

// recording plays a peer from a script, and keeps what it is sent.
type recording struct {
	io.Reader
	sent bytes.Buffer
}

func (r *recording) Write(b []byte) (int, error) { return r.sent.Write(b) }
func (*recording) Close() error                  { return nil }

const (
	stockVersion = "6.06\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	stockTerms   = "\x00\x01\x00\x00" + "\x00\x00\x00\x80" + "3\x00"
	stockReport  = "\x00\x00\x00\x00\x00\x00\x00\x40" + "\x00\x00\x00\x00\x00\x00\x03\xe8" +
		"\x40\x00\x00\x00\x00\x00\x00\x00" + "\x3f\xf0\x00\x00\x00\x00\x00\x00" + "\x3f\xe0\x00\x00\x00\x00\x00\x00"
)

// converse runs a client's whole handshake against a script.
func converse(ctx context.Context, script string) (sent string, terms Terms, report Report, err error) {
	stream := &recording{Reader: strings.NewReader(script)}
	p, err := Greet(ctx, stream, Text, true)
	if err != nil {
		return "", terms, report, err
	}
	defer p.Close()
	if terms, err = p.Negotiate(ctx, 4096); err != nil {
		return "", terms, report, err
	}
	if report, err = p.Reports(ctx, Report{64, 1000, 2, 1, 0.5}); err != nil {
		return "", terms, report, err
	}
	err = p.Finish(ctx, sampleKey)
	return stream.sent.String(), terms, report, err
}

func TestStockConversation(t *testing.T) {
	sent, terms, report, err := converse(t.Context(), stockVersion+stockTerms+stockReport+sampleText)
	if err != nil {
		t.Fatal(err)
	}
	if terms != (Terms{Page: 65536, MTU: 1024}) || report != (Report{64, 1000, 2, 1, 0.5}) {
		t.Errorf("got %+v and %+v", terms, report)
	}
	page := string([]byte{0, byte(os.Getpagesize() >> 16), byte(os.Getpagesize() >> 8), 0})
	if want := "6.06\x00xroce/1\x00\x00\x00\x00" + page + "\x00\x00\x00\x40" + "5\x00" + stockReport + sampleText + "done\x00"; sent != want {
		t.Errorf("sent %q, want %q", sent, want)
	}
}

func TestStrangePeers(t *testing.T) {
	for script, want := range map[string]string{
		"":                                      "went away",
		"SSH-2.0-OpenSSH_9.2\r\n":               "check the port",
		"5.60" + stockVersion[4:]:               "upgrade",
		"6.06\x00xroce/2\x00\x00\x00\x00":       "another release",
		stockVersion + "\xff\xff\xff\xff":       "page",
		stockVersion + stockTerms[:8] + "9\x00": "MTU",
		stockVersion + stockTerms:               "went away",
	} {
		if _, _, _, err := converse(t.Context(), script); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", script, err, want)
		}
	}
}

func FuzzConversation(f *testing.F) {
	f.Add(stockVersion + stockTerms + stockReport + sampleText)
	f.Add(version + "\x00\x00\x04\x00\x00\x10\x00" + "\x01\x00\x02\x1b\n")
	f.Fuzz(func(t *testing.T, script string) {
		_, terms, _, err := converse(t.Context(), script)
		if err != nil && strings.ContainsAny(err.Error(), "\x1b\n") {
			t.Errorf("the peer's text is not escaped in %q", err)
		}
		if err == nil && (!terms.MTU.Valid() || terms.Page > maxPage) {
			t.Errorf("accepted %+v", terms)
		}
	})
}

func xrocePair(t *testing.T) (client, server *Peer) {
	t.Helper()
	a, b := net.Pipe()
	greeted := make(chan error)
	go func() {
		var err error
		server, err = Greet(t.Context(), b, Text, false)
		greeted <- err
	}()
	client, err := Greet(t.Context(), a, Text, true)
	if err := errors.Join(err, <-greeted); err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _, _ = client.Close(), server.Close() })
	if !client.Xroce() || !server.Xroce() {
		t.Fatal("the ends did not recognise each other")
	}
	return client, server
}

func TestBothEndsNameTheMismatch(t *testing.T) {
	client, server := xrocePair(t)
	answered := make(chan error)
	go func() { answered <- server.Agree(t.Context(), []Setting{{"-n", "5"}, {"-s", "8"}}) }()
	if err := client.Agree(t.Context(), []Setting{{"-n", "5"}, {"-s", "64"}}); !errors.Is(err, MismatchError{"-s", "64", "8"}) {
		t.Errorf("client: %v", err)
	}
	if err := <-answered; !errors.Is(err, MismatchError{"-s", "8", "64"}) {
		t.Errorf("server: %v", err)
	}
}

func TestFailureFollowsEarlierMessages(t *testing.T) {
	client, server := xrocePair(t)
	if err := server.Tell(7); err != nil {
		t.Fatal(err)
	}
	server.Fail(errors.New("out of memory"))
	if n, err := client.Hear(t.Context()); n != 7 || err != nil {
		t.Errorf("heard %d, %v", n, err)
	}
	if _, err := client.Hear(t.Context()); !errors.Is(err, PeerError("out of memory")) {
		t.Errorf("got %v", err)
	}
}
