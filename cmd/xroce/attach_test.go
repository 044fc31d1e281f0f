package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

// succeed runs xroce on a host.
func succeed(t *testing.T, host *testenv.Host, args string) string {
	t.Helper()
	return xrocetest.Run(t, host.Namespace, xrocetest.Binary(t), strings.Fields(args)...)
}

// refuse requires that xroce fails with one line that matches a pattern, and
// leaves the interfaces as they were.
func refuse(t *testing.T, host *testenv.Host, args, pattern string, wrapper ...string) {
	t.Helper()
	program := xrocetest.Binary(t)
	if len(wrapper) > 0 {
		program = install(t, program, "xroce")
	}
	command := slices.Concat(wrapper, []string{program}, strings.Fields(args))
	before := describeLinks(t, host)
	p := xrocetest.Start(t, host.Namespace, command[0], command[1:]...)
	if p.Wait() == nil || p.Stdout() != "" || !regexp.MustCompile(`^xroce: .*`+pattern+`.*\n$`).MatchString(p.Stderr()) {
		t.Errorf("xroce %s: want a failure with %q, got %v", args, pattern, p.Wait())
	}
	if after := describeLinks(t, host); after != before {
		t.Errorf("xroce %s changed\n%sto\n%s", args, before, after)
	}
}

func describeLinks(t *testing.T, host *testenv.Host) string {
	t.Helper()
	return xrocetest.Run(t, host.Namespace, "ip", "link", "show")
}

func statusOf(t *testing.T, host *testenv.Host) (status protocol.Status) {
	t.Helper()
	check(t, json.Unmarshal([]byte(succeed(t, host, "status xr0 --json")), &status))
	return status
}

func awaitMode(t *testing.T, host *testenv.Host, mode string) {
	t.Helper()
	xrocetest.Eventually(t, mode+" mode", func() bool {
		status := statusOf(t, host)
		return status.Mode == mode && status.XDPReplies
	})
}

// attachedPair returns a pair with an agent process at each end, in the default mode.
func attachedPair(t *testing.T, flags string) *testenv.Pair {
	t.Helper()
	pair := testenv.StartPair(t, testenv.Options{})
	for _, host := range pair.Hosts {
		succeed(t, host, "attach xr0 "+flags)
	}
	return pair
}

func TestAttachInEitherOrder(t *testing.T) {
	t.Parallel()
	pair := testenv.StartPair(t, testenv.Options{})
	bare := describeLinks(t, pair.A)
	for _, order := range []struct {
		first, second     *testenv.Host
		flag, mode, shown string
	}{
		{pair.A, pair.B, "native", "native", " xdp "},
		{pair.B, pair.A, "native", "native", " xdp "},
		{pair.A, pair.B, "auto", "tc", "altname xroce-tc-"},
	} {
		succeed(t, order.first, "attach xr0 --mode "+order.flag)
		succeed(t, order.second, "attach xr0 --mode "+order.flag)
		for _, host := range pair.Hosts {
			awaitMode(t, host, order.mode)
			if links := describeLinks(t, host); !strings.Contains(links, order.shown) {
				t.Errorf("the kernel does not show %q:\n%s", order.shown, links)
			}
		}
		a, b := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)
		xrocetest.Connect(t, a, pair.A.IPv4, b, pair.B.IPv4)
		xrocetest.Run(t, pair.A.Namespace, "bash", "-c", "{ : </dev/tcp/192.0.2.2/9; } 2>&1 | grep refused") // TCP still gets through
		check(t, errors.Join(a.Close(), b.Close()))
		succeed(t, pair.A, "detach xr0")
		succeed(t, pair.B, "detach xr0")
		if links := describeLinks(t, pair.A); links != bare {
			t.Errorf("detaching left\n%s", links)
		}
	}
}

func TestBadInput(t *testing.T) {
	t.Parallel()
	host := testenv.StartPair(t, testenv.Options{}).A
	xrocetest.IP(t, host.Namespace, "link add tiny mtu 343 type veth")
	for args, pattern := range map[string]string{
		"atach xr0":                        `unknown command.*--help`,
		"attach":                           `name a network interface`,
		"attach xr0 xr1":                   `expected one interface`,
		"attach xr9":                       `no network interface named "xr9".*ip link`,
		"attach lo --mode native":          `not an Ethernet interface`,
		"attach tiny":                      `MTU of tiny is 343.*at least 344.*ip link set`,
		"attach xr0 --colour":              `not defined.*xroce attach --help`,
		"attach xr0 --mode":                `needs an argument`,
		"attach xr0 --mode fast":           `auto, native, tc`,
		"attach xr0 --group no-such-group": `no group named.*groupadd`,
		"attach xr0 --pkey 0x10000":        `not a P_Key`,
		"attach xr0 --pkey 0x8000":         `invalid`,
		"attach xr0 --pkey 1 --pkey 1":     `given twice`,
		"attach xr0 --user-memory 0":       `give a number from 1`,
		"attach xr0 --zero-copy-queue 1":   `no zero-copy`,
		"attach xr0 --cc reno":             `no congestion control called "reno"`,
		"detach xr0":                       `not attached`,
		"stats xr0":                        `no xroce agent.*xroce attach xr0`,
		"stats":                            `no xroce agent.*xroce attach`,
		"status":                           `no xroce agent.*xroce attach`,
		"status xr9 --json":                `no network interface`,
	} {
		refuse(t, host, args, pattern)
	}
	refuse(t, host, "attach xr0", `CAP_NET_ADMIN.*sudo`, asUser("4000")...)
	succeed(t, host, "attach xr0@if2 --mode=Generic")
	refuse(t, host, "attach xr0", `already attached.*xroce detach xr0`)
	refuse(t, host, "stats", `only root.*--group`, asUser("4000")...)
}

func TestAnotherProgramIsNamedAndKept(t *testing.T) {
	t.Parallel()
	host := testenv.StartPair(t, testenv.Options{}).A
	const pass = 2
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "firewall", Type: ebpf.XDP, License: "MIT", Flags: unix.BPF_F_XDP_HAS_FRAGS,
		Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, pass), asm.Return()},
	})
	check(t, err)
	defer program.Close()
	xrocetest.Do(t, host.Namespace, func() error {
		return netlink.LinkSetXdpFd(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: host.Index}}, program.FD())
	})
	refuse(t, host, "attach xr0 --mode native", `XDP program "firewall" \(id \d+\).*--mode auto`)
	refuse(t, host, "attach xr0 --mode generic", `"firewall"`)
	refuse(t, host, "detach xr0", `not attached`)
	before := describeLinks(t, host)
	succeed(t, host, "attach xr0")
	succeed(t, host, "detach xr0")
	if after := describeLinks(t, host); after != before || !strings.Contains(after, " xdp ") {
		t.Errorf("the links were\n%s\nand are\n%s", before, after)
	}
}

func TestForegroundAgentDetachesOnASignal(t *testing.T) {
	t.Parallel()
	host := testenv.StartPair(t, testenv.Options{}).A
	bare := describeLinks(t, host)
	agent := xrocetest.Start(t, host.Namespace, xrocetest.Binary(t), "attach", "xr0", "--foreground", "--cc", "none", "--pkey", "0x8001", "--pkey=0xffff")
	agent.Await("attached")
	status := succeed(t, host, "status")
	for _, want := range []string{"xr0: up", fmt.Sprint("pid ", agent.Pid), "0x8001 0xffff", "cc        none", "GID 0     192.0.2.1", "path up to 4096"} {
		if !strings.Contains(status, want) {
			t.Errorf("%q is missing from\n%s", want, status)
		}
	}
	check(t, agent.Signal(syscall.SIGTERM))
	check(t, agent.Wait())
	if links := describeLinks(t, host); links != bare {
		t.Errorf("the agent left\n%s", links)
	}
}
