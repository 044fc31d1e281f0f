package programs

import (
	"encoding/json"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// An iwarpUser runs programs on a host with nothing attached, as nobody.
type iwarpUser struct {
	*testenv.Host
	flags string
	// within is a command that root runs the rest in, or "".
	within string
}

// xroce runs one of its commands, split at spaces.
func (u iwarpUser) xroce(t *testing.T, command string) *xrocetest.Process {
	t.Helper()
	const nobody = " setpriv --reuid=65534 --regid=65534 --clear-groups env -C / "
	words := strings.Fields(u.within + nobody + xroce + " " + command)
	return xrocetest.Start(t, u.Namespace, words[0], words[1:]...)
}

func (u iwarpUser) start(t *testing.T, command string) *xrocetest.Process {
	t.Helper()
	if rest, own := strings.CutPrefix(command, "xroce "); own {
		return u.xroce(t, rest)
	}
	return u.xroce(t, "run --iwarp "+u.flags+" -- "+command)
}

func (u iwarpUser) run(t *testing.T, command string) string {
	t.Helper()
	p := u.start(t, command)
	if err := p.Wait(); err != nil {
		t.Fatalf("%s: %v", command, err)
	}
	return p.Stdout()
}

func (u iwarpUser) serve(t *testing.T, command string) *xrocetest.Process {
	t.Helper()
	p := u.start(t, command)
	xrocetest.Eventually(t, "the server to listen", func() bool {
		if xrocetest.Exited(p.Pid) {
			t.Fatalf("%s ended before it listened: %v", command, p.Wait())
		}
		return xrocetest.Run(t, u.Namespace, "ss", "-Hltn") != ""
	})
	return p
}

// converse runs an exchange whose server the client knows by the address.
func converse(t *testing.T, client, server iwarpUser, address netip.Addr, e exchange) {
	t.Helper()
	e = e.fill(address)
	serving := server.serve(t, e.server)
	asking := client.start(t, e.client)
	if err := asking.Wait(); err != nil {
		t.Fatalf("client: %v\nserver: %s%s", err, serving.Stdout(), serving.Stderr())
	}
	if err := serving.Wait(); err != nil {
		t.Fatalf("server: %v", err)
	}
	requireMatch(t, e.want, asking.Stdout())
}

func startIWARPPair(t *testing.T) (client, server iwarpUser) {
	pair := testenv.StartPair(t, testenv.Options{MTU: 1500})
	return iwarpUser{Host: pair.A}, iwarpUser{Host: pair.B}
}

var (
	// Messages of an odd size need padding, and these span several of TCP's segments.
	oddPing   = exchange{server: "rping -s -V -C 10 -S 4321 -p PORT -a SERVER", client: "rping -c -V -v -C 10 -S 4321 -p PORT -a SERVER", want: "rdma-ping-9: "}
	ucmatose  = exchange{server: "ucmatose -p PORT -b SERVER", client: "ucmatose -p PORT -s SERVER", want: "^return status 0"}
	oddStream = exchange{server: "rstream -p PORT -b SERVER -S 5001 -C 20 -I 2 -T v", client: "rstream -p PORT -s SERVER -S 5001 -C 20 -I 2 -T v", want: `^custom +4.8k +20 +2 `}
)

func TestIWARPPrograms(t *testing.T) {
	client, server := startIWARPPair(t)
	info := client.run(t, "ibv_devinfo -v")
	for _, want := range []string{`^hca_id:\s+xiwarp_xr0\s+transport:\s+iWARP`, `^hca_id:\s+xiwarp_lo`, `state:\s+PORT_ACTIVE`, `max_ah:\s+0`, `gid_tbl_len:\s+1$`} {
		requireMatch(t, want, info)
	}
	requireMatch(t, "^4: RNIC", client.run(t, "cat /sys/class/infiniband/xiwarp_xr0/node_type"))
	for _, e := range []exchange{
		oddPing, ucmatose, oddStream, perftest("atomic_bw", "-R -n 20", "8"),
		{server: "rping -s -V -C 5 -q -p PORT", client: "rping -c -V -v -C 5 -q -p PORT -a SERVER", want: "rdma-ping-4: "},
		{server: "rdma_server -p PORT", client: "rdma_client -p PORT -s SERVER", want: "^rdma_client: end 0"},
		symmetric("xroce perf send_bw --iwarp --verify -s 3001 -n 200 -q 3 --use-srq -p PORT", "over iWARP", 0),
		symmetric("xroce perf write_lat --iwarp --no-crc --verify -n 20 -p PORT", "over iWARP", 0),
	} {
		t.Run(e.name(), func(t *testing.T) { converse(t, client, server, server.IPv4, e) })
	}
	t.Run("with no CM", func(t *testing.T) {
		server.serve(t, "ib_write_bw -F")
		p := client.start(t, "ib_write_bw -F "+server.IPv4.String())
		waitStatus(t, p)
		requireMatch(t, "connect it through the CM", p.Stderr())
	})
}

// With no immediates, each of an rsocket's messages is a WRITE and then a SEND.
func TestIWARPRsockets(t *testing.T) {
	client, server := startIWARPPair(t)
	for _, e := range rstreams(server.IPv6) {
		t.Run(e.name(), func(t *testing.T) { converse(t, client, server, server.IPv4, e) })
	}
}

// The client is masqueraded, and reaches the server by another address and port.
func TestIWARPThroughNAT(t *testing.T) {
	client, server := startIWARPPair(t)
	public, disguise := netip.MustParseAddr("203.0.113.7"), "198.51.100.9"
	xrocetest.IP(t, client.Namespace, "address add "+disguise+"/32 dev lo", fmt.Sprint("route add ", public, " via ", server.IPv4, " src ", disguise))
	xrocetest.Run(t, client.Namespace, "nft", "add table ip t; add chain ip t out { type nat hook postrouting priority 100; }; add rule ip t out meta l4proto tcp masquerade random")
	xrocetest.Run(t, server.Namespace, "nft", fmt.Sprintf(
		"add table ip t; add chain ip t in { type nat hook prerouting priority -100; }; add rule ip t in ip daddr %s tcp dport 8000 dnat to %s:7000", public, server.IPv4))
	converse(t, client, server, public, exchange{server: "rping -s -V -C 10 -p 7000", client: "rping -c -V -v -C 10 -p 8000 -a SERVER", want: "rdma-ping-9: "})
}

func TestIWARPIsInspected(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	server := iwarpUser{Host: pair.B}
	serving := server.serve(t, "rping -s -p 7000")
	w := &rig.World{A: rig.OpenIWARP(t, pair.A, cm.IWARPOptions{})}
	w.Once(t, "rping", func(c *rig.Case) {
		a := c.NewEnd(c.A, verbs.QPConfig{})
		conn := rig.Keep(c, rig.Must(c.A.CM.Dial(c.Context(), fmt.Sprint(server.IPv4, ":7000"), a.QP, cm.Options{})))
		a.Do(verbs.SendWR{Op: verbs.Read})
		requireMatch(c.T, `(?s)^xiwarp_xr0: up.*rping \(pid \d+, uid 65534\), 1 QPs, 1 connected`, server.run(c.T, "xroce status"))
		requireMatch(c.T, fmt.Sprintf(`^xiwarp_xr0 +rping\[%d\] +0x\w+ +RTS +%s +%s +v2,CRC `, serving.Pid, conn.RemoteAddr(), conn.LocalAddr()), server.run(c.T, "xroce qp xr0"))
		var counters map[string]uint64
		c.Check(json.Unmarshal([]byte(server.run(c.T, "xroce stats --json")), &counters))
		if counters["connections_open"] != 1 || counters["tx_packets"] != 2 {
			c.Errorf("the counters are %v", counters)
		}
		requireMatch(c.T, "contexts +none", iwarpUser{Host: pair.A}.run(c.T, "xroce status xiwarp_xr0")) // those are root's

		c.Check(serving.Signal(syscall.SIGSTOP))
		c.Await("the server to stop", func() bool { return strings.Contains(server.run(c.T, "xroce status"), "not stopped") })
	})
}

// A stall of the machine may spoil one try, but a timer or a lost wake-up would spoil each.
func TestIWARPFlushesWithinASecondOfAKill(t *testing.T) {
	const tries = 5
	pair := testenv.StartPair(t, testenv.Options{})
	w := &rig.World{A: rig.OpenIWARP(t, pair.A, cm.IWARPOptions{})}
	for name, work := range map[string]struct {
		sends []verbs.Op
		// cause is nil after a FIN. A peer that dies with input unread sends a RST.
		cause error
	}{
		"idle":                 {nil, nil},
		"a READ is unanswered": {[]verbs.Op{verbs.Read, verbs.Write}, syscall.ECONNRESET},
		"the socket is full":   {[]verbs.Op{verbs.Send, verbs.Write}, syscall.ECONNRESET},
	} {
		w.Once(t, name, func(c *rig.Case) {
			c.Size = 64 << 20 // more than two sockets hold
			var took []time.Duration
			for len(took) == 0 || slices.Min(took) >= time.Second {
				if len(took) == tries {
					c.Fatalf("flushing took %v", took)
				}
				took = append(took, flushByKill(c, iwarpUser{Host: pair.B}, work.sends, work.cause))
			}
			c.Log("flushed after", took)
		})
	}
}

// flushByKill returns how long it takes from the peer's death to the last completion.
func flushByKill(c *rig.Case, server iwarpUser, sends []verbs.Op, cause error) time.Duration {
	serving := server.serve(c.T, "rping -s -p 7000")
	a := c.NewEnd(c.A, verbs.QPConfig{})
	conn := rig.Keep(c, rig.Must(c.A.CM.Dial(c.Context(), fmt.Sprint(server.IPv4, ":7000"), a.QP, cm.Options{})))
	for range 2 { // the start-up's empty WRITEs may follow the first
		a.Do(verbs.SendWR{Op: verbs.Read})
	}
	c.Check(serving.Signal(syscall.SIGSTOP))
	c.Check(unix.Waitid(unix.P_PID, serving.Pid, new(unix.Siginfo), unix.WSTOPPED, nil))
	a.Recv(0, 0, 8)
	for id, op := range sends {
		a.Post(verbs.SendWR{ID: uint64(id), Op: op, Local: a.MR.Slice(0, c.Size)})
	}
	killed := time.Now()
	xrocetest.Kill(c.T, serving.Pid)
	// The program makes no call that could do the provider's work.
	c.Await("the connection to end", func() bool { return conn.Err() != nil })
	for id := range sends {
		a.Sent(uint64(id), verbs.ErrFlushed)
	}
	a.Received(0, verbs.ErrFlushed)
	took := time.Since(killed)
	c.Is("the QP", rig.Must(a.Query()).Err, cause)
	return took
}
