package main

import (
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/link"

	"github.com/xroce/xroce/cmd/xroce/doctor"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

// examine returns the doctor's findings, one to a line, and checks its exit status.
func examine(t *testing.T, host *testenv.Host, iface string, wrapper ...string) string {
	t.Helper()
	command := slices.Concat(wrapper, []string{install(t, xrocetest.Binary(t), "xroce"), "doctor", iface, "--json"})
	p := xrocetest.Start(t, host.Namespace, command[0], command[1:]...)
	err := p.Wait()
	reports := parseLines[doctor.Report](t, p.Stdout())
	if len(reports) != 1 || reports[0].OK != (err == nil) {
		t.Fatalf("got %+v, and the exit %v", reports, err)
	}
	var text strings.Builder
	for _, f := range reports[0].Findings {
		if (f.Remedy == "") != (f.Verdict == doctor.OK) || f.Verdict == doctor.Fail && reports[0].OK {
			t.Errorf("%+v in a report with ok=%v", f, reports[0].OK)
		}
		text.WriteString(string(f.Verdict) + " " + f.Check + ": " + f.Detail + " => " + f.Remedy + "\n")
	}
	return text.String()
}

func TestDoctorsRemediesWork(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{MTU: 300})
	host := pair.A
	xrocetest.IP(t, host.Namespace, "link set xr0 down", "address flush xr0")
	wantMatches(t, examine(t, host, "lo"), `^ok link`, `^ok mode: socket`, `^ok addresses: 127.0.0.1`, `^ok agent`)
	wantMatches(t, examine(t, host, "xr0"), `^ok privileges`, `^ok kernel`, `^fail link: down => .*ip link set xr0 up`,
		`^fail mtu: .*ip link set xr0 mtu 1500`, `^fail addresses: none => .*ip address add`, `^ok programs`, `^warn agent`)

	xrocetest.IP(t, pair.B.Namespace, "link set xr0 mtu 9000")
	xrocetest.IP(t, host.Namespace, "link set xr0 up mtu 9000", "address add 192.0.2.1/24 dev xr0")
	xrocetest.Eventually(t, "a carrier", func() bool { return strings.Contains(describeLinks(t, host), "state UP") })
	wantMatches(t, examine(t, host, "xr0"), `^ok link`, `^ok mtu: link 9000, path up to 4096`, `^ok addresses: 192.0.2.1`, `^ok mode: tc`)
	wantMatches(t, examine(t, host, "xr0", asUser("4000")...), `^warn privileges: .*CAP_NET_ADMIN.* => .*sudo`, `^ok mode: socket`, `^ok mtu`)

	succeed(t, host, "attach xr0 --mode native")
	wantMatches(t, examine(t, host, "xr0"), `^warn mode: .*--mode auto.*gro on`)
	xrocetest.Run(t, pair.B.Namespace, "ethtool", "-K", "xr0", "gro", "on")
	awaitMode(t, host, "native")
	wantMatches(t, examine(t, host, "xr0"), `^ok mode: native`)
	succeed(t, host, "detach xr0")
	succeed(t, host, "attach xr0")
	if text := succeed(t, host, "doctor"); strings.Contains(text, "remedy") {
		t.Errorf("something is still wrong:\n%s", text)
	}

	xrocetest.IP(t, host.Namespace, "link add br0 up type bridge", "link set xr0 master br0")
	wantMatches(t, examine(t, host, "xr0"), `^warn link: a port of bridge br0`)
	wantMatches(t, examine(t, host, "br0"), `^ok mode: tc: a bridge`)
	xrocetest.KillAgent(t, statusOf(t, host))
	wantMatches(t, examine(t, host, "xr0"), `^fail agent: it has died`, `^ok programs`)
	refuse(t, host, "doctor eth9", `no network interface named`)
}

func TestDoctorNamesAnotherProgram(t *testing.T) {
	host := testenv.StartPair(t, testenv.Options{}).A
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "firewall", Type: ebpf.XDP, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 2), asm.Return()},
	})
	check(t, err)
	defer program.Close()
	xrocetest.Do(t, host.Namespace, func() error {
		attached, err := link.AttachXDP(link.XDPOptions{Program: program, Interface: host.Index, Flags: link.XDPGenericMode})
		if err == nil {
			t.Cleanup(func() { check(t, attached.Close()) })
		}
		return err
	})
	wantMatches(t, examine(t, host, "xr0"), `^ok programs: .*"firewall".*gets what that passes`)
}
