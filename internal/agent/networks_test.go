package agent_test

import (
	"fmt"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/vishvananda/netlink"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// exchange moves verified data between two hosts over IPv4 and IPv6.
func exchange(t *testing.T, a, b *testenv.Host) (ends []*xrocetest.End) {
	t.Helper()
	deviceA, deviceB := xrocetest.Open(t, a), xrocetest.Open(t, b)
	v4, _ := xrocetest.Connect(t, deviceA, a.IPv4, deviceB, b.IPv4)
	v6, _ := xrocetest.Connect(t, deviceA, a.IPv6, deviceB, b.IPv6)
	return []*xrocetest.End{v4, v6}
}

func counter(t *testing.T, a *agent.Agent, name string) uint64 {
	t.Helper()
	counters, err := a.Counters()
	check(t, err)
	value, ok := counters[name]
	if !ok {
		t.Fatalf("there is no counter %s", name)
	}
	return value
}

func TestLinkMTUs(t *testing.T) {
	t.Parallel()
	for link, path := range map[int]wire.MTU{1500: 1024, 9000: 4096} {
		for _, mode := range []loader.Mode{loader.Native, loader.Generic, loader.TC} {
			t.Run(fmt.Sprint(link, " ", mode), func(t *testing.T) {
				pair := testenv.StartPair(t, testenv.Options{MTU: link})
				a := xrocetest.Attach(t, pair.A, agent.Config{Mode: mode})
				b := xrocetest.Attach(t, pair.B, agent.Config{Mode: mode})
				awaitMode(t, a, mode.String(), true, "--mode")
				info, err := exchange(t, pair.A, pair.B)[0].QP.Query()
				check(t, err)
				if info.MTU != path || a.Status().PathMTU != path {
					t.Errorf("the path MTU is %d, want %d", info.MTU, path)
				}
				// The other end has had a READ's response by then, and so may take trains itself.
				if counter(t, b, "answered_in_xdp") == 0 {
					t.Error("XDP answered nothing")
				}
			})
		}
	}
}

func TestEveryQueueReceives(t *testing.T) {
	t.Parallel()
	const queues = 4
	pair := testenv.StartPair(t, testenv.Options{Queues: queues})
	xrocetest.AttachPair(t, pair)
	target := xrocetest.Open(t, pair.B)
	var senders []*verbs.Device
	for range queues { // a veth delivers on the queue that sent
		senders = append(senders, xrocetest.Open(t, pair.A))
	}
	// A train leaves by a queue of the kernel's choice.
	xrocetest.Eventually(t, "XDP to answer on each queue", func() bool {
		for _, sender := range senders {
			xrocetest.Connect(t, sender, pair.A.IPv4, target, pair.B.IPv4)
		}
		stats := xrocetest.Run(t, pair.B.Namespace, "ethtool", "-S", pair.B.Interface)
		return len(regexp.MustCompile(`rx_queue_\d+_xdp_tx: [1-9]`).FindAllString(stats, -1)) == queues
	})
}

func TestLocalPeers(t *testing.T) {
	t.Parallel()
	pair, _ := attached(t, agent.Config{})
	host := pair.A
	exchange(t, host, host)
	end, err := xrocetest.NewEnd(xrocetest.Open(t, host), host.IPv4)
	check(t, err)
	check(t, end.Connect(end.Offer))
	check(t, end.Transfer())
}

func TestBothEndsInOneNamespace(t *testing.T) {
	t.Parallel()
	host := testenv.StartPair(t, testenv.Options{}).A
	xrocetest.IP(t, host.Namespace, "link add left up type veth peer name right", "link set right up",
		"address add 10.0.0.1/24 dev left", "address add 10.0.0.2/24 dev right")
	xrocetest.Connect(t, attachAndOpen(t, host, "left"), addr("10.0.0.1"), attachAndOpen(t, host, "right"), addr("10.0.0.2"))
}

func attachAndOpen(t *testing.T, host *testenv.Host, name string) *verbs.Device {
	t.Helper()
	xrocetest.Attach(t, host, agent.Config{Interface: name})
	return xrocetest.OpenInterface(t, host, name)
}

func TestContainersOnABridge(t *testing.T) {
	t.Parallel()
	hosts := testenv.StartBridge(t, 2, testenv.Options{}).Hosts
	a, b := xrocetest.Attach(t, hosts[0], agent.Config{}), xrocetest.Attach(t, hosts[1], agent.Config{})
	awaitMode(t, a, "tc", true, "segmentation offload")
	exchange(t, hosts[0], hosts[1])
	if counter(t, b, "answered_in_xdp") == 0 {
		t.Error("XDP answered nothing")
	}
}

func TestGROAtThePeerAllowsNativeMode(t *testing.T) {
	t.Parallel()
	bridge := testenv.StartBridge(t, 2, testenv.Options{})
	for _, host := range bridge.Hosts {
		a := xrocetest.Attach(t, host, agent.Config{Mode: loader.Native})
		xrocetest.Run(t, bridge.Switch, "ethtool", "-K", host.Port, "gro", "on")
		awaitMode(t, a, "native", true, "--mode")
	}
	exchange(t, bridge.Hosts[0], bridge.Hosts[1])
}

func TestDriversThatRefuseNativeMode(t *testing.T) {
	t.Parallel()
	for reason, create := range map[string]string{
		"no native XDP":       "link add dut link xr0 up type macvlan",
		"refused native mode": "link add dut numtxqueues 2 numrxqueues 1 up type veth peer name far numtxqueues 2 numrxqueues 2",
	} {
		t.Run(reason, func(t *testing.T) {
			pair := testenv.StartPair(t, testenv.Options{MTU: 1500})
			xrocetest.IP(t, pair.A.Namespace, create, "address add 10.0.0.1/24 dev dut")
			far := pair.B.Interface
			if strings.Contains(create, "far") {
				far = "far"
				xrocetest.IP(t, pair.A.Namespace, "link set far netns "+pair.B.Path())
			}
			xrocetest.IP(t, pair.B.Namespace, "link set "+far+" up", "address add 10.0.0.2/24 dev "+far)
			xrocetest.Run(t, pair.A.Namespace, "sh", "-c", "echo 1 >/proc/sys/net/ipv4/conf/all/arp_ignore")

			wantError(t, pair.A.Do(func() error {
				_, err := agent.Start(agent.Config{Interface: "dut", Mode: loader.Native})
				return err
			}), reason, "--mode auto")
			awaitMode(t, xrocetest.Attach(t, pair.A, agent.Config{Interface: "dut"}), "tc", true, "XDP")
			xrocetest.Connect(t, xrocetest.Open(t, pair.A), addr("10.0.0.1"), attachAndOpen(t, pair.B, far), addr("10.0.0.2"))
		})
	}
}

// tap makes an interface whose driver has native XDP but no multi-buffer support.
func tap(t *testing.T, host *testenv.Host, prefix string) (cable *os.File) {
	t.Helper()
	xrocetest.Do(t, host.Namespace, func() error {
		link := &netlink.Tuntap{
			LinkAttrs: netlink.LinkAttrs{Name: "tap0"}, Mode: netlink.TUNTAP_MODE_TAP,
			Flags: netlink.TUNTAP_NO_PI, Queues: 1, NonPersist: true,
		}
		if err := netlink.LinkAdd(link); err != nil {
			return err
		}
		cable = link.Fds[0]
		return nil
	})
	t.Cleanup(func() { cable.Close() })
	xrocetest.IP(t, host.Namespace, "link set tap0 up", "address add "+prefix+" dev tap0")
	return cable
}

func relay(from, to *os.File) {
	frame := make([]byte, link.MaxFrame)
	for {
		n, err := from.Read(frame)
		if err != nil {
			return
		}
		_, _ = to.Write(frame[:n]) // a failure is a lost frame
	}
}

func TestDriverWithoutMultiBuffer(t *testing.T) {
	t.Parallel()
	pair := testenv.StartPair(t, testenv.Options{})
	left, right := tap(t, pair.A, "10.0.0.1/24"), tap(t, pair.B, "10.0.0.2/24")
	go relay(left, right)
	go relay(right, left)
	var agents []*agent.Agent
	for _, host := range pair.Hosts {
		agents = append(agents, xrocetest.Attach(t, host, agent.Config{Interface: "tap0"}))
	}
	for _, step := range []struct{ mtu, mode, reason string }{
		{"1500", "native", "supports"},
		{"9000", "tc", "no multi-buffer"},
		{"3000", "native", "supports"},
	} {
		for i, host := range pair.Hosts {
			xrocetest.IP(t, host.Namespace, "link set tap0 mtu "+step.mtu)
			awaitMode(t, agents[i], step.mode, true, step.reason)
		}
		xrocetest.Connect(t, xrocetest.Open(t, pair.A), addr("10.0.0.1"), xrocetest.Open(t, pair.B), addr("10.0.0.2"))
	}
}
