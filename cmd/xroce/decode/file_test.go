package decode_test

import (
	"bytes"
	"compress/gzip"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/xroce/xroce/cmd/xroce/decode"
)

// samples holds captures of Soft-RoCE.
const samples = "../../../internal/roce/wire/testdata/"

const lossy = samples + "rc-loss-read.pcap"

func check(tb testing.TB, err error) {
	tb.Helper()
	if err != nil {
		tb.Fatal(err)
	}
}

func load(tb testing.TB, path string) []byte {
	tb.Helper()
	file, err := os.ReadFile(path)
	check(tb, err)
	return file
}

// A reading is all that the decoder made of a file.
type reading struct {
	records []decode.Record
	text    string
	decode.Summary
}

func read(file []byte) (r reading, err error) {
	d, err := decode.New(bytes.NewReader(file))
	if err != nil {
		return r, err
	}
	var text strings.Builder
	for err == nil {
		var packets []decode.Packet
		packets, err = d.Next()
		for i := range packets {
			r.records = append(r.records, packets[i].Record())
			fmt.Fprintln(&text, packets[i].Line(d.Start()))
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	r.Summary = d.Summary()
	err = errors.Join(err, r.Print(&text))
	r.text = text.String()
	return r, err
}

func mustRead(t *testing.T, file []byte) reading {
	t.Helper()
	r, err := read(file)
	check(t, err)
	return r
}

func (r reading) want(t *testing.T, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(r.text) {
			t.Errorf("nothing matches %q in\n%s", pattern, r.text)
		}
	}
}

// run returns what one of Wireshark's tools prints.
func run(t *testing.T, line string) []byte {
	t.Helper()
	args := strings.Fields(line)
	out, err := exec.CommandContext(t.Context(), args[0], args[1:]...).Output()
	check(t, err)
	return out
}

// bigEndianPcap writes frames as a big-endian machine does, a millisecond apart.
func bigEndianPcap(link layers.LinkType, frames ...[]byte) []byte {
	file, _ := binary.Append(nil, binary.BigEndian, []uint32{0xa1b2c3d4, 2<<16 | 4, 0, 0, 1 << 18, uint32(link)})
	for i, frame := range frames {
		file, _ = binary.Append(file, binary.BigEndian, []uint32{0, uint32(i) * 1000, uint32(len(frame)), uint32(len(frame))})
		file = append(file, frame...)
	}
	return file
}

// rewrap gives each Ethernet frame of a file other headers.
func rewrap(t *testing.T, path string, link layers.LinkType, wrap func(frame []byte) []byte) []byte {
	t.Helper()
	reader, err := pcapgo.NewReader(bytes.NewReader(load(t, path)))
	check(t, err)
	var frames [][]byte
	for frame, _, err := reader.ReadPacketData(); err == nil; frame, _, err = reader.ReadPacketData() {
		frames = append(frames, wrap(frame))
	}
	return bigEndianPcap(link, frames...)
}

func tagged(tags ...byte) func([]byte) []byte {
	return func(frame []byte) []byte { return slices.Concat(frame[:12], tags, frame[12:]) }
}

// tunnelled puts a frame behind Ethernet, IPv4 and a tunnel's header.
func tunnelled(protocol byte, header func(inner int) []byte) func([]byte) []byte {
	return func(frame []byte) []byte {
		tunnel := header(len(frame))
		length := 20 + len(tunnel) + len(frame)
		ip := []byte{8, 0, 0x45, 0, byte(length >> 8), byte(length), 0, 0, 0, 0, 64, protocol, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2}
		return slices.Concat(frame[:12], ip, tunnel, frame)
	}
}

var vxlan = []byte{8, 0, 0, 0, 0, 0, 1, 0}

// overUDP comes from a port that is also a protocol's, as a hash may choose.
func overUDP(port uint16, header []byte) func([]byte) []byte {
	return tunnelled(17, func(inner int) []byte {
		udp, _ := binary.Append(nil, binary.BigEndian, []uint16{53, port, uint16(8 + len(header) + inner), 0})
		return append(udp, header...)
	})
}

// erspanIII takes the header from its eleventh byte on.
func erspanIII(rest ...byte) func([]byte) []byte {
	return tunnelled(47, func(int) []byte {
		return append([]byte{0x10, 0, 0x22, 0xeb, 0, 0, 0, 1, 0x20, 0, 0, 1, 0, 0, 0, 0, 0, 0}, rest...)
	})
}

func withoutEthernet(wrap func([]byte) []byte) func([]byte) []byte {
	return func(frame []byte) []byte { return wrap(frame[14:]) }
}

func TestRoCEv1IsNamed(t *testing.T) {
	v1 := slices.Concat(make([]byte, 12), []byte{0x89, 0x15, 0x60}, make([]byte, 60))
	arp := slices.Concat(make([]byte, 12), []byte{8, 6}, make([]byte, 46))
	file := bigEndianPcap(layers.LinkTypeEthernet, v1, arp, tagged(0x81, 0, 0, 10)(v1), erspanIII(0, 0)(v1))
	mustRead(t, file).want(t, `^0 of 4 frames are RoCEv2`, `^3 frames are RoCE v1`)
}

func gzipped(t *testing.T, file []byte) []byte {
	var packed bytes.Buffer
	w := gzip.NewWriter(&packed)
	_, err := w.Write(file)
	check(t, errors.Join(err, w.Close()))
	return packed.Bytes()
}

func TestEveryFormReadsAlike(t *testing.T) {
	essence := func(r reading) string {
		for i := range r.records {
			r.records[i].Time, r.records[i].VLAN = time.Time{}, 0
		}
		text, err := json.MarshalIndent(r.records, "", "")
		check(t, err)
		return string(text)
	}
	for _, path := range []string{lossy, samples + "rc-send-ipv6.pcap"} {
		const ethernet = layers.LinkTypeEthernet
		pcapng := run(t, "editcap -F pcapng -a 2:comment --capture-comment note "+path+" -")
		for form, file := range map[string][]byte{
			"pcapng":      pcapng,
			"nanoseconds": run(t, "editcap -F nsecpcap "+path+" -"),
			"raw IP":      run(t, "editcap -L -C 14 -T rawip "+path+" -"),
			"gzip":        gzipped(t, load(t, path)),
			"gzip pcapng": gzipped(t, pcapng),
			"big-endian":  rewrap(t, path, ethernet, tagged()),
			"VLAN":        rewrap(t, path, ethernet, tagged(0x81, 0, 0x60, 10)),
			"QinQ":        rewrap(t, path, ethernet, tagged(0x88, 0xa8, 0, 7, 0x81, 0, 0, 10)),
			"FCS":         rewrap(t, path, ethernet, func(frame []byte) []byte { return append(frame, 1, 2, 3, 4) }),
			"SLL": rewrap(t, path, layers.LinkTypeLinuxSLL, func(frame []byte) []byte {
				return slices.Concat([]byte{0, 0, 0, 1, 0, 6}, frame[6:12], []byte{0, 0}, frame[12:])
			}),
			"SLL2": rewrap(t, path, layers.LinkTypeLinuxSLL2, func(frame []byte) []byte {
				return slices.Concat(frame[12:14], []byte{0, 0, 0, 0, 0, 3, 0, 1, 0, 6}, frame[6:12], []byte{0, 0}, frame[14:])
			}),
			"ERSPAN": rewrap(t, path, ethernet, tunnelled(47, func(int) []byte {
				return []byte{0x10, 0, 0x88, 0xbe, 0, 0, 0, 1, 0x10, 0, 0, 1, 0, 0, 0, 0}
			})),
			"ERSPAN III":                  rewrap(t, path, ethernet, erspanIII(0, 0)),
			"ERSPAN III with a subheader": rewrap(t, path, ethernet, erspanIII(0, 1, 0x0c, 0, 0, 0, 0, 0, 0, 0)),
			"ERSPAN III of IP":            rewrap(t, path, ethernet, withoutEthernet(erspanIII(2<<2, 0))),
			"VXLAN":                       rewrap(t, path, ethernet, overUDP(4789, vxlan)),
			"VXLAN on Linux's port":       rewrap(t, path, ethernet, overUDP(8472, vxlan)),
			"Geneve":                      rewrap(t, path, ethernet, overUDP(6081, []byte{0, 0, 0x65, 0x58, 0, 0, 1, 0})),
			"Geneve with all its options": rewrap(t, path, ethernet, overUDP(6081, append([]byte{0x3f, 0, 0x65, 0x58, 0, 0, 1, 0}, make([]byte, 252)...))),
		} {
			if diff := cmp.Diff(essence(mustRead(t, load(t, path))), essence(mustRead(t, file))); diff != "" {
				t.Errorf("%s as %s:\n%s", path, form, diff)
			}
		}
	}
	mustRead(t, rewrap(t, lossy, layers.LinkTypeEthernet, tagged(0x81, 0, 0x60, 10))).want(t, `^1 .* vlan 10 `)
}

func TestSeveralInterfacesAndSections(t *testing.T) {
	dir := t.TempDir()
	raw, usb := filepath.Join(dir, "raw"), filepath.Join(dir, "usb")
	run(t, "editcap -L -C 14 -T rawip "+lossy+" "+raw)
	run(t, "editcap -T usb-linux "+lossy+" "+usb)
	mustRead(t, run(t, "mergecap -w - "+usb+" "+lossy+" "+raw)).want(t, `^22 of 33 frames`,
		`0x000020 \(interface 1\) +9 +8928 +1 +4 `, `0x000020 \(interface 2\) +9 +8928 +1 +4 `)
	mustRead(t, append(load(t, usb), load(t, raw)...)).want(t, `^11 of 22 frames`)
	if _, err := read(load(t, usb)); err == nil || !strings.Contains(err.Error(), "link type 189") {
		t.Errorf("a capture of USB gave %v", err)
	}
}

func TestSnapLengths(t *testing.T) {
	const udpEnd, bthEnd, firstFrame = 42, 54, 74
	whole := mustRead(t, load(t, lossy))
	for _, snap := range []int{udpEnd, bthEnd - 1, bthEnd, bthEnd + 5, firstFrame - 1, firstFrame, 128, 1000} {
		cut := mustRead(t, run(t, fmt.Sprintf("editcap -F pcap -s %d %s -", snap, lossy)))
		if len(cut.records) != len(whole.records) {
			t.Fatalf("-s %d:\n%s", snap, cut.text)
		}
		for i, got := range cut.records {
			want := whole.records[i]
			complete := snap >= firstFrame && *want.Payload == 0 || snap == 1000 && *want.Payload < 1000
			if (got.ICRCOK != nil) != complete || complete && !*got.ICRCOK || got.Malformed || (got.PSN != nil) != (snap >= bthEnd) ||
				got.PSN != nil && (*got.PSN != *want.PSN || *got.Payload != *want.Payload || got.Gap != want.Gap) ||
				got.Key != nil && *got.Key != *want.Key {
				t.Errorf("-s %d, frame %d:\n%s", snap, i+1, cut.text)
			}
		}
	}
}

func TestBrokenFilesNameThePlace(t *testing.T) {
	pcap := load(t, lossy)
	const second = 24 + 16 + 74
	pcapng := run(t, "editcap -F pcapng "+lossy+" -")
	for pattern, file := range map[string][]byte{
		`^the file is empty`:                                 nil,
		`^byte 0: not a whole pcap.* 68 65 6c 6c`:            []byte("hello, this is not a capture at all"),
		`^byte 0: not a whole pcap`:                          pcap[:10],
		`^the header, from byte 0: the file ends`:            pcapng[:20],
		`^frame 2, from byte 114: the file ends`:             pcap[:second+3],
		`^frame 2, from byte 114: the file ends inside`:      pcap[:second+16],
		`^frame 2, from byte 114: capture length exceeds`:    slices.Concat(pcap[:second+8], []byte{255, 255, 255, 127}, pcap[second+12:]),
		`^frame 11, from byte \d+: the file ends`:            pcapng[:len(pcapng)-2],
		`^frame 2, from byte 114 once unpacked: the file en`: gzipped(t, pcap[:second+100]),
	} {
		r, err := read(file)
		if err == nil || !regexp.MustCompile(pattern).MatchString(err.Error()) {
			t.Errorf("want %q, got %v", pattern, err)
		}
		if strings.HasPrefix(pattern, "^frame") && len(r.records) == 0 {
			t.Errorf("%v, and what came before was lost", err)
		}
	}
	packed := gzipped(t, pcap)
	if _, err := read(packed[:len(packed)-4]); err == nil {
		t.Error("a cut gzip file passed")
	}
}

func FuzzDecode(f *testing.F) {
	paths, _ := filepath.Glob(samples + "*.pcap")
	for _, path := range paths {
		f.Add(load(f, path))
	}
	f.Add(bigEndianPcap(layers.LinkTypeEthernet, bundle(write(1), write(2))))
	var pcapng bytes.Buffer
	w, err := pcapgo.NewNgWriter(&pcapng, layers.LinkTypeEthernet)
	check(f, err)
	frame := bundle(write(1), write(2))
	check(f, errors.Join(w.WritePacket(gopacket.CaptureInfo{CaptureLength: 110, Length: len(frame)}, frame[:110]), w.Flush()))
	f.Add(pcapng.Bytes())

	f.Fuzz(func(t *testing.T, file []byte) {
		r, _ := read(file)
		if _, err := json.Marshal(r.records); err != nil {
			t.Error(err)
		}
		if i := strings.IndexFunc(r.text, func(c rune) bool { return c != '\n' && !strconv.IsPrint(c) }); i >= 0 {
			t.Errorf("the text has %q", r.text[i:])
		}
	})
}
