package simnet_test

import (
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

const childVariable = "SIMNET_TEST_UNPRIVILEGED"

// The test runs itself again, as nobody if it is root, and dies of any bpf system call.
func TestNeedsNoPrivilege(t *testing.T) {
	if os.Getenv(childVariable) != "" {
		forbidBPF(t)
		rig.Simulated(t).Each(t, "WRITE", write)
		return
	}
	child := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.run=^"+t.Name()+"$", "-test.v")
	child.Dir, child.Env = "/", []string{childVariable + "=1"}
	if os.Geteuid() == 0 {
		const nobody = 65534
		child.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: nobody, Gid: nobody}}
	}
	if output, err := child.CombinedOutput(); err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()+"/WRITE") {
		t.Fatalf("%v\n%s", err, output)
	}
}

func forbidBPF(t *testing.T) {
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_BPF, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_KILL_PROCESS},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		t.Fatal(err)
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	thread, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	if thread != 0 {
		t.Fatalf("install a seccomp filter in thread %d: %v", thread, errno)
	}
}

// write sends a message to the other host, and one to the sender's own.
func write(c *rig.Case) {
	const seed, length = pattern.Seed(1), 5000
	for _, to := range []*rig.Node{c.B, c.A} {
		a, b := c.NewEnd(c.A, verbs.QPConfig{Type: verbs.RC}), c.NewEnd(to, verbs.QPConfig{Type: verbs.RC})
		c.Join(a, b)
		seed.Fill(a.Bytes(0, length))
		a.Do(verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(0, length), Remote: b.At(0)})
		c.Holds(b.Bytes(0, length), seed)
	}
}
