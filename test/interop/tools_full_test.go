//go:build full

package interop

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xroce/xroce/cmd/xroce/conform"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
	"github.com/xroce/xroce/verbs"
)

// startBareLab is startLab with nothing attached.
func startBareLab(t *testing.T) lab {
	t.Helper()
	bridge := testenv.StartBridge(t, 1, testenv.Options{})
	return lab{bridge: bridge, host: bridge.Hosts[0], guest: guest.Boot(t, guest.Options{Bridge: bridge})}
}

func perftestServer(verb string) string { return "stdbuf -oL ib_" + verb + "_bw -x $GID4 -F" }

// conform requires that Soft-RoCE passes so many cases, and fails only those that it is known to.
func (l lab) conform(t *testing.T, server, flags string, passes int) {
	t.Helper()
	job := l.startInGuest(t, server)
	ready := map[bool]string{false: "Waiting for client", true: "rdma_listen"}[strings.Contains(server, "rping")]
	if err := job.Await(patiently(t), ready); err != nil {
		t.Fatal(err)
	}
	args := strings.Fields(fmt.Sprintf("conform %s --json --wait 5 --captures %s %s", l.guest.IPv4, t.TempDir(), flags))
	var problems strings.Builder
	cmd := l.host.Command(t.Context(), xrocetest.Binary(t), args...)
	cmd.Stderr = &problems
	out, _ := cmd.Output() // the results say more
	var results []conform.Result
	for line := range bytes.Lines(out) {
		var r conform.Result
		if err := json.Unmarshal(line, &r); err != nil {
			t.Fatal(err)
		}
		results = append(results, r)
		if r.Verdict == conform.Fail && softRoCEFails[r.Case] == "" {
			t.Error(r.Row())
		} else if r.Verdict == conform.Fail {
			t.Log(r.Row())
		}
	}
	passed := conform.Count(results, conform.Pass)
	t.Logf("%d passed, %d failed, %d skipped", passed, conform.Count(results, conform.Fail), conform.Count(results, conform.Skip))
	if passed < passes {
		t.Errorf("fewer than %d cases passed: %s%+v", passes, &problems, job.Result())
	}
}

// softRoCEFails has the rules that Linux 6.12 breaks, and how.
var softRoCEFails = map[string]string{
	"reserved-opcode":          "it takes the packet for a response, and drops it",
	"send-too-long":            "it answers with NAK 0x63",
	"requester-ghost-ack":      "any later ACK completes a request",
	"requester-ack-is-no-data": "an ACK completes a READ",
}

func TestToolsAgainstSoftRoCE(t *testing.T) {
	l := startBareLab(t)
	t.Run("ping", func(t *testing.T) {
		for _, peer := range []string{l.guest.IPv4.String(), l.guest.IPv6.String()} {
			if out := xrocetest.Run(t, l.host.Namespace, xrocetest.Binary(t), "ping", peer); !strings.Contains(out, "path MTU 4096") {
				t.Error(out)
			}
		}
	})
	puppets := preparePuppets(t, l)
	for _, ipv6 := range []bool{false, true} {
		t.Run(fmt.Sprint("peer, IPv6 ", ipv6), func(t *testing.T) { l.exchangeByNumbers(&rig.Case{T: t, Variant: rig.Variant{IPv6: ipv6}}, puppets) })
	}
}

// exchangeByNumbers has each end move data that the other checks.
func (l lab) exchangeByNumbers(c *rig.Case, puppets *puppets) {
	const length, firstPSN = 5001, 0xfffffe // the PSN is the puppet's
	here, there, dir := l.host.IPv4, l.guest.IPv4, c.TempDir()
	if c.IPv6 {
		here, there = l.host.IPv6, l.guest.IPv6
	}
	ours, theirs := pattern.Seed(1), pattern.Seed(2)
	served := make([]byte, length)
	ours.Fill(served)
	c.Check(os.WriteFile(filepath.Join(dir, "served"), served, 0o600))
	start := func(flags string) (*puppet, *xrocetest.Process) {
		p := puppets.start(c, verbs.RC, false)
		p.connect(here, 2)
		p.fill(theirs, length)
		peer := l.startXroce(c.T, fmt.Sprintf("peer %s --qpn 2 --peer-qpn %d --psn %d --peer-psn %[3]d -u 18 --peer-address %d --peer-rkey %d "+
			"--address 0x1000 --rkey 0xabc --file %s/served --save %[6]s/saved --save-messages %[6]s/sent %s", there, p.number, firstPSN, p.memory.Addr, p.memory.Key, dir, flags))
		peer.Await("ready: ")
		return p, peer
	}
	saved := func(name string) {
		data := rig.Must(os.ReadFile(filepath.Join(dir, name)))
		if err := theirs.Check(data); err != nil || len(data) != length {
			c.Errorf("%s has %d bytes: %v", name, len(data), err)
		}
	}

	p, peer := start("--expect 1")
	p.post(verbs.Read, length, verbs.Remote{Addr: 0x1000, Key: 0xabc}, 0)
	p.sent(verbs.Success)
	c.Check(ours.Check(p.bytes(length)))
	p.fill(theirs, length)
	for _, op := range []verbs.Op{verbs.Write, verbs.Send} {
		p.post(op, length, verbs.Remote{Addr: 0x1000, Key: 0xabc}, 0)
		p.sent(verbs.Success)
	}
	c.Check(peer.Wait())
	saved("saved")
	saved("sent")

	p, peer = start("--op write")
	c.Check(peer.Wait())
	c.Check(ours.Check(p.bytes(length)))

	_, peer = start("--op read")
	c.Check(peer.Wait())
	saved("saved")
}

func again(server string) string { return "while :; do " + server + "; done" }

func TestConformAgainstSoftRoCE(t *testing.T) {
	l := startBareLab(t)
	t.Run("one server", func(t *testing.T) { l.conform(t, perftestServer("write"), "--perftest", 25) })
	t.Run("write", func(t *testing.T) { l.conform(t, again(perftestServer("write")), "--perftest", 40) })
	t.Run("read", func(t *testing.T) { l.conform(t, again(perftestServer("read")), "--perftest --peer-access read", 10) })
	t.Run("atomic", func(t *testing.T) {
		l.conform(t, again(perftestServer("atomic")), "--perftest --peer-access atomic", 8)
	})
	t.Run("cm", func(t *testing.T) { l.conform(t, again("stdbuf -oL rping -s -d -S 4096"), "--cm --peer-size 4096", 30) })
}
