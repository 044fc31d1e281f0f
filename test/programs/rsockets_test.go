package programs

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// rstream returns a run of that tool or of riostream. Their exit status ignores
// a failed transfer, but only a good one is followed by its row.
func rstream(tool, flags string) exchange {
	command := tool + " -p PORT -T v " + flags
	return exchange{command, command + " -s SERVER", `^custom .*\d$`, 10}
}

// rstreams has small and large messages, each way of waiting, and IPv6.
func rstreams(serverIPv6 netip.Addr) []exchange {
	overIPv6 := rstream("rstream", "-T b -I 5")
	overIPv6.server += " -b ::"
	overIPv6.client = strings.Replace(overIPv6.client, "SERVER", serverIPv6.String(), 1)
	return []exchange{
		rstream("rstream", "-S 64 -C 1 -I 20"),
		rstream("rstream", "-T a -T r -k 1 -S 100001 -C 20"),
		rstream("rstream", "-T a -T b -B 3000 -S 7777 -C 20"),
		overIPv6,
		rstream("riostream", "-S 300000 -C 1 -I 5"),
	}
}

func TestRstream(t *testing.T) {
	l := startLab(t)
	l.exchange(t, rstreams(l.server.IPv6)...)
}

// randomFile returns a file for rcopy, a name for the copy, and a check of that.
func randomFile(t *testing.T, dir string) (source, target string, check func()) {
	data := make([]byte, 2<<20+13)
	rand.Read(data)
	source, target = filepath.Join(dir, "source"), filepath.Join(dir, rand.Text())
	if err := os.WriteFile(source, data, 0o644); err != nil {
		t.Fatal(err)
	}
	return source, target, func() {
		t.Helper()
		if got, err := os.ReadFile(target); err != nil || !bytes.Equal(got, data) {
			t.Errorf("the copy differs: it has %d of %d bytes, %v", len(got), len(data), err)
		}
	}
}

func TestRcopy(t *testing.T) {
	l := startLab(t)
	l.server.serve(t, "rcopy")
	for range 2 {
		source, target, check := randomFile(t, t.TempDir())
		l.client.run(t, fmt.Sprintf("rcopy %s %s:%s", source, l.server.IPv4, target))
		check()
	}
}

// TestPreload runs programs that know only TCP. The count of packets shows that they used RDMA.
func TestPreload(t *testing.T) {
	library := strings.TrimSpace(output(t, "cc", "-print-file-name=rsocket/librspreload.so"))
	l := startLab(t)
	t.Setenv("LD_PRELOAD", library)
	l.exchange(t,
		rstream("rstream", "-T s -T a -T b -S 100000 -C 10"),
		exchange{"iperf3 -p PORT -s -1", "iperf3 -p PORT -n 4M -P 2 -c SERVER", "receiver$", 100},
	)
	// The library then connects by TCP, and moves to an rsocket once the server has forked.
	t.Setenv("RDMAV_FORK_SAFE", "1")
	l.exchange(t, rstream("rstream", "-T f -T b -S 100000 -C 10"))
}
