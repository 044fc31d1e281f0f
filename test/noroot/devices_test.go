package noroot_test

import (
	"fmt"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
)

func startHost(t *testing.T) *testenv.Host {
	t.Helper()
	t.Parallel()
	return testenv.StartPair(t, testenv.Options{}).A
}

// addTun gives a host the interface tun0, and returns its other side.
func addTun(t *testing.T, host *testenv.Host, prefix string) *os.File {
	t.Helper()
	tun := &netlink.Tuntap{LinkAttrs: netlink.LinkAttrs{Name: "tun0"}, Mode: netlink.TUNTAP_MODE_TUN, Flags: netlink.TUNTAP_NO_PI, Queues: 1}
	xrocetest.Do(t, host.Namespace, func() error { return netlink.LinkAdd(tun) })
	t.Cleanup(func() { _ = tun.Fds[0].Close() })
	xrocetest.IP(t, host.Namespace, "address add "+prefix+" dev tun0", "link set tun0 up")
	return tun.Fds[0]
}

func TestEveryInterfaceWithAnAddressIsADevice(t *testing.T) {
	u := nobody(t, startHost(t))
	addTun(t, u.Host, "198.51.100.1/24")
	xrocetest.IP(t, u.Namespace, "link add off0 type veth peer name bare", "address add 203.0.113.1/24 dev off0",
		"link set bare addrgenmode none", "link set bare up")
	requireMatch(t, "^xr0 tun0 lo$", u.run(program, "devices"))
	xrocetest.IP(t, u.Namespace, "route add default dev xr0 metric 9", "route add default dev tun0 metric 5")
	requireMatch(t, "^tun0 xr0 lo$", u.run(program, "devices"))
	if pids := processes(t, u.Host); len(pids) > 0 {
		t.Errorf("listing has started the processes %d", pids)
	}
	requireMatch(t, "verified on tun0", u.run(program, "open", ""))
	requireMatch(t, "verified on lo", u.run(program, "open", "lo"))

	xrocetest.Attach(t, u.Host, agent.Config{Mode: loader.Native, Group: fmt.Sprint(nobodyUID)})
	requireMatch(t, "^xr0$", u.run(program, "devices"))
}

func TestStreamsThroughATunnel(t *testing.T) {
	t.Parallel()
	pair := testenv.StartPair(t, testenv.Options{})
	a, b := addTun(t, pair.A, "198.51.100.1/24"), addTun(t, pair.B, "198.51.100.2/24")
	forward := func(from, to *os.File) {
		for packet := make([]byte, 1<<16); ; {
			n, err := from.Read(packet)
			if err != nil {
				return
			}
			_, _ = to.Write(packet[:n]) // a loss
		}
	}
	go forward(a, b)
	go forward(b, a)
	server := nobody(t, pair.B)
	server.serve("7007")
	nobody(t, pair.A).run(program, "call", "198.51.100.2:7007")
	if got := server.counters("tun0")["rx_bytes"]; got < 300_000 {
		t.Errorf("tun0 received %d bytes", got)
	}
}

func TestProcessesComeAndGoInAnyOrder(t *testing.T) {
	t.Parallel()
	bridge := testenv.StartBridge(t, 2, testenv.Options{})
	here, there := nobody(t, bridge.Hosts[0]), nobody(t, bridge.Hosts[1])
	far := there.serve("7007")
	// These race to start the agent.
	var callers []*xrocetest.Process
	for _, addr := range []netip.Addr{there.IPv4, there.IPv6, there.IPv4, there.IPv6} {
		callers = append(callers, here.start(program, "call", netip.AddrPortFrom(addr, 7007).String(), "again"))
	}
	for _, p := range callers {
		p.Await("verified round 1")
	}
	if pids := processes(t, here.Host); len(pids) < len(callers)+1 {
		t.Errorf("the processes are %d, with no agent among them", pids)
	}
	near := here.serve("7007")
	for round, victim := 2, 0; victim < len(callers); round, victim = round+1, victim+1 {
		check(t, callers[victim].Kill())
		here.run(program, "call", []string{"127.0.0.1:7007", "[::1]:7007", here.IPv4.String() + ":7007", there.IPv4.String() + ":7007"}[victim])
		for _, p := range callers[victim+1:] {
			check(t, p.Signal(unix.SIGUSR1))
			p.Await(fmt.Sprint("verified round ", round))
		}
	}
	check(t, near.Kill())
	check(t, far.Signal(os.Interrupt))
	began := time.Now()
	xrocetest.Eventually(t, "the agents to go", func() bool { return len(processes(t, here.Host))+len(processes(t, there.Host)) == 0 })
	t.Log("the agents outlasted their programs by", time.Since(began))
	here.run(program, "open", "")
}

func TestSlotsAreUsedAgain(t *testing.T) {
	u := nobody(t, startHost(t))
	u.run("sh", "-ec", `for i in $(seq 20); do "$0" open xr0; done`, program)
}

func TestKilledAgent(t *testing.T) {
	u := nobody(t, startHost(t))
	p := u.start(program, "open", "xr0", "until removed")
	p.Await("verified")
	xrocetest.Kill(t, u.status("xr0").AgentPID)
	check(t, p.Wait())
	u.run(program, "open", "xr0")
	if problem := u.status("xr0").PortError; problem != "" {
		t.Error(problem)
	}
}

func TestMulticast(t *testing.T) {
	t.Parallel()
	bridge := testenv.StartBridge(t, 2, testenv.Options{})
	names := []string{"a", "b", "c", "d", "e"}
	for _, group := range []string{"239.1.2.3", "ff0e::123"} {
		var members []*xrocetest.Process
		for i, name := range names { // The first is alone on its host, and hears many source ports.
			members = append(members, nobody(t, bridge.Hosts[min(i, 1)]).start(append([]string{program, "member", "xr0", group, name}, names...)...))
		}
		for _, p := range members {
			p.Await("heard all")
		}
	}
}

func TestPerfAndInspection(t *testing.T) {
	t.Parallel()
	bridge := testenv.StartBridge(t, 2, testenv.Options{})
	client, server := nobody(t, bridge.Hosts[0]), nobody(t, bridge.Hosts[1])
	server.fails("no xroce agent is running", xroce, "status")
	server.serve("7007")
	caller := client.start(program, "call", server.IPv4.String()+":7007", "again")
	caller.Await("verified round 1")
	requireMatch(t, `(?s)xr0: up.*mode +socket: .*context \d+ +program .*UDP socket`, server.run(xroce, "status"))
	requireMatch(t, `xr0 +program.* RC +RTS +`+client.IPv4.String(), server.run(xroce, "qp"))
	requireMatch(t, `xr0 +program.*region`, server.run(xroce, "mr"))

	capture := server.start("sh", "-c", `"$0" capture xr0 -c 60 -w - | "$0" decode -`, xroce)
	capture.Await("capturing")
	check(t, caller.Signal(unix.SIGUSR1))
	check(t, capture.Wait())
	requireMatch(t, "60 frames written", capture.Stderr())
	requireMatch(t, `BAD ICRC\n(\S+ > \S+ qp .* 0\n){2}60 of 60 frames are RoCEv2`, capture.Stdout())

	for _, flags := range [][]string{{"write_bw", "--cc=dcqcn"}, {"read_bw", "--memory=heap"}, {"send_bw", "-R"}, {"atomic_bw"}} {
		command := append([]string{xroce, "perf", "-n", "20", "--verify"}, flags...)
		p := server.start(command...)
		p.Await("Waiting for a client")
		client.run(append(command, server.IPv6.String())...)
		check(t, p.Wait())
	}
	// These count contexts that have ended.
	if counters := server.counters("xr0"); counters["rx_bytes"] < 40<<16 || counters["tx_bytes"] < 20<<16 || counters["drop_bad_icrc"] > 0 {
		t.Errorf("the counters are %v", counters)
	}
}

func TestDemo(t *testing.T) {
	out := nobody(t, startHost(t)).run(xroce, "demo")
	requireMatch(t, `(?s)on lo, in socket mode.*(verified +verified.*){7}Gbit/s.*As root`, out)
}
