package safety_test

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// programID returns that of the host's xroce program, or 0.
func programID(t *testing.T, host *testenv.Host) ebpf.ProgramID {
	t.Helper()
	var survey loader.Survey
	xrocetest.Do(t, host.Namespace, func() (err error) {
		survey, err = loader.SurveyInterface(host.Index)
		return errors.Join(err, survey.Uninspected)
	})
	return survey.Xroce
}

func TestConnectionsOutliveTheirAgent(t *testing.T) {
	t.Parallel()
	for name, replace := range map[string]func(*testing.T, *testenv.Host, *traffic){
		"killed": func(t *testing.T, host *testenv.Host, tr *traffic) {
			killAgent(t, host)
			tr.flows(t)
			check(t, xroce(t, host, attach(t, host)))
		},
		"killed and replaced at once": func(t *testing.T, host *testenv.Host, _ *traffic) {
			xrocetest.Run(t, host.Namespace, "sh", "-c", `kill -9 "$1" && exec "$0" `+attach(t, host), xrocetest.Binary(t), fmt.Sprint(status(t, host).AgentPID))
		},
		"upgraded and back": func(t *testing.T, host *testenv.Host, tr *traffic) {
			old := status(t, host).AgentPID
			xrocetest.Run(t, host.Namespace, newerBuild(t), attachArgs(t, host)...)
			awaitExit(t, old)
			tr.flows(t)
			check(t, xroce(t, host, attach(t, host)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			pair := attachHooks(t, "")
			a, b, neighbour := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B), xrocetest.Open(t, pair.B)
			inbound, outbound := xrocetest.Connect(t, a, pair.A.IPv4, b, pair.B.IPv4)
			local, _ := connect(t, b, neighbour, patient)
			atomics, _ := connect(t, a, b, patient)
			tr := startTraffic(t, func() error {
				return errors.Join(inbound.Transfer(), outbound.Transfer(), local.count(), atomics.count())
			})
			check(t, xrocetest.Open(t, pair.B).Close())

			for range 2 {
				before, program, sent := status(t, pair.B), programID(t, pair.B), counters(t, pair.B)["tx_packets"]
				replace(t, pair.B, tr)
				tr.flows(t)
				after := status(t, pair.B)
				if now := programID(t, pair.B); now == program || now == 0 || after.AgentPID == before.AgentPID || after.Mode != before.Mode {
					t.Errorf("program %d became %d, and %+v became %+v", program, now, before, after)
				}
				if got, want := describe(after.Contexts), describe(before.Contexts); got != want {
					t.Errorf("the contexts are %s, and were %s", got, want)
				}
				if now := counters(t, pair.B)["tx_packets"]; now <= sent {
					t.Errorf("tx_packets went from %d to %d", sent, now)
				}
				// A new route, new device memory and a new context all need the new agent.
				rig.Must(rig.Must(b.NewPD()).Alloc(8<<20, allRights))
				xrocetest.Connect(t, a, pair.A.IPv6, b, pair.B.IPv6)
				fresh := xrocetest.Open(t, pair.B)
				xrocetest.Connect(t, a, pair.A.IPv4, fresh, pair.B.IPv4)
				check(t, fresh.Close())
			}
			check(t, tr.stop())
			wantWords(t, xroce(t, pair.B, attach(t, pair.B)), "already attached")
			check(t, xroce(t, pair.B, "detach xr0 --force"))
			awaitEvent(t, b, verbs.EventDeviceRemoved)
		})
	}
}

func describe(contexts []protocol.ContextStatus) (text string) {
	for _, c := range contexts {
		text += fmt.Sprintf("[slot %d pid %d uid %d %s %d bytes]", c.Slot, c.PID, c.UID, c.Transmit, c.DeviceMemory)
	}
	return text
}

func TestNewAgentCatchesUp(t *testing.T) {
	t.Parallel()
	pair := attachHooks(t, "")
	kept, left := netip.MustParseAddr("239.1.1.1"), netip.MustParseAddr("239.2.2.2")
	extra := netip.MustParseAddr("192.0.2.77")
	a, b := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)
	xrocetest.IP(t, pair.B.Namespace, "address add 192.0.2.77/24 dev xr0")
	awaitEvent(t, b, verbs.EventAddressesChanged)
	table := b.Port().Addresses
	sender, member := newDatagramEnd(t, a), newDatagramEnd(t, b)
	check(t, errors.Join(member.Join(kept), member.Join(left)))
	out, _ := connect(t, b, a, patient)

	killAgent(t, pair.B)
	check(t, member.Leave(left))
	wantWords(t, member.Join(netip.MustParseAddr("239.3.3.3")), "xroce attach xr0")
	xrocetest.IP(t, pair.B.Namespace, "address delete 192.0.2.77/24 dev xr0")
	check(t, xroce(t, pair.B, attach(t, pair.B)))

	awaitEvent(t, b, verbs.EventAddressesChanged)
	table[slices.Index(table, extra)] = netip.Addr{}
	if got := b.Port().Addresses; !slices.Equal(got[:len(table)], table) {
		t.Errorf("the GID table is %v, want %v", got, table)
	}
	xrocetest.Eventually(t, "the kernel's groups to be right", func() bool {
		groups := xrocetest.Run(t, pair.B.Namespace, "ip", "maddress", "show", "dev", "xr0")
		return strings.Contains(groups, kept.String()) && !strings.Contains(groups, left.String())
	})
	sender.sendTo(t, left, 0, "left")
	sender.sendTo(t, kept, 0, "kept")
	member.wantDatagram(t, "kept")

	// Only a route that is followed again hears of this.
	xrocetest.IP(t, pair.B.Namespace, "neighbor replace 192.0.2.1 lladdr 02:00:00:00:77:77 dev xr0")
	xrocetest.Eventually(t, "the route to change", func() bool {
		return nextHop(t, pair.B, out.Number()) == wire.MAC{2, 0, 0, 0, 0x77, 0x77}
	})
}

// nextHop returns where a QP's frames go, as XDP knows it.
func nextHop(t *testing.T, host *testenv.Host, qpn verbs.QPN) wire.MAC {
	var qps *ebpf.Map
	check(t, deviceMap(t, host, "xr_qps").Lookup(uint32(maps.SlotOf(qpn)), &qps))
	defer qps.Close()
	var qp maps.QP
	check(t, qps.Lookup(uint32(int(qpn)%maps.MaxQPs), &qp))
	return wire.MAC(qp.Paths[0].Link[:])
}

func TestNewAgentSortsTheLivingFromTheDead(t *testing.T) {
	t.Parallel()
	pair := attachHooks(t, "--group "+memberGroup)
	a, closed := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)
	dead, toDead := startServer(t, pair.B, a)
	doomed, _ := startServer(t, pair.B, a)
	sleeper, toSleeper := startServer(t, pair.B, a, asMember...)
	check(t, errors.Join(doomed.Signal(syscall.SIGSTOP), sleeper.Signal(syscall.SIGSTOP)))

	killAgent(t, pair.B)
	check(t, errors.Join(dead.Kill(), closed.Close()))
	_ = dead.Wait()
	err := xroce(t, pair.B, "detach xr0")
	wantWords(t, err, fmt.Sprintf("(pid %d)", doomed.Pid), fmt.Sprintf("(pid %d)", sleeper.Pid), "--force")
	if n := strings.Count(fmt.Sprint(err), "(pid "); n != 2 {
		t.Errorf("%d processes are named: %v", n, err)
	}

	check(t, xroce(t, pair.B, attach(t, pair.B))) // without the group, whose member keeps what it has
	if got := status(t, pair.B).Contexts; len(got) != 2 || got[0].PID != doomed.Pid || got[1].UID != memberUID {
		t.Fatalf("adopted %s", describe(got))
	}
	check(t, doomed.Kill())
	awaitContexts(t, pair.B, 1)
	check(t, toSleeper.count())
	if err := toDead.count(); !errors.Is(err, verbs.ErrRetryExceeded) {
		t.Errorf("an atomic on a dead process's memory: %v", err)
	}

	check(t, sleeper.Signal(syscall.SIGCONT))
	check(t, toSleeper.count())
	killAgent(t, pair.B)
	check(t, xroce(t, pair.B, "detach xr0 --force"))
	check(t, sleeper.Wait()) // it has found out that the device is gone
}

func TestContextOfARemovedDeviceIsNotResumed(t *testing.T) {
	t.Parallel()
	pair := attachHooks(t, "")
	old, _ := startServer(t, pair.B, xrocetest.Open(t, pair.A))
	check(t, old.Signal(syscall.SIGSTOP))
	killAgent(t, pair.B)
	check(t, xroce(t, pair.B, "detach xr0 --force"))
	check(t, xroce(t, pair.B, attach(t, pair.B)))
	xrocetest.Open(t, pair.B) // in the slot that the old context had
	check(t, old.Signal(syscall.SIGCONT))
	check(t, old.Wait())
	awaitContexts(t, pair.B, 1)
}

// deviceMap returns one of the maps of the host's XDP program.
func deviceMap(t *testing.T, host *testenv.Host, name string) *ebpf.Map {
	t.Helper()
	program := rig.Must(ebpf.NewProgramFromID(programID(t, host)))
	defer program.Close()
	ids, _ := rig.Must(program.Info()).MapIDs()
	for _, id := range ids {
		m := rig.Must(ebpf.NewMapFromID(id))
		if rig.Must(m.Info()).Name == name {
			t.Cleanup(func() { check(t, m.Close()) })
			return m
		}
		check(t, m.Close())
	}
	t.Fatalf("the program has no map %s", name)
	return nil
}

func TestAnotherLayoutIsRefused(t *testing.T) {
	t.Parallel()
	pair := attachHooks(t, "")
	e, _ := connect(t, xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B), patient)
	settings, program := deviceMap(t, pair.B, "xr_device"), programID(t, pair.B)
	words := make([]uint32, settings.ValueSize()/4)
	refused := func() {
		check(t, settings.Lookup(uint32(0), words))
		words[0] = uint32(maps.LayoutVersion + 1)
		check(t, settings.Put(uint32(0), words))
		err := xrocetest.Start(t, pair.B.Namespace, newerBuild(t), attachArgs(t, pair.B)...).Wait()
		wantWords(t, err, fmt.Sprintf("version %d, not %d", maps.LayoutVersion+1, maps.LayoutVersion), "xroce detach --force xr0")
		check(t, e.count())
		if now := programID(t, pair.B); now != program {
			t.Errorf("program %d became %d", program, now)
		}
	}
	refused()
	killAgent(t, pair.B) // so it was still there
	refused()
	wantWords(t, xroce(t, pair.B, "detach xr0"), "cannot tell who uses", "--force")
	check(t, xroce(t, pair.B, "detach --force xr0"))
	check(t, xroce(t, pair.B, attach(t, pair.B)))
}
