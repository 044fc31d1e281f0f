package main

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

func countersOf(t *testing.T, host *testenv.Host) (counters map[string]uint64) {
	t.Helper()
	check(t, json.Unmarshal([]byte(succeed(t, host, "stats --json")), &counters))
	return counters
}

func TestProcessesShareOneQueue(t *testing.T) {
	t.Parallel()
	pair := attachedPair(t, "")
	remote, local := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)
	var workers []worker
	for _, device := range []*verbs.Device{remote, remote, local} {
		workers = append(workers, startWorker(t, pair.B, device, nil).connect(t))
	}
	results := make(chan error)
	for _, w := range workers {
		go func() { results <- w.Transfer() }()
	}
	for range workers {
		check(t, <-results)
	}
	var got []protocol.Transmit
	for _, c := range statusOf(t, pair.B).Contexts {
		got = append(got, c.Transmit)
	}
	if want := []protocol.Transmit{protocol.XSKCopy, protocol.PacketSocket, protocol.PacketSocket, protocol.PacketSocket}; !slices.Equal(got, want) {
		t.Errorf("the contexts send by %v, want %v", got, want)
	}
}

func TestKilledProcessIsReclaimed(t *testing.T) {
	t.Parallel()
	for name, heir := range map[string][]string{"alone": nil, "with a child that keeps its sockets": {"/bin/sleep", "600"}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pair := attachedPair(t, "")
			device := xrocetest.Open(t, pair.A)
			w := startWorker(t, pair.B, device, nil, heir...).connect(t)
			before := countersOf(t, pair.B)
			if before["tx_bytes"] < xrocetest.TransferSize || before["placed_in_xdp"] == 0 {
				t.Fatalf("the transfer was not counted: %v", before)
			}
			check(t, w.Kill())
			xrocetest.Eventually(t, "the context to go", func() bool { return len(statusOf(t, pair.B).Contexts) == 0 })

			_, err := w.QP.PostSend(verbs.SendWR{Op: verbs.Write, Inline: []byte("late"), Remote: w.Peer.At(0)})
			check(t, err)
			var after map[string]uint64
			xrocetest.Eventually(t, "the late WRITE", func() bool {
				after = countersOf(t, pair.B)
				return after["rx_packets"] > before["rx_packets"]
			})
			if after["placed_in_xdp"] != before["placed_in_xdp"] || after["tx_bytes"] < before["tx_bytes"] {
				t.Errorf("the counters went from %v to %v", before, after)
			}
			startWorker(t, pair.B, device, nil).connect(t)
		})
	}
}

func TestGroup(t *testing.T) {
	t.Parallel()
	pair := attachedPair(t, "--group 4242")
	device := xrocetest.Open(t, pair.A)
	member := startWorker(t, pair.B, device, asUser("17,4242")).connect(t)
	if c := statusOf(t, pair.B).Contexts[0]; c.UID != 4000 || c.PID != member.Pid || c.Transmit != protocol.XSKCopy {
		t.Errorf("the member's context is %+v", c)
	}
	stranger := startWorker(t, pair.B, device, asUser("17"))
	if err := stranger.Wait(); err == nil || !strings.Contains(stranger.Stderr(), "only root and group 4242") {
		t.Errorf("a stranger got %v", err)
	}
	refuse(t, pair.B, "detach xr0 --force", `only root may detach`, asUser("4242")...)
	check(t, member.Transfer())
}

func TestDetachNamesWhoIsInTheWay(t *testing.T) {
	t.Parallel()
	pair := attachedPair(t, "")
	w := startWorker(t, pair.B, xrocetest.Open(t, pair.A), nil).connect(t)
	refuse(t, pair.B, "detach xr0", fmt.Sprintf(`"worker" \(pid %d\).*--force`, w.Pid))
	check(t, w.Transfer())
	succeed(t, pair.B, "detach xr0 --force")
	check(t, w.Wait()) // it has heard that the device is gone
}

func TestKilledAgent(t *testing.T) {
	t.Parallel()
	pair := attachedPair(t, "")
	a, b := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)
	end, _ := xrocetest.Connect(t, a, pair.A.IPv4, b, pair.B.IPv4)
	xrocetest.KillAgent(t, statusOf(t, pair.B))
	check(t, end.Transfer())
	xrocetest.Connect(t, a, pair.A.IPv4, b, pair.B.IPv4) // the route is known
	check(t, b.Close())

	succeed(t, pair.B, "attach xr0")
	xrocetest.Connect(t, a, pair.A.IPv4, xrocetest.Open(t, pair.B), pair.B.IPv4)

	xrocetest.KillAgent(t, statusOf(t, pair.B))
	succeed(t, pair.B, "detach xr0 --force")
	if links := describeLinks(t, pair.B); strings.Contains(links, "xdp") {
		t.Errorf("the program is still there:\n%s", links)
	}
}
