package safety_test

import (
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
)

// attachContained starts an agent in a PID namespace of its own, where every
// program has the PID 0.
func attachContained(t *testing.T, host *testenv.Host) {
	t.Helper()
	xrocetest.Start(t, host.Namespace, "unshare", "--pid", "--kill-child", "--mount-proc",
		xrocetest.Binary(t), "attach", "xr0", "--foreground").Await("attached")
}

func TestAgentInAnotherPIDNamespace(t *testing.T) {
	t.Parallel()
	pair := attachHooks(t, "")
	server, e := startServer(t, pair.B, xrocetest.Open(t, pair.A))
	check(t, server.Signal(syscall.SIGSTOP))
	killAgent(t, pair.B)
	attachContained(t, pair.B)
	contexts := status(t, pair.B).Contexts
	if len(contexts) != 1 {
		t.Fatalf("adopted %s", describe(contexts))
	}
	check(t, server.Signal(syscall.SIGCONT))
	check(t, e.count())

	// A context that this agent has opened, for another process of the same user.
	startServer(t, pair.B, xrocetest.Open(t, pair.A))
	xrocetest.Open(t, pair.B)
	if err := xroce(t, pair.B, "detach xr0"); strings.Count(fmt.Sprint(err), "(pid 0)") != 3 {
		t.Errorf("three processes are in the way: %v", err)
	}
	var session *client.Session
	xrocetest.Do(t, pair.B.Namespace, func() (err error) {
		session, err = client.Dial("", protocol.CMSession)
		return err
	})
	defer session.Close()
	for i, c := range status(t, pair.B).Contexts {
		id := cmcore.Handle(2*i + 1)
		binding := cmcore.Binding{Space: mad.SpaceTCP, Addr: netip.AddrPortFrom(pair.B.IPv4, 0)}
		rig.Must(client.Call(session, protocol.CMCall, cmcore.Command{Op: cmcore.Bind, ID: id, Binding: binding}))
		result := rig.Must(client.Call(session, protocol.CMCall, cmcore.Command{
			Op: cmcore.Connect, ID: id, Local: pair.B.IPv4, Peer: netip.AddrPortFrom(pair.A.IPv4, 7471),
			Offer: mad.Offer{QPN: wire.QPN(int(c.Slot)*maps.MaxQPs + 5), Terms: mad.Terms{MTU: 1024}},
		}))
		refused := result.Err != nil && result.Err.Errno == syscall.EPERM
		if own := i == 2; refused == own {
			t.Errorf("connecting a QP of context %d: %v", i, result.Err)
		}
	}
}
