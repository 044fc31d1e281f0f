package noroot_test

import (
	"fmt"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
)

func TestAnotherUserHoldsThePort(t *testing.T) {
	t.Parallel()
	pair := testenv.StartPair(t, testenv.Options{})
	u, peer := nobody(t, pair.A), pair.B.IPv4.String()+":7007"
	nobody(t, pair.B).serve("7007")
	first := other(t, pair.A).serve("7007")

	u.serve("7007")
	u.fails(fmt.Sprintf("user .*%d.* holds UDP port 4791 on xr0", otherUID), program, "call", peer)
	requireMatch(t, fmt.Sprint("port +a program of user .*", otherUID), u.run(xroce, "status", "xr0"))
	u.fails("holds UDP port 4791", program, "member", "xr0", "239.1.2.3", "a")
	u.run(program, "open", "xr0")
	u.run(program, "call", "127.0.0.1:7007")
	u.run(program, "call", u.IPv4.String()+":7007")

	check(t, first.Kill())
	xrocetest.Eventually(t, "the port to be free", func() bool { return u.status("xr0").PortError == "" })
	nobody(t, pair.B).run(program, "call", u.IPv4.String()+":7007")
}

func TestOwnProgramHoldsThePort(t *testing.T) {
	u := nobody(t, startHost(t))
	holder := u.start(program, "squat", "udp", ":4791")
	holder.Await("holding")
	u.fails(fmt.Sprintf(`"program" \(pid %d\) of user nobody`, holder.Pid), program, "call", "192.0.2.2:7007")
}

// Inside a user namespace, other users look like nobody.
var mappings = []string{"", "--map-root-user", "--map-current-user"}

func forEachMapping(t *testing.T, test func(*testing.T, user)) {
	t.Parallel()
	for _, mapping := range mappings {
		t.Run(mapping, func(t *testing.T) {
			u := nobody(t, startHost(t))
			if mapping != "" {
				u = u.inUserNamespace(mapping)
			}
			test(t, u)
		})
	}
}

func onDemandAddress(u user) string { return fmt.Sprintf("@xroce/%d/%d/on-demand", u.Index, u.uid) }

func TestAnotherUserCannotReachAnAgent(t *testing.T) {
	forEachMapping(t, func(t *testing.T, u user) {
		u.start(program, "open", "xr0", "until removed").Await("verified")
		u.run(program, "open", "xr0")
		stranger := other(t, u.Host)
		stranger.fails("another user's", program, "greet", onDemandAddress(u))
		stranger.fails("no xroce agent", xroce, "status")
	})
}

func TestAnotherUserCannotPassForAnAgent(t *testing.T) {
	forEachMapping(t, func(t *testing.T, u user) {
		other(t, u.Host).start(program, "squat", "unix", onDemandAddress(u)).Await("holding")
		u.fails(fmt.Sprintf("held by process .* of user %d|outside this user namespace", otherUID), program, "open", "xr0")
	})
}

func TestAnotherUserCannotHideADevice(t *testing.T) {
	u := nobody(t, startHost(t))
	other(t, u.Host).start(program, "squat", "unix", fmt.Sprint("@xroce/", u.Index)).Await("holding")
	requireMatch(t, "verified on xr0", u.run(program, "open", ""))
}

func TestRootsAgentIsNoImpostorInAUserNamespace(t *testing.T) {
	host := startHost(t)
	xrocetest.Attach(t, host, agent.Config{Mode: loader.Native})
	u := nobody(t, host).inUserNamespace("--map-root-user")
	// This root has every capability, and so probes the kernel. The filter would kill it for that.
	doctor := xrocetest.Start(t, host.Namespace, "setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "unshare", "-r", xroce, "doctor", "xr0")
	_ = doctor.Wait() // the device is of no use here
	requireMatch(t, "agent of xr0 belongs to a user outside this user namespace", doctor.Stdout())
	u.fails("outside this user namespace", program, "open", "xr0")
	u.run(program, "open", "lo")
}

func TestAttachInSocketMode(t *testing.T) {
	u := nobody(t, startHost(t))
	u.fails("without attaching", xroce, "attach", "xr0")
	u.fails("leave out --group", xroce, "attach", "--mode", "socket", "--group", "0", "xr0")
	user := u.start(program, "open", "xr0", "until removed")
	user.Await("verified")
	u.fails(`in use by "program"`, xroce, "attach", "--mode", "socket", "xr0")
	check(t, user.Kill())
	xrocetest.Eventually(t, "the contexts to close", func() bool { return len(u.status("xr0").Contexts) == 0 })

	u.run(xroce, "attach", "--mode", "socket", "--cc", "none", "xr0")
	u.fails("already attached", xroce, "attach", "--mode", "socket", "xr0")
	requireMatch(t, "^xr0$", u.run(program, "devices"))
	u.run(program, "open", "")
	if s := u.status("xr0"); s.Mode != "socket" || s.OnDemand || s.Congestion != "none" || s.PortError != "" {
		t.Errorf("the status is %+v", s)
	}
	u.run(xroce, "attach", "lo")
	u.run(xroce, "detach", "lo")
	u.run(xroce, "detach", "xr0")
	xrocetest.Eventually(t, "the agents and their supervisors to go", func() bool { return len(processes(t, u.Host)) == 0 })
}

func TestHookDoesNotTakeAProgramsPackets(t *testing.T) {
	u := nobody(t, startHost(t))
	user := u.start(program, "open", "xr0", "until removed")
	user.Await("verified")
	refused := xrocetest.Start(t, u.Namespace, xroce, "attach", "xr0")
	if refused.Wait() == nil {
		t.Fatal("root attached under a program that uses sockets")
	}
	requireMatch(t, fmt.Sprintf(`in use by "program" \(pid %d\)`, user.Pid), refused.Stderr())
	check(t, user.Kill())
	xrocetest.Eventually(t, "the contexts to close", func() bool { return len(u.status("xr0").Contexts) == 0 })
	xrocetest.Attach(t, u.Host, agent.Config{Mode: loader.Native})
	u.fails("only root may use", program, "open", "xr0")
}
