package testenv_test

import (
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/testenv"
)

const privateVariable = "TESTENV_TEST_PRIVATE_RUN"

func TestLastingNetwork(t *testing.T) {
	// The test goes on in a process with a /run of its own, so that it neither
	// meets the machine's names nor leaves any.
	if os.Getenv(privateVariable) == "" {
		self, err := os.Executable()
		must(t, err)
		child := testenv.StartPair(t, testenv.Options{}).A.Command(t.Context(), self, "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), privateVariable+"=1")
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	must(t, unix.Mount("tmpfs", "/run", "tmpfs", 0, ""))

	for _, count := range []int{2, 3} {
		opts := testenv.Options{MTU: 1500, Queues: 2}
		first, err := testenv.Up(count, opts)
		must(t, err)
		again, err := testenv.Up(count, opts)
		must(t, err)
		last := again[count-1]
		if last.MAC.String() != first[count-1].MAC.String() {
			t.Error("a second Up replaced the network")
		}
		output, err := exec.CommandContext(t.Context(), "ip", "-n", last.Name, "-br", "address", "show", last.Interface).CombinedOutput()
		if err != nil || !strings.Contains(string(output), " UP ") || !strings.Contains(string(output), last.IPv4.String()+"/24") {
			t.Errorf("ip shows %q, %v", output, err)
		}

		_, otherCount := testenv.Up(count+1, opts)
		_, otherOptions := testenv.Up(count, testenv.Options{})
		if !errors.Is(otherCount, testenv.ErrDifferent) || !errors.Is(otherOptions, testenv.ErrDifferent) {
			t.Errorf("asking for other networks gave %v and %v", otherCount, otherOptions)
		}

		for _, want := range []bool{true, false} {
			if found, err := testenv.Down(); found != want || err != nil {
				t.Errorf("Down gave %t, %v; want %t", found, err, want)
			}
		}
		if left, err := os.ReadDir("/run/netns"); len(left) > 0 || err != nil {
			t.Errorf("left behind: %v, %v", left, err)
		}
	}
}
