package safety_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/cgroup"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

const (
	cgroupLimitMiB = 128
	// fillerVariable has the test program take device memory until it is refused.
	// Its value is a file with which to fill the page cache first, or "-".
	fillerVariable = "XROCE_SAFETY_FILLER"
)

func init() {
	if cache := os.Getenv(fillerVariable); cache != "" {
		mib, err := fill(cache)
		fmt.Println(mib, errors.Is(err, unix.ENOMEM), err)
		unix.Exit(0)
	}
}

// fill asks from two contexts at once, which must not both be given the last room.
func fill(cache string) (mib int, err error) {
	if cache != "-" {
		if err := fillPageCache(cache); err != nil {
			return 0, err
		}
	}
	var pds [2]*verbs.PD
	for i := range pds {
		device, err := verbs.Open("", verbs.Options{})
		if err != nil {
			return 0, err
		}
		pds[i] = rig.Must(device.NewPD())
	}
	var taken [len(pds)]int
	var errs [len(pds)]error
	var filling sync.WaitGroup
	for i, pd := range pds {
		filling.Go(func() {
			for ; taken[i] < 512; taken[i] += 4 {
				var mr *verbs.MR
				if mr, errs[i] = pd.Alloc(4<<20, allRights); errs[i] != nil {
					return
				}
				clear(mr.Bytes())
			}
		})
	}
	filling.Wait()
	return taken[0] + taken[1], errors.Join(errs[:]...)
}

// fillPageCache reads a hole, which leaves clean pages.
func fillPageCache(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	defer file.Close()
	for buffer := make([]byte, 1<<20); err == nil; {
		_, err = file.Read(buffer)
	}
	return nil
}

// limitedCgroup makes a cgroup with a limit, and returns it and a child with none.
func limitedCgroup(t *testing.T) (limited, child string) {
	hierarchy := rig.Must(cgroup.Open())
	t.Cleanup(func() { check(t, hierarchy.Close()) })
	// Other processes use the path too.
	parent := strings.Replace(rig.Must(hierarchy.Of(os.Getpid())).Path(""), "self", fmt.Sprint(os.Getpid()), 1)
	// Under v2, only a cgroup with no processes can have children with limits.
	if own := rig.Must(hierarchy.Of(os.Getpid())); own.String() != "/" && exists(parent+"/cgroup.controllers") {
		parent = filepath.Dir(parent)
	}
	if control := parent + "/cgroup.subtree_control"; exists(control) {
		if err := os.WriteFile(control, []byte("+memory"), 0); err != nil {
			t.Fatalf("cannot enable the memory controller: %v; run the tests in a child of a cgroup that has it, and no process of its own", err)
		}
	}
	limited = filepath.Join(parent, "xroce-test-"+rand.Text())
	check(t, os.Mkdir(limited, 0o755))
	child = filepath.Join(limited, "child")
	t.Cleanup(func() {
		xrocetest.Eventually(t, "the cgroup to empty", func() bool {
			_ = os.Remove(child)
			return os.Remove(limited) == nil
		})
	})
	file := limited + "/memory.max"
	if !exists(file) {
		file = limited + "/memory.limit_in_bytes"
	}
	check(t, os.WriteFile(file, fmt.Append(nil, cgroupLimitMiB<<20), 0))
	check(t, os.Mkdir(child, 0o755))
	return limited, child
}

// cacheVariable names the cacheFile of a guest, which has no disk of its own.
const cacheVariable = "XROCE_TEST_CACHE_FILE"

// cacheFile returns a file whose pages the kernel can reclaim, unlike those of a tmpfs.
func cacheFile(t *testing.T) string {
	if path := os.Getenv(cacheVariable); path != "" {
		return path
	}
	for _, dir := range []string{os.TempDir(), "/var/tmp", "."} {
		var stat unix.Statfs_t
		if unix.Statfs(dir, &stat) != nil || stat.Type == unix.TMPFS_MAGIC {
			continue
		}
		if file, err := os.CreateTemp(dir, "xroce-cache-"); err == nil {
			t.Cleanup(func() { check(t, os.Remove(file.Name())) })
			check(t, errors.Join(file.Truncate(cgroupLimitMiB<<20), file.Close()))
			return file.Name()
		}
	}
	t.Fatal("there is no disk to fill the page cache from; set TMPDIR to a directory on one")
	return ""
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// commandIn returns a command that runs on a host, and in a cgroup.
func commandIn(t *testing.T, host *testenv.Host, group string, command ...string) *exec.Cmd {
	args := append([]string{"-c", `echo 0 >"$0/cgroup.procs" && exec "$@"`, group}, command...)
	return host.Command(t.Context(), "sh", args...)
}

func wantRefusal(t *testing.T, host *testenv.Host, group, cache string, leastMiB int) {
	t.Helper()
	out, err := commandIn(t, host, group, "env", fillerVariable+"="+cache, rig.Must(os.Executable())).CombinedOutput()
	if err != nil {
		t.Fatalf("the program ended with %v: %s", err, out)
	}
	var mib int
	var noMemory bool
	_, _ = fmt.Sscan(string(out), &mib, &noMemory)
	t.Logf("%s", out)
	if !noMemory || !bytes.Contains(out, []byte("limit of 128 MiB")) || mib < leastMiB || mib > cgroupLimitMiB {
		t.Errorf("want ENOMEM after %d to %d MiB", leastMiB, cgroupLimitMiB)
	}
}

func TestProgramStaysWithinItsCgroup(t *testing.T) {
	t.Parallel()
	const least = 16
	t.Run("its own limit, and an agent in this process", func(t *testing.T) {
		limited, _ := limitedCgroup(t)
		host := testenv.StartPair(t, testenv.Options{}).A
		xrocetest.Attach(t, host, agent.Config{})
		wantRefusal(t, host, limited, "-", least)
	})
	t.Run("an ancestor's limit, full of page cache, and a restarted agent", func(t *testing.T) {
		_, child := limitedCgroup(t)
		host := testenv.StartPair(t, testenv.Options{}).A
		check(t, xroce(t, host, "attach xr0"))
		xrocetest.Kill(t, status(t, host).AgentPID)
		xrocetest.Eventually(t, "the restart", func() bool { return xroce(t, host, "status") == nil })
		wantRefusal(t, host, child, cacheFile(t), least)
	})
	t.Run("a limit shared with the agent", func(t *testing.T) {
		limited, _ := limitedCgroup(t)
		host := testenv.StartPair(t, testenv.Options{}).A
		check(t, commandIn(t, host, limited, xrocetest.Binary(t), "attach", "xr0").Run())
		agent := status(t, host).AgentPID
		wantRefusal(t, host, limited, "-", 0)
		if status(t, host).AgentPID != agent {
			t.Error("the agent was killed")
		}
	})
}
