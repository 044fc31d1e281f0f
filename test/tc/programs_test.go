//go:build full

package tc_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
)

// A stranger is someone else's program. It counts packets and accepts them all, which at
// tc hides them from any program behind it.
type stranger struct {
	*ebpf.Program
	count *ebpf.Map
}

func newStranger(t *testing.T, kind ebpf.ProgramType) stranger {
	const xdpPass, tcOK = 2, 0
	s := stranger{count: rig.Must(ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.Array, KeySize: 4, ValueSize: 8, MaxEntries: 1}))}
	s.Program = rig.Must(ebpf.NewProgram(&ebpf.ProgramSpec{Name: "stranger", Type: kind, License: "MIT", Instructions: asm.Instructions{
		asm.LoadMapValue(asm.R1, s.count.FD(), 0),
		asm.Mov.Imm(asm.R2, 1),
		asm.StoreXAdd(asm.R1, asm.R2, asm.DWord),
		asm.Mov.Imm(asm.R0, map[ebpf.ProgramType]int32{ebpf.XDP: xdpPass, ebpf.SchedCLS: tcOK}[kind]),
		asm.Return(),
	}}))
	t.Cleanup(func() { _ = errors.Join(s.Close(), s.count.Close()) })
	return s
}

// wantTraffic requires that TCP reaches the program, and the host behind it.
func (s stranger) wantTraffic(t *testing.T, from, to *testenv.Host) {
	t.Helper()
	var count uint64
	if err := s.count.Put(uint32(0), count); err != nil {
		t.Fatal(err)
	}
	xrocetest.Run(t, from.Namespace, "bash", "-c", fmt.Sprintf("{ : </dev/tcp/%s/9; } 2>&1 | grep refused", to.IPv4))
	if err := s.count.Lookup(uint32(0), &count); err != nil || count == 0 {
		t.Errorf("the other program saw no packet (%v)", err)
	}
}

func device(index int) netlink.Link {
	return &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: index}}
}

func attachXDP(index int, program *ebpf.Program) error {
	return netlink.LinkSetXdpFd(device(index), program.FD())
}

func attachTCX(index int, program *ebpf.Program) error {
	return link.RawAttachProgram(link.RawAttachProgramOptions{Target: index, Program: program, Attach: ebpf.AttachTCXIngress})
}

func attachFilter(index int, program *ebpf.Program) error {
	qdisc := netlink.QdiscAttrs{LinkIndex: index, Parent: netlink.HANDLE_CLSACT, Handle: netlink.MakeHandle(0xffff, 0)}
	filter := netlink.FilterAttrs{LinkIndex: index, Parent: netlink.HANDLE_MIN_INGRESS, Protocol: unix.ETH_P_ALL, Priority: 1}
	return errors.Join(netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: qdisc}),
		netlink.FilterAdd(&netlink.BpfFilter{FilterAttrs: filter, Fd: program.FD(), DirectAction: true}))
}

func TestOtherProgramsInEitherOrder(t *testing.T) {
	for name, other := range map[string]struct {
		kind   ebpf.ProgramType
		attach func(int, *ebpf.Program) error
	}{
		"XDP":    {ebpf.XDP, attachXDP},
		"tcx":    {ebpf.SchedCLS, attachTCX},
		"clsact": {ebpf.SchedCLS, attachFilter},
	} {
		t.Run(name, func(t *testing.T) {
			pair := testenv.StartPair(t, testenv.Options{MTU: 1500})
			early, late := newStranger(t, other.kind), newStranger(t, other.kind)
			xrocetest.Do(t, pair.A.Namespace, func() error { return other.attach(pair.A.Index, early.Program) })
			a, b := xrocetest.AttachPairIn(t, pair, loader.Auto, loader.Auto)
			xrocetest.Do(t, pair.B.Namespace, func() error { return other.attach(pair.B.Index, late.Program) })
			exchange(t, pair.A, pair.B)
			for _, end := range []*agent.Agent{a, b} {
				early.wantTraffic(t, pair.B, pair.A)
				late.wantTraffic(t, pair.A, pair.B)
				if err := end.Close(); err != nil {
					t.Fatal(err)
				}
			}
			early.wantTraffic(t, pair.B, pair.A)
			late.wantTraffic(t, pair.A, pair.B)
		})
	}
}

// A tap has native XDP.
func TestAutoMakesWayForAnotherXDPProgram(t *testing.T) {
	host := testenv.StartPair(t, testenv.Options{}).A
	xrocetest.IP(t, host.Namespace, "tuntap add tap0 mode tap", "link set tap0 up")
	a := xrocetest.Attach(t, host, agent.Config{Interface: "tap0"})
	if status := a.Status(); status.Mode != "native" {
		t.Fatalf("the mode is %s: %s", status.Mode, status.ModeReason)
	}
	other := newStranger(t, ebpf.XDP)
	xrocetest.Do(t, host.Namespace, func() error {
		return attachXDP(rig.Must(netlink.LinkByName("tap0")).Attrs().Index, other.Program)
	})
	xrocetest.Eventually(t, "tc mode", func() bool { return a.Status().Mode == "tc" })
	if reason := a.Status().ModeReason; !strings.Contains(reason, `"stranger"`) {
		t.Errorf("the reason is %q", reason)
	}
	if err := a.Close(); err != nil {
		t.Fatal(err)
	}
	if shown := xrocetest.Run(t, host.Namespace, "ip", "link", "show", "tap0"); !strings.Contains(shown, " xdp ") {
		t.Errorf("the other program is gone:\n%s", shown)
	}
}

func TestAgentStopsWhenItsProgramIsRemoved(t *testing.T) {
	host := testenv.StartPair(t, testenv.Options{}).A
	var a *agent.Agent
	xrocetest.Do(t, host.Namespace, func() (err error) {
		if a, err = agent.Start(agent.Config{Interface: host.Interface}); err != nil {
			return err
		}
		program := rig.Must(ebpf.NewProgramFromID(ebpf.ProgramID(a.Status().Program)))
		defer program.Close()
		return link.RawDetachProgram(link.RawDetachProgramOptions{Target: host.Index, Program: program, Attach: ebpf.AttachTCXIngress})
	})
	xrocetest.Eventually(t, "the mark to go", func() bool {
		return !strings.Contains(xrocetest.Run(t, host.Namespace, "ip", "link", "show"), "xroce")
	})
	if err := a.Close(); err == nil || !strings.Contains(err.Error(), "removed or replaced the tc program") {
		t.Errorf("the agent stopped with %v", err)
	}
}
