//go:build full

package safety_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/guest"
)

// The host may have either version. Mounting cgroup2 again would clear its options.
func TestCgroupV2InTheGuest(t *testing.T) {
	t.Parallel()
	cache := rig.Must(filepath.Abs(cacheFile(t)))
	g := guest.Boot(t, guest.Options{MemoryMiB: 1536})
	result, err := g.Run(t.Context(), fmt.Sprintf(`set -e
		modprobe veth
		mount -t cgroup2 -o nsdelegate none /sys/fs/cgroup
		echo +memory >/sys/fs/cgroup/cgroup.subtree_control
		%s='%s' XROCE_BINARY='%s' '%s' -test.v -test.run '^TestProgramStaysWithinItsCgroup$'
		grep cgroup2 /proc/mounts`, cacheVariable, cache, xrocetest.Binary(t), rig.Must(os.Executable())))
	check(t, err)
	if !strings.Contains(result.Stdout, "--- PASS") || !strings.Contains(result.Stdout, "nsdelegate") {
		t.Error(result.Stdout)
	}
}
