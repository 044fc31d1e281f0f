package programs

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
)

func TestDiscovery(t *testing.T) {
	n := startLab(t).client
	requireMatch(t, `(?s)CA 'xroce_xr0'.*State: Active.*Link layer: Ethernet`, n.run(t, "/usr/sbin/ibstat"))
	requireMatch(t, `(?s)default gid:\s+0000:0000:0000:0000:0000:ffff:.*4: ACTIVE`, n.run(t, "/usr/sbin/ibstatus"))

	t.Setenv("XROCE_VERBOSE", "")
	xrocetest.Run(t, n.Namespace, "ip", "link", "set", "xr0", "down")
	requireMatch(t, `^1: DOWN$`, n.run(t, "cat /sys/class/infiniband/xroce_xr0/ports/1/state"))
	for command, cause := range map[string]string{"ibv_devinfo": "xr0 is down", "unshare --net ibv_devices": "ip link set lo up"} {
		p := n.start(t, command)
		if err := p.Wait(); err != nil || strings.Count(p.Stderr(), cause) != 1 {
			t.Errorf("%s: %v and %q, want %q once", command, err, p.Stderr(), cause)
		}
	}
}

// TestCauses has programs fail in ways that only xroce can explain.
func TestCauses(t *testing.T) {
	l := startLab(t)
	t.Setenv("XROCE_VERBOSE", "")
	setuid := filepath.Join(t.TempDir(), "true")
	output(t, "install", "-m", "4755", "/bin/true", setuid)
	requireCause := func(p *xrocetest.Process, cause string) {
		t.Helper()
		_ = p.Wait() // most fail
		if strings.Count(p.Stderr(), "xroce: ") != 1 || !strings.Contains(p.Stderr(), cause) {
			t.Errorf("got %q, want %q once", p.Stderr(), cause)
		}
	}
	requireCause(l.client.start(t, setuid), "before `xroce run`")
	requireCause(l.client.start(t, compile(t, "cc", "static", "-static")), "its own copy")
	requireCause(l.client.start(t, "rping -c -a 198.51.100.1"), "198.51.100.1")

	xrocetest.IP(t, l.server.Namespace, "link set xr0 mtu 1500")
	xrocetest.Eventually(t, "the port to follow", func() bool {
		return strings.Contains(l.server.run(t, "ibv_devinfo"), "1024")
	})
	server := l.server.serve(t, "ibv_rc_pingpong -g 0 -m 4096")
	l.client.start(t, "ibv_rc_pingpong -g 0 -m 4096 "+l.server.IPv4.String())
	requireCause(server, "link MTU")
}
