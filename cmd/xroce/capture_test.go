package main

import (
	"bufio"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/xroce/xroce/cmd/xroce/capture"
	"github.com/xroce/xroce/cmd/xroce/decode"
	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

type recording struct {
	*xrocetest.Process
	host *testenv.Host
	path string
}

func startRecording(t *testing.T, host *testenv.Host, flags ...string) recording {
	t.Helper()
	path := filepath.Join(t.TempDir(), "trace.pcapng")
	p := xrocetest.Start(t, host.Namespace, xrocetest.Binary(t), append([]string{"capture", "xr0", "-w", path}, flags...)...)
	p.Await("\n")
	wantMatches(t, p.Stderr(), `^capturing on xr0`)
	return recording{p, host, path}
}

func (r recording) stop(t *testing.T) []decode.Record {
	t.Helper()
	check(t, r.Signal(os.Interrupt))
	check(t, r.Wait())
	return parseLines[decode.Record](t, succeed(t, r.host, "decode --json "+r.path))
}

func TestCaptureHasBothDirections(t *testing.T) {
	w := startWired(t, "")
	early, _ := w.connect(t)
	r := startRecording(t, w.A)
	before := countersOf(t, w.A)
	check(t, early.Transfer())
	late := xrocetest.Open(t, w.A) // a context that opens during the capture
	_, peer := xrocetest.Connect(t, late, w.A.IPv6, w.b, w.B.IPv6)
	// The library answers READs, and XDP answers WRITEs.
	check(t, peer.Transfer())
	after := countersOf(t, w.A)
	refuse(t, w.A, "capture xr0 -w /dev/null", fmt.Sprintf(`process %d is already capturing`, r.Pid))
	packets := r.stop(t)

	// A late answer to a tail probe may fall outside the two readings.
	directions := xrocetest.Run(t, w.A.Namespace, "tshark", "-r", r.path, "-Y", "infiniband", "-T", "fields", "-e", "frame.packet_flags_direction")
	for direction, counter := range map[string]string{"1\n": "rx_packets", "2\n": "tx_packets"} {
		if got, want := strings.Count(directions, direction), int(after[counter]-before[counter]); got < want || want == 0 {
			t.Errorf("tshark finds %d frames for %s, which rose by %d", got, counter, want)
		}
	}
	sent := map[string]int{}
	for _, p := range packets {
		if p.ICRCOK == nil || !*p.ICRCOK || p.Gap != 0 || p.Malformed {
			t.Errorf("frame %d: %+v", p.Frame, p)
		}
		if !p.Resent && (p.Source == w.A.IPv4 || p.Source == w.A.IPv6) {
			operation, _, _ := strings.Cut(strings.TrimPrefix(p.Name, "RC "), " ")
			sent[operation] += *p.Payload
		}
	}
	if _, acked := sent["Acknowledge"]; !acked || sent["WRITE"] != 2*xrocetest.TransferSize || sent["READ"] != 2*xrocetest.TransferSize {
		t.Errorf("the host sent these payloads: %v", sent)
	}
	if first := packets[slices.IndexFunc(packets, func(p decode.Record) bool { return !p.Resent })]; first.Name != "RC WRITE First" {
		t.Errorf("an answer comes before its request: %+v", first)
	}
	wantMatches(t, r.Stderr(), `^\d+ frames written, 0 filtered out, 0 missed$`)
	if info, err := os.Stat(r.path); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("others can read the file: %v %v", info, err)
	}
}

func TestCaptureFilter(t *testing.T) {
	w := startWired(t, "")
	other, _ := w.connect(t)
	wanted, err := xrocetest.NewEnd(w.a, w.A.IPv4)
	check(t, err)
	peer, err := xrocetest.NewEnd(w.b, w.B.IPv4)
	check(t, err)
	r := startRecording(t, w.A, "--qp", fmt.Sprintf("%#06x", wanted.QP.Number()), "-s100")
	check(t, wanted.Connect(peer.Offer))
	check(t, peer.Connect(wanted.Offer))
	check(t, other.Transfer())
	check(t, wanted.Transfer())

	to, unknown := map[wire.QPN]int{}, 0
	for _, p := range r.stop(t) {
		if p.DestQPN != nil {
			to[*p.DestQPN]++
		}
		if p.ICRCOK == nil {
			unknown++
		}
	}
	if len(to) != 2 || to[wanted.QP.Number()] == 0 || to[peer.QP.Number()] == 0 || unknown == 0 {
		t.Errorf("packets by destination: %v, of which %d are cut", to, unknown)
	}
	wantMatches(t, r.Stderr(), `[1-9]\d* filtered out`)

	refuse(t, w.A, "capture xr0 --qp 0xfffff0 -w "+r.path, `no QP 0xfffff0`)
	succeed(t, w.A, "decode "+r.path) // the refusal left it alone
	refuse(t, w.A, "capture xr0 --qp zero -w -", `not a QP number`)
	refuse(t, w.A, "capture xr0", `name a file`)
	refuse(t, w.A, "capture xr0 -w /no/such/file", `no such file`)
}

func TestCaptureEnds(t *testing.T) {
	w := startWired(t, "")
	a, _ := w.connect(t)

	counted := startRecording(t, w.A, "-c", "3")
	check(t, a.Transfer())
	check(t, counted.Wait())
	wantMatches(t, succeed(t, w.A, "decode --flows "+counted.path), `^3 of 3 frames`)

	killed := startRecording(t, w.A)
	check(t, killed.Signal(syscall.SIGKILL))
	xrocetest.Eventually(t, "the agent to take another capture", func() bool {
		return w.A.Do(func() error {
			c, err := capture.Start("xr0", capture.Options{})
			if err == nil {
				_, err = c.Record(cancelled(t), &bytes.Buffer{})
				_ = c.Close()
			}
			return err
		}) == nil
	})

	orphaned := startRecording(t, w.A)
	check(t, a.Transfer())
	succeed(t, w.A, "detach xr0 --force")
	if orphaned.Wait() == nil {
		t.Error("the capture did not report that the device went")
	}
	wantMatches(t, succeed(t, w.A, "decode "+orphaned.path), `WRITE First`)
}

func cancelled(t *testing.T) context.Context {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	return ctx
}

func TestCaptureCountsWhatItMisses(t *testing.T) {
	w := startWired(t, "")
	a, _ := w.connect(t)
	r := startRecording(t, w.A, "-s", "64")
	check(t, r.Signal(syscall.SIGSTOP))
	for range 500 { // 40 MB, for a ring of 32 MiB
		check(t, a.Transfer())
	}
	check(t, a.QP.Modify(verbs.Attr{State: verbs.Error}, verbs.AttrState))
	check(t, r.Signal(syscall.SIGCONT))
	r.stop(t)
	missed := countersOf(t, w.A)["capture_missed"]
	if missed == 0 {
		t.Fatal("the ring held everything")
	}
	wantMatches(t, r.Stderr(), fmt.Sprintf(`, %d missed$`, missed))
	wantMatches(t, succeed(t, w.A, "decode --flows "+r.path), fmt.Sprintf(`^the capture missed %d frames`, missed))
}

// TestDecodeReadsTcpdump captures on a bridge, where -i any sees each frame twice.
func TestDecodeReadsTcpdump(t *testing.T) {
	bridge := testenv.StartBridge(t, 2, testenv.Options{})
	var dumps []*xrocetest.Process
	for _, flags := range []string{"-i br0", "-i br0 --nano -s 96", "-i any -y LINUX_SLL", "-i any -y LINUX_SLL2"} {
		p := xrocetest.Start(t, bridge.Switch, "tcpdump", append(strings.Fields(flags), "-B", "65536", "-U", "-w", "-")...)
		p.Await("listening on")
		dumps = append(dumps, p)
	}
	a, b := bridge.Hosts[0], bridge.Hosts[1]
	for _, host := range bridge.Hosts {
		xrocetest.Attach(t, host, agent.Config{Mode: loader.Generic})
	}
	end, _ := xrocetest.Connect(t, xrocetest.Open(t, a), a.IPv4, xrocetest.Open(t, b), b.IPv4)
	last := fmt.Sprintf(`"dest_qp":%d,`, end.QP.Number())

	for i, dump := range dumps {
		var out bytes.Buffer
		xrocetest.Eventually(t, "tcpdump to write the transfers", func() bool {
			out.Reset()
			w := bufio.NewWriter(&out)
			err := explainCapture(strings.NewReader(dump.Stdout()), w, io.Discard, true, false)
			return errors.Join(err, w.Flush()) == nil && strings.Contains(out.String(), last)
		})
		check(t, dump.Signal(os.Interrupt))
		check(t, dump.Wait())
		for _, p := range parseLines[decode.Record](t, out.String()) {
			if snapped := i == 1; p.ICRCOK == nil && !snapped || p.ICRCOK != nil && !*p.ICRCOK || p.Malformed {
				t.Errorf("capture %d, frame %d: %+v", i, p.Frame, p)
			}
		}
	}
}
