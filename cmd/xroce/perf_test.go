package main

import (
	"encoding/json"
	"io"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"
	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/cmd/xroce/perf"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

func parsePerfLine(line string) (iface string, options perf.Options, err error) {
	app := newApp([]*cli.Command{newPerfCommand(func(_ *cli.Context, parsed perfLine) error {
		iface, options = parsed.Interface, parsed.Options
		return nil
	})})
	app.Writer = io.Discard
	err = app.Run(flagsFirst(app.Commands, strings.Fields("xroce perf "+line)))
	return iface, options, err
}

func TestPerfFlags(t *testing.T) {
	sendBW := perf.Test{Verb: perf.Send}
	full := perf.Options{
		Test: sendBW, Server: "host", Port: 99, Size: new(65536), Iterations: 10, MTU: 1024, QPCount: 2, SendDepth: 8, RecvDepth: 9,
		Bidirectional: true, Events: true, Inline: 64, PostList: 4, CQModeration: 2, MaxReads: 3, GIDIndex: new(0), Timeout: new(17),
		Connection: perf.UC, Atomic: perf.CompareSwap,
	}
	for line, want := range map[string]perf.Options{
		"send_bw -d eth0 -p 99 -s 64K -n 10 -m 1024 -q 2 -t 8 -r 9 -b -e -I 64 -l 4 -Q 2 -o 3 -x 0 -u 17 -c UC -A CMP_AND_SWAP -F host": full,
		"-deth0 ib_send_bw host -p99 -s64k -n10 -m1K -q2 -t8 -r9 -beF -I64 -l4 -Q2 -o3 -x0 -u17 -cuc -Acmp_and_swap -i1":                full,
		"send-bw host --ib-dev=eth0 --port 99 --size=64KiB --iters 10 --mtu 1024 --qp 2 --tx-depth 8 --rx-depth 9 --bidirectional --events " +
			"--inline_size 64 --post_list 4 --cq-mod 2 --outs 3 --gid-index 0 --qp-timeout 17 --connection UC --atomic_type CMP_AND_SWAP --CPU-freq": full,
		"write_lat -d eth0 -a --verify --memory heap --json --report_gbits": {
			Test: perf.Test{Verb: perf.Write, Latency: true}, AllSizes: true, Verify: true, Memory: perf.HeapMemory, JSON: true, Gbits: true,
		},
		"send_bw -d eth0 -R --standard --cc dcqcn --rate_limit=0.5": {Test: sendBW, CM: true, Standard: true, Congestion: "dcqcn", RateLimit: 0.5},
		"send_bw -d eth0 -D 2 -g -M 239.1.2.3 --use-srq 2001:db8::2": {
			Test: sendBW, Server: "2001:db8::2", Duration: 2 * time.Second, Multicast: true, Group: netip.MustParseAddr("239.1.2.3"), SRQ: true,
		},
	} {
		iface, got, err := parsePerfLine(line)
		if diff := cmp.Diff(want, got, cmpopts.EquateComparable(netip.Addr{})); err != nil || iface != "eth0" || diff != "" {
			t.Errorf("%s: interface %q, error %v\n%s", line, iface, err, diff)
		}
	}
}

func TestPerfBadFlags(t *testing.T) {
	for line, want := range map[string]string{
		"":                         "name a test",
		"write":                    "not one of write_lat, write_bw",
		"write_bw a b":             "at most one server",
		"write_bw --nonsense":      "nonsense",
		"write_bw -s":              "needs an argument",
		"write_bw -s lots":         "not a size",
		"write_bw -s 3G":           "2GiB",
		"write_bw -n 0":            "from 1 to",
		"write_bw -p 65536":        "from 1 to 65535",
		"write_bw -m 1500":         "256, 512, 1024, 2048 or 4096",
		"write_bw -I 1M":           "inline",
		"write_bw --memory gpu":    "device, heap",
		"write_bw --rate_limit 0":  "Gbit/s",
		"write_bw --cc bbr":        "dcqcn",
		"send_bw -R -c UC":         "-R connects RC",
		"write_bw --plot a.svg":    "add -a",
		"write_bw -a --plot a":     ".svg",
		"write_bw -H":              "latency tests",
		"write_bw -c DC":           "RC, UC, UD, XRC",
		"write_bw -n 5 -D 1":       "-n and -D",
		"write_bw -c UD":           "UD carries only SEND",
		"read_bw -c UC":            "UC has no READ",
		"atomic_bw -s 64":          "always 8 bytes",
		"write_lat -s 0":           "last byte",
		"send_lat -b":              "-b is for the bandwidth tests",
		"write_bw -l 16 -t 8":      "-t at least",
		"write_bw -l 16 -Q 5":      "multiple of -Q",
		"send_bw -M 192.0.2.1":     "not a multicast address",
		"write_bw --use-srq host1": "--use-srq",
	} {
		if _, _, err := parsePerfLine(line); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%q: got %v, want %q", line, err, want)
		}
	}
}

func startPerf(t *testing.T, host *testenv.Host, line string) *xrocetest.Process {
	t.Helper()
	return xrocetest.Start(t, host.Namespace, xrocetest.Binary(t), strings.Fields("perf "+line)...)
}

// wantLastWords requires that a run fails by itself, with one line.
func wantLastWords(t *testing.T, p *xrocetest.Process, want string) {
	t.Helper()
	err := p.Wait()
	words := strings.TrimPrefix(p.Stderr(), "Waiting for a client on port 18515\n")
	if err == nil || !strings.HasPrefix(err.Error(), "exit status 1\n") || !regexp.MustCompile(`^xroce: .*`+want+`.*\n$`).MatchString(words) {
		t.Errorf("want one line with %q, got %v", want, err)
	}
}

func TestPerfProcesses(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	wantLastWords(t, xrocetest.Start(t, pair.A.Namespace, "unshare", "--net", xrocetest.Binary(t), "perf", "write_bw"), "ip link set lo up")
	xrocetest.AttachPair(t, pair)
	server := " " + pair.B.IPv4.String()

	// The client starts first.
	run := func(t *testing.T, flags string) (stdout string) {
		client, server := startPerf(t, pair.A, flags+server), startPerf(t, pair.B, flags)
		for _, end := range []*xrocetest.Process{client, server} {
			if err := end.Wait(); err != nil {
				t.Fatal(err)
			}
		}
		return client.Stdout()
	}
	t.Run("table", func(t *testing.T) {
		want := regexp.MustCompile(`#bytes +#iterations +BW peak\[Gb/sec\] +BW average\[Gb/sec\] +MsgRate\[Mpps\]\n 1024 +50 +[\d.]+ +[\d.]+ +[\d.]+\n-+\n Verified`)
		if out := run(t, "write_bw -s 1K -n 50 --verify --report_gbits"); !want.MatchString(out) {
			t.Errorf("the client printed:\n%s", out)
		}
	})
	t.Run("json", func(t *testing.T) {
		for test, figures := range map[string][]string{"send_lat": {"lat_p50_us", "lat_p99_us"}, "send_bw": {"gbit_per_s", "msg_per_s"}} {
			var row map[string]json.RawMessage
			if err := json.Unmarshal([]byte(run(t, test+" -s 8 -n 50 --json")), &row); err != nil {
				t.Fatal(err)
			}
			if string(row["test"]) != `"`+test+`"` || string(row["size"]) != "8" || string(row["iterations"]) != "50" ||
				row[figures[0]] == nil || row[figures[1]] == nil {
				t.Errorf("%s printed %s", test, row)
			}
		}
	})
	t.Run("histogram and plot", func(t *testing.T) {
		path := filepath.Join(t.TempDir(), "sweep.svg")
		out := run(t, "read_lat -a -n 2 -H --plot "+path)
		if got := len(regexp.MustCompile(`up to \[usec\] +samples\n +[\d.]+ +[12]  #`).FindAllString(out, -1)); got != 23 {
			t.Errorf("%d histograms in:\n%s", got, out)
		}
		if svg, err := os.ReadFile(path); err != nil || !strings.Contains(string(svg), "xroce perf read_lat") {
			t.Errorf("the plot: %v", err)
		}
	})
	t.Run("mismatch", func(t *testing.T) {
		client, server := startPerf(t, pair.A, "write_bw -s 8"+server), startPerf(t, pair.B, "write_bw -s 16")
		wantLastWords(t, client, "-s .* is 8 here and 16 on the peer")
		wantLastWords(t, server, "-s .* is 16 here and 8 on the peer")
	})
	for _, c := range []struct {
		flags      string
		killClient bool
	}{
		{"write_bw", true}, {"read_bw", true}, {"send_bw -e", true}, {"write_lat", true}, {"write_bw -R", true},
		{"write_bw", false}, {"send_lat", false}, {"send_lat -R", false}, {"send_bw -c UD", false},
	} {
		t.Run("peer dies/"+c.flags, func(t *testing.T) {
			victim, survivor := startPerf(t, pair.B, c.flags+" -D 600"), startPerf(t, pair.A, c.flags+" -D 600"+server)
			if c.killClient {
				victim, survivor = survivor, victim
			}
			victim.Await("Remote address")
			survivor.Await("Remote address")
			if err := victim.Kill(); err != nil {
				t.Fatal(err)
			}
			wantLastWords(t, survivor, "the peer went away")
		})
	}
}
