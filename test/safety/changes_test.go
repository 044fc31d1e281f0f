package safety_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// hasty is a timeout for work that is meant to fail.
const hasty = time.Millisecond

func TestLinkGoesDownAndUp(t *testing.T) {
	t.Parallel()
	pair := attachProcesses(t)
	a, b := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)
	waits, _ := connect(t, b, a, time.Second)
	givesUp, _ := connect(t, b, a, hasty)
	check(t, waits.count())

	xrocetest.IP(t, pair.B.Namespace, "link set xr0 down")
	for _, device := range []*verbs.Device{a, b} {
		if awaitEvent(t, device, verbs.EventPortDown); device.Port().Up {
			t.Error("the port is still up")
		}
	}
	tr := startTraffic(t, waits.count)
	if err := givesUp.count(); !errors.Is(err, verbs.ErrRetryExceeded) {
		t.Errorf("work on a link that is down: %v", err)
	}

	xrocetest.IP(t, pair.B.Namespace, "link set xr0 up")
	awaitEvent(t, a, verbs.EventPortUp)
	awaitEvent(t, b, verbs.EventPortUp)
	tr.flows(t)
	xrocetest.Connect(t, a, pair.A.IPv4, b, pair.B.IPv4)
}

func TestMTUChanges(t *testing.T) {
	t.Parallel()
	pair := attachProcesses(t)
	a, b := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)
	setMTU := func(link int, path verbs.MTU) {
		for _, host := range pair.Hosts {
			xrocetest.IP(t, host.Namespace, fmt.Sprint("link set xr0 mtu ", link))
		}
		xrocetest.Eventually(t, "the ports to follow", func() bool { return a.Port().MTU == path && b.Port().MTU == path })
	}
	wide, _ := connect(t, a, b, 0)
	setMTU(1500, 1024)
	check(t, wide.count()) // what still fits goes through
	narrow, _ := xrocetest.Connect(t, a, pair.A.IPv4, b, pair.B.IPv4)
	if err := wide.do(verbs.SendWR{Op: verbs.Write, Local: wide.mr.Slice(0, 4096), Remote: wide.peer.At(4096)}); !errors.Is(err, verbs.ErrRetryExceeded) {
		t.Errorf("a packet longer than the link's MTU: %v", err)
	}
	setMTU(9000, 4096)
	check(t, narrow.Transfer())
	xrocetest.Connect(t, a, pair.A.IPv4, b, pair.B.IPv4)
}

// wantRemoval requires that work under way is flushed when remove has been called.
func wantRemoval(t *testing.T, device *verbs.Device, e *end, remove func()) {
	t.Helper()
	_, err := e.PostRecv(verbs.RecvWR{Local: e.mr.Slice(0, 8)})
	check(t, err)
	remove()
	if _, err := e.next(); !errors.Is(err, verbs.ErrFlushed) {
		t.Errorf("a posted receive ended with %v", err)
	}
	awaitEvent(t, device, verbs.EventDeviceRemoved)
	if _, err := e.PD().Alloc(64<<20, allRights); err == nil {
		t.Error("a removed device has grown")
	}
	check(t, device.Close())
}

func TestInterfaceIsDeleted(t *testing.T) {
	t.Parallel()
	for name, agentLives := range map[string]bool{"under an agent": true, "with no agent": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			mode := xrocetest.Mode
			if !agentLives { // only a hook outlives its agent
				mode = xrocetest.HookMode
			}
			pair := attachBoth(t, mode, "")
			a, b := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)
			_, e := connect(t, a, b, patient)
			agent := status(t, pair.B).AgentPID
			if !agentLives {
				killAgent(t, pair.B)
			}
			wantRemoval(t, b, e, func() { xrocetest.IP(t, pair.B.Namespace, "link delete xr0") })
			awaitExit(t, agent)
		})
	}
}

func TestNamespaceIsDeleted(t *testing.T) {
	t.Parallel()
	host := testenv.StartPair(t, testenv.Options{}).A
	name := fmt.Sprint("xroce-safety-", os.Getpid())
	holder := xrocetest.Start(t, host.Namespace, "sh", "-c", "echo inside; exec sleep 60")
	holder.Await("inside")
	check(t, exec.CommandContext(t.Context(), "ip", "netns", "attach", name, fmt.Sprint(holder.Pid)).Run())
	unname := func() { _ = exec.Command("ip", "netns", "delete", name).Run() }
	t.Cleanup(unname)

	agent := xrocetest.Start(t, host.Namespace, xrocetest.Binary(t), "attach", "xr0", "--foreground")
	agent.Await("attached")
	device := xrocetest.Open(t, host)
	e, _ := connect(t, device, device, patient)
	wantRemoval(t, device, e, unname)
	wantWords(t, agent.Wait(), name, "was deleted")
}
