package programs

import (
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
	for command, cause := range map[string]string{"ibv_devinfo": "xr0 is down", "unshare --net ibv_devices": "xroce attach"} {
		p := n.start(t, command)
		if err := p.Wait(); err != nil || strings.Count(p.Stderr(), cause) != 1 {
			t.Errorf("%s: %v and %q, want %q once", command, err, p.Stderr(), cause)
		}
	}
}
