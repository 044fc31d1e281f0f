package cm_test

import (
	"context"
	"net"
	"os"
	"slices"
	"syscall"
	"testing"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

const programVariable = "XROCE_TEST_CM_PROGRAM"

// programs run in a process of their own.
var programs = map[string]struct {
	main   func()
	output string
}{
	"stream":  {ExampleHost_DialStream, "hello over RDMA\n"},
	"dial":    {ExampleHost_Dial, "hello\n"},
	"channel": {ExampleChannel, "rejected: connection refused: nothing listens on that port\n"},
}

func TestMain(m *testing.M) {
	switch name := os.Getenv(programVariable); name {
	case "":
		m.Run()
	case "victim":
		victim(os.Args[1])
	default:
		programs[name].main()
	}
}

// victim holds a port and a stream until it is killed.
func victim(address string) {
	host := orExit(cm.Open())
	orExit(host.Listen(":7000"))
	stream := orExit(host.DialStream(context.Background(), address))
	orExit(stream.Write([]byte("x")))
	orExit(stream.Read(make([]byte, 1)))
}

func (s *side) start(t *testing.T, program, argument string) *xrocetest.Process {
	t.Helper()
	return xrocetest.Start(t, s.net.Namespace, "env", programVariable+"="+program, must(os.Executable())(t), argument)
}

func TestExamples(t *testing.T) {
	a, _ := startSides(t)
	for name, program := range programs {
		process := a.start(t, name, "")
		check(t, process.Wait())
		if got := process.Stdout(); got != program.output {
			t.Errorf("%s printed %q, want %q", name, got, program.output)
		}
	}
}

// startVictim returns once the victim has connected from a to the listener on b.
func startVictim(t *testing.T, a *side, l *cm.StreamListener) (*xrocetest.Process, net.Conn) {
	t.Helper()
	defer context.AfterFunc(patiently(t), func() { _ = l.Close() })()
	process := a.start(t, "victim", l.Addr().String())
	conn := must(l.Accept())(t)
	must(conn.Read(make([]byte, 1)))(t)
	return process, conn
}

func TestKilledClient(t *testing.T) {
	a, b := startSides(t)
	l := must(b.ListenStream(b.at(7471).String()))(t)
	for range 3 {
		process, conn := startVictim(t, a, l)
		_, err := a.Listen(":7000")
		wantError(t, err, syscall.EADDRINUSE)
		check(t, process.Kill())
		_, err = conn.Read(make([]byte, 1))
		wantError(t, err, syscall.ECONNRESET)
		check(t, conn.Close())
	}
}

func TestQPOfAnotherContext(t *testing.T) {
	a, b := startSides(t)
	other, _ := startVictim(t, a, must(b.ListenStream(b.at(7471).String()))(t))
	contexts := a.agent.Status().Contexts
	slot := contexts[slices.IndexFunc(contexts, func(c protocol.ContextStatus) bool { return c.PID == other.Pid })].Slot
	channel := newChannel(t)
	for _, qpn := range []verbs.QPN{1, slot.QPN(2), (slot + 1).QPN(2)} {
		id := a.resolve(t, channel, verbs.RC, b.at(7471))
		check(t, id.Connect(&cm.Params{QPN: qpn}))
		if e := expect(t, channel, cm.EventConnectError); e.Status() != -int(syscall.EPERM) {
			t.Errorf("QP %#x gave %v", qpn, e.Err)
		}
	}
}
