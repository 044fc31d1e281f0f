//go:build full

package interop

import (
	"encoding/json"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/xroce/xroce/cmd/xroce/perf"
	"github.com/xroce/xroce/testenv/guest"
)

// perfCase is one run of xroce perf against a stock tool.
type perfCase struct {
	test string
	// flags go to both ends, and ownFlags to xroce alone.
	flags, ownFlags string
	ipv6            bool
	// size and iterations are those of the last row. Iterations may be 0 for any.
	size, iterations int
}

// Each case has a port of its own, because the stock server cannot bind one
// that the last case left in TIME_WAIT.
var lastPort = perf.DefaultPort

// runPerfCase runs a case with xroce in each role.
func (l lab) runPerfCase(t *testing.T, c perfCase) {
	t.Helper()
	name := strings.Join(strings.Fields(c.test+" "+c.flags+" "+c.ownFlags), " ")
	if c.ipv6 {
		name += " IPv6"
	}
	t.Run(name+"/xroce is client", func(t *testing.T) { l.runPerfRole(t, c, true) })
	t.Run(name+"/xroce is server", func(t *testing.T) { l.runPerfRole(t, c, false) })
}

func (l lab) runPerfRole(t *testing.T, c perfCase, xroceIsClient bool) {
	t.Helper()
	lastPort++
	flags := fmt.Sprintf("%s -F -u 18 -p %d", c.flags, lastPort)
	own, gid := "perf "+c.test+" --json "+flags+" "+c.ownFlags, "$GID4"
	if c.ipv6 {
		own, gid = own+" --ipv6", "$GID6" // the stock handshake stays on IPv4
	}
	stock := fmt.Sprintf("stdbuf -oL ib_%s -x %s %s", c.test, gid, flags)
	var job *guest.Job
	if xroceIsClient {
		job, own = l.startInGuest(t, stock), own+" "+l.guest.IPv4.String()
		if err := job.Await(patiently(t), "Waiting for client"); err != nil {
			t.Fatal(err)
		}
	}
	xroce := l.startXroce(t, own)
	if !xroceIsClient {
		xroce.Await("Waiting for a client")
		job = l.startInGuest(t, stock+" "+l.host.IPv4.String())
	}
	if err := xroce.Wait(); err != nil {
		t.Fatalf("xroce: %v\nstock: %+v", err, job.Result())
	}
	stdout, stderr := xroce.Stdout(), xroce.Stderr()
	theirs, err := job.Wait(patiently(t))
	if err != nil {
		t.Fatal(err)
	}

	// The server of these two has nothing to print.
	silentServer := c.test == "read_lat" || c.test == "atomic_lat"
	if xroceIsClient || !silentServer {
		row := lastResult(t, stdout)
		c.checkRow(t, "xroce", row.Size, int(row.Iterations))
		if wantVerified := xroceIsClient && strings.Contains(c.ownFlags, "--verify") && strings.HasPrefix(c.test, "atomic"); row.Verified != wantVerified {
			t.Errorf("verified is %v", row.Verified)
		}
		if row.Lost != nil && *row.Lost > 0 {
			t.Errorf("%d messages were lost", *row.Lost)
		}
	}
	if !xroceIsClient || !silentServer {
		size, iterations := lastStockRow(t, theirs.Stdout)
		c.checkRow(t, "stock", size, iterations)
	}
	if strings.Contains(c.ownFlags, "--verify") && !strings.Contains(stderr, "the peer is stock perftest") {
		t.Errorf("--verify did not say what it cannot check:\n%s", stderr)
	}
}

func (c perfCase) checkRow(t *testing.T, end string, size, iterations int) {
	t.Helper()
	if size != c.size || iterations == 0 || c.iterations > 0 && iterations != c.iterations {
		t.Errorf("%s reports %d iterations of %d bytes, want %d of %d", end, iterations, size, c.iterations, c.size)
	}
}

func lastResult(t *testing.T, stdout string) (result perf.Result) {
	t.Helper()
	lines := strings.Split(strings.TrimSpace(stdout), "\n")
	if err := json.Unmarshal([]byte(lines[len(lines)-1]), &result); err != nil {
		t.Fatalf("%v in %q", err, stdout)
	}
	return result
}

var stockRow = regexp.MustCompile(`(?m)^ (\d+) +(\d+) +\d+\.\d+`)

func lastStockRow(t *testing.T, stdout string) (size, iterations int) {
	t.Helper()
	rows := stockRow.FindAllStringSubmatch(stdout, -1)
	if len(rows) == 0 {
		t.Fatalf("the stock tool printed no row:\n%s", stdout)
	}
	size, _ = strconv.Atoi(rows[len(rows)-1][1])
	iterations, _ = strconv.Atoi(rows[len(rows)-1][2])
	return size, iterations
}

// plainCase runs a test with messages of several packets, the last one padded.
func plainCase(test perf.Test, flags string) perfCase {
	c := perfCase{test: test.String(), flags: flags + " -n 20", size: 8, iterations: 20}
	if test.Verb != perf.Atomic {
		c.flags, c.size = c.flags+" -s 9001", 9001
	}
	return c
}

func TestEachVerbAgainstStockTools(t *testing.T) {
	l := startLab(t)
	for _, test := range perf.Tests() {
		if !test.Latency {
			l.runPerfCase(t, plainCase(test, "-m 1024"))
		}
	}
}
