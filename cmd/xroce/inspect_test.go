package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus/testutil/promlint"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

func parseLines[T any](t *testing.T, text string) (values []T) {
	t.Helper()
	for line := range strings.Lines(text) {
		var value T
		check(t, json.Unmarshal([]byte(line), &value))
		values = append(values, value)
	}
	return values
}

func wantMatches(t *testing.T, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
			t.Errorf("nothing matches %q in\n%s", pattern, text)
		}
	}
}

func statusOfQP(t *testing.T, host *testenv.Host, qp *verbs.QP) protocol.QPStatus {
	t.Helper()
	all := parseLines[protocol.QPStatus](t, succeed(t, host, "qp xr0 --json"))
	i := slices.IndexFunc(all, func(s protocol.QPStatus) bool { return s.QPN == qp.Number() })
	if i < 0 {
		t.Fatalf("QP %#x is not among %+v", qp.Number(), all)
	}
	return all[i]
}

// A wired pair is two attached hosts, each with a context of this process.
type wired struct {
	*testenv.Pair
	a, b *verbs.Device
}

func startWired(t *testing.T, flags string) wired {
	t.Helper()
	pair := attachedPair(t, flags)
	return wired{pair, xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)}
}

func (w wired) connect(t *testing.T) (a, b *xrocetest.End) {
	t.Helper()
	return xrocetest.Connect(t, w.a, w.A.IPv4, w.b, w.B.IPv4)
}

func post(t *testing.T, qp *verbs.QP, wr verbs.SendWR) {
	t.Helper()
	_, err := qp.PostSend(wr)
	check(t, err)
}

// awaitNote waits until xroce qp has something to say of a QP.
func awaitNote(t *testing.T, host *testenv.Host, qp *verbs.QP) (status protocol.QPStatus) {
	t.Helper()
	xrocetest.Eventually(t, "a note on the QP", func() bool {
		status = statusOfQP(t, host, qp)
		return status.Error+status.Waiting != ""
	})
	return status
}

func TestQPsExplainThemselves(t *testing.T) {
	w := startWired(t, "")
	wantMatches(t, succeed(t, w.A, "qp")+succeed(t, w.A, "mr"), `\Ano QPs\nno memory regions\n\z`)

	t.Run("working", func(t *testing.T) {
		a, b := xrocetest.Connect(t, w.a, w.A.IPv6, w.b, w.B.IPv6)
		here, there := statusOfQP(t, w.A, a.QP), statusOfQP(t, w.B, b.QP)
		if here.State != "RTS" || here.Type != "RC" || here.PID != os.Getpid() || here.MTU != 4096 ||
			here.Local != w.A.IPv6 || here.Peer != w.B.IPv6 || here.PeerQPN != b.QP.Number() ||
			here.NextPSN != there.ExpectedPSN || here.UnackedPSN != here.NextPSN || here.NextPSN == a.Offer.PSN ||
			here.SentBytes < xrocetest.TransferSize || here.ReceivedBytes < xrocetest.TransferSize || here.RoundTrip <= 0 || here.Error != "" {
			t.Errorf("got\n%+v\nwith the peer\n%+v", here, there)
		}
		check(t, a.QP.SetRateLimit(50e6))
		check(t, a.Transfer())
		wantMatches(t, succeed(t, w.A, "qp"), fmt.Sprintf(`%#06x +RC +RTS +%s %#06x +4096 .* 50(\.0+)? Mbit/s`, a.QP.Number(), w.B.IPv6, b.QP.Number()))
		check(t, a.QP.Close())
		wantMatches(t, succeed(t, w.A, "qp"), `^no QPs`)
	})
	t.Run("no receive", func(t *testing.T) {
		a, _ := w.connect(t)
		defer a.QP.Close()
		post(t, a.QP, verbs.SendWR{Op: verbs.Send, Inline: []byte("hello")})
		wantMatches(t, awaitNote(t, w.A, a.QP).Waiting, `^RNR: the peer has no receive posted$`)
	})
	t.Run("no peer", func(t *testing.T) {
		a, b := w.connect(t)
		defer a.QP.Close()
		check(t, b.QP.Close())
		post(t, a.QP, verbs.SendWR{Op: verbs.Write, Inline: []byte("hello"), Remote: a.Peer.At(0)})
		status := awaitNote(t, w.A, a.QP)
		wantMatches(t, status.Waiting+status.Error, `no answer from|nothing comes from its QP`)
		if status.Resends == 0 || status.Error == "" && status.UnackedPSN == status.NextPSN {
			t.Errorf("nothing is outstanding in %+v", status)
		}
	})
}

func TestKeysAreForRootAndTheirOwner(t *testing.T) {
	w := startWired(t, "--group 4242")
	a, b := w.connect(t)
	readOnly, err := b.QP.PD().Register(make([]byte, 100), verbs.RemoteRead)
	check(t, err)
	post(t, a.QP, verbs.SendWR{Op: verbs.Write, Inline: []byte("hello"), Remote: readOnly.Region().At(0)})
	wantMatches(t, awaitNote(t, w.A, a.QP).Error, `^remote access error`)
	wantMatches(t, awaitNote(t, w.B, b.QP).Error, fmt.Sprintf(`R_Key %#x does not allow .*it allows READs$`, readOnly.Key()))
	owned := startWorker(t, w.B, w.a, asUser("4242")).connect(t)

	wantMatches(t, succeed(t, w.B, "mr"),
		fmt.Sprintf(`region +%#x +%#x +100 +process +read$`, readOnly.Key(), readOnly.Addr()),
		fmt.Sprintf(`worker\[%d\] .* %#x .* device +local-write,write,read$`, owned.Pid, owned.Peer.Key))

	program := install(t, xrocetest.Binary(t), "xroce")
	var seen string
	for _, args := range []string{"mr", "mr --json", "qp", "qp --json", "top -n1 -d0.05", "doctor xr0"} {
		seen += xrocetest.Run(t, w.B.Namespace, "setpriv", slices.Concat(asUser("4242")[1:], []string{program}, strings.Fields(args))...)
	}
	wantMatches(t, seen, `hidden +hidden +100 `, `"key":null,"address":null`, `R_Key does not allow`, fmt.Sprintf(`worker.* %#x `, owned.Peer.Key))
	for _, secret := range []uint64{uint64(readOnly.Key()), readOnly.Addr(), uint64(b.Offer.Region.Key)} {
		if leak := regexp.MustCompile(fmt.Sprintf(`\b(%#x|%[1]d)\b`, secret)).FindString(seen); leak != "" {
			t.Errorf("another user was shown %s in\n%s", leak, seen)
		}
	}
	refuse(t, w.B, "capture xr0 -w /dev/null", `only root may capture`, asUser("4242")...)
	refuse(t, w.B, "qp", `only root and group`, asUser("4000")...)
}

func TestProcessNamesAreEscaped(t *testing.T) {
	pair := attachedPair(t, "")
	name, err := os.ReadFile("/proc/self/comm")
	check(t, err)
	check(t, os.WriteFile("/proc/self/comm", []byte("a\x1b[2J\tb\nc"), 0))
	device := xrocetest.Open(t, pair.A)
	check(t, os.WriteFile("/proc/self/comm", name[:len(name)-1], 0))
	_, err = xrocetest.NewEnd(device, netip.Addr{})
	check(t, err)
	for _, args := range []string{"status", "qp", "mr", "top -n 1 -d 0.05"} {
		wantMatches(t, succeed(t, pair.A, args), regexp.QuoteMeta(`a\x1b[2J\tb\nc`))
	}
}

func TestTopRates(t *testing.T) {
	at := time.Now()
	before := client.Snapshot{
		At: at, Counters: map[string]uint64{"tx_bytes": 1e6, "retransmits": 5, "drop_bad_icrc": 7},
		QPs: []protocol.QPStatus{{QPN: 1, SentBytes: 500}, {QPN: 2, SentBytes: 1e6}, {QPN: 3, SentBytes: 9e9}},
	}
	after := client.Snapshot{
		At: at.Add(2 * time.Second), Counters: map[string]uint64{"tx_bytes": 251e6, "tx_packets": 5000, "retransmits": 11, "drop_bad_icrc": 7},
		QPs: []protocol.QPStatus{{QPN: 1, SentBytes: 500}, {QPN: 2, SentBytes: 2e6, ReceivedBytes: 250}, {QPN: 3, SentBytes: 1000}},
	}
	wantMatches(t, interval{&before, &after}.page(), `^tx: 1 Gbit/s, 2,500 frames/s$`, `^trouble/s: retransmits 3$`,
		`0x000002 .* 4 Mbit/s +1 kbit/s.*\n.*0x000003 .* 4 kbit/s.*\n.*0x000001 .* 0 bit/s`)
}

func TestTopOnATerminal(t *testing.T) {
	w := startWired(t, "")
	a, _ := w.connect(t)
	terminal, err := os.OpenFile("/dev/ptmx", os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)
	defer terminal.Close()
	check(t, unix.IoctlSetPointerInt(int(terminal.Fd()), unix.TIOCSPTLCK, 0))
	number, err := unix.IoctlGetInt(int(terminal.Fd()), unix.TIOCGPTN)
	check(t, err)
	tty, err := os.OpenFile(fmt.Sprint("/dev/pts/", number), os.O_RDWR|unix.O_NOCTTY, 0)
	check(t, err)

	ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
	defer cancel()
	top := w.A.Command(ctx, xrocetest.Binary(t), "top", "-d", "0.05")
	top.Stdin, top.Stdout = tty, tty
	check(t, top.Start())
	check(t, tty.Close())
	busy := regexp.MustCompile(fmt.Sprintf(`%#06x .* [kMG]bit/s`, a.QP.Number()))
	var screen []byte
	for chunk := make([]byte, 1<<16); !busy.Match(screen); {
		check(t, a.Transfer())
		n, err := terminal.Read(chunk)
		check(t, err)
		screen = append(screen, chunk[:n]...)
	}
	_, err = terminal.WriteString("q")
	check(t, err)
	rest, _ := io.ReadAll(terminal) // ends with EIO, once top has gone
	check(t, top.Wait())
	modes, err := unix.IoctlGetTermios(int(terminal.Fd()), unix.TCGETS)
	check(t, err)
	if modes.Lflag&unix.ECHO == 0 || !strings.HasSuffix(string(rest), "\x1b[?1049l") {
		t.Errorf("the terminal was not restored: modes %#x, last output %q", modes.Lflag, rest)
	}
	refuse(t, w.A, "top -d 0", `--delay is 0`)
}

func scrape(t *testing.T, host *testenv.Host) string {
	t.Helper()
	dial := func(_ context.Context, network, address string) (conn net.Conn, err error) {
		err = host.Do(func() error {
			conn, err = net.Dial(network, address)
			return err
		})
		return conn, err
	}
	client := http.Client{Transport: &http.Transport{DisableKeepAlives: true, DialContext: dial}}
	var page []byte
	xrocetest.Eventually(t, "the metrics", func() bool {
		response, err := client.Get("http://127.0.0.1:9479/metrics")
		if err != nil {
			return false
		}
		defer response.Body.Close()
		page, err = io.ReadAll(response.Body)
		return err == nil && response.StatusCode == http.StatusOK
	})
	return string(page)
}

func TestMetrics(t *testing.T) {
	w := startWired(t, "--metrics 9479")
	w.connect(t)
	page := scrape(t, w.A)
	wantMatches(t, page, `^xroce_qps\{interface="xr0",state="RTS"\} 1$`, `^xroce_contexts\{interface="xr0"\} 1$`,
		`^xroce_drops_total\{interface="xr0",reason="bad_icrc"\} 0$`, `^xroce_rx_packets_total\{interface="xr0"\} [1-9]`)
	problems, err := promlint.New(strings.NewReader(page)).Lint()
	if len(problems) > 0 || err != nil {
		t.Errorf("Prometheus objects: %v %v", problems, err)
	}
	wantMatches(t, xrocetest.Run(t, w.A.Namespace, "ss", "-Hltn"), `\ALISTEN .* 127\.0\.0\.1:9479 .*\n\z`)

	// Any other file is another build, which takes over the device and then the port.
	upgrade := install(t, xrocetest.Binary(t), "xroce")
	xrocetest.Run(t, w.A.Namespace, "sh", "-c", `echo >>"$0" && "$0" attach xr0 --metrics 9479`, upgrade)
	owner := fmt.Sprintf("pid=%d,", statusOf(t, w.A).AgentPID)
	xrocetest.Eventually(t, "the new agent to listen", func() bool { return strings.Contains(xrocetest.Run(t, w.A.Namespace, "ss", "-Hltnp"), owner) })
	wantMatches(t, scrape(t, w.A), `^xroce_qps\{interface="xr0",state="RTS"\} 1$`)

	succeed(t, w.A, "detach xr0 --force")
	xrocetest.Eventually(t, "the port to close", func() bool { return xrocetest.Run(t, w.A.Namespace, "ss", "-Hltn") == "" })
	refuse(t, w.A, "attach xr0 --metrics 192.0.2.77:9479", `cannot serve metrics.*--metrics`)
	succeed(t, w.A, "attach xr0")
	wantMatches(t, xrocetest.Run(t, w.A.Namespace, "ss", "-Hltn"), `\A\z`)
}

func TestBpftoolWalkThrough(t *testing.T) {
	page, err := os.ReadFile("../../docs/inspecting.md")
	check(t, err)
	_, section, _ := strings.Cut(string(page), "\n## With bpftool\n")
	script := "set -euo pipefail\n"
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(section, -1) {
		script += block[1]
	}
	w := startWired(t, "")
	a, b := w.connect(t)
	path := filepath.Dir(install(t, xrocetest.Binary(t), "xroce")) + ":" + os.Getenv("PATH")
	out := xrocetest.Run(t, w.A.Namespace, "env", "IFACE=xr0", "PATH="+path, "bash", "-c", script)
	wantMatches(t, out, `name xroce_(receive|ingress)`, `btf_id \d+`, `"layout_version": \d+`, `255,255,192,0,2,1\b`, `"placed_in_xdp": [1-9]`, `name xr1_qps`,
		fmt.Sprintf(`"peer_qpn": %d,`, b.QP.Number()), fmt.Sprintf(`"expected_psn": %d,`, statusOfQP(t, w.A, a.QP).ExpectedPSN))
}

func TestEveryRegionIsListed(t *testing.T) {
	pair := attachedPair(t, "")
	pd, err := xrocetest.Open(t, pair.A).NewPD()
	check(t, err)
	memory := make([]byte, 1)
	for range verbs.MaxKeys {
		_, err := pd.Register(memory, verbs.LocalWrite|verbs.RemoteWrite|verbs.RemoteRead)
		check(t, err)
	}
	if got := strings.Count(succeed(t, pair.A, "mr --json"), "\n"); got != verbs.MaxKeys {
		t.Errorf("%d of %d regions are listed", got, verbs.MaxKeys)
	}
}
