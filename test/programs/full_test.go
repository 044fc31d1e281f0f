//go:build full

package programs

import (
	"context"
	"fmt"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
)

func TestPerftestOptions(t *testing.T) {
	l, count := startLab(t), fmt.Sprint("-n ", rounds)
	for _, tool := range perftestTools {
		operation, measure, _ := strings.Cut(tool, "_")
		l.exchange(t, perftest(tool, count+" -R", `\d+`), perftest(tool, "-D 2", `\d+`))
		if operation != "atomic" { // which has one size
			// The tools time the CPU again for each size, which on busy cores takes a minute.
			all := perftest(tool, "-n 5 -a", "8388608")
			all.server, all.client = "nice -n -10 "+all.server, "nice -n -10 "+all.client
			l.exchange(t, all)
		}
		if measure == "bw" {
			l.exchange(t, perftest(tool, count+" -b", `\d+`), perftest(tool, count+" -q 16 -s 8", "8"))
		}
		// These stay within what the receiver can hold, since the tools hang on a loss.
		if operation == "write" || operation == "send" {
			l.exchange(t, perftest(tool, count+" -c UC -s 8192", "8192"))
		}
		if operation == "send" {
			l.exchange(t, perftest(tool, count+" -c UD -s 2048", "2048"), perftest(tool, count+" -e", `\d+`))
		}
	}
	l.exchange(t,
		perftest("send_bw", count+" --use-srq", "65536"),
		perftest("write_bw", "-n 64 -l 8 -Q 8", "65536"),
		perftest("write_bw", count+" -c XRC", "65536"),
	)
}

func TestFioVerbs(t *testing.T) { startLab(t).exchange(t, fio("read"), fio("send")) }

func TestOpenMPI(t *testing.T) {
	l, program := startLab(t), compile(t, "mpicc", "allreduce")
	remoteShell, err := filepath.Abs("testdata/enter-host")
	if err != nil {
		t.Fatal(err)
	}
	t.Setenv("HOST_NAMESPACE", l.server.Path())
	out := l.client.run(t, fmt.Sprintf("mpirun --allow-run-as-root --oversubscribe --bind-to none -np 4 --host %s:2,%s:2"+
		" --mca plm_rsh_agent %s --mca mpi_yield_when_idle 1 --mca btl self --mca pml ucx --mca pml_ucx_devices any"+
		" -x UCX_TLS=rc_verbs,ud_verbs,self %s run -- %s", l.client.IPv4, l.server.IPv4, remoteShell, xroce, program))
	requireMatch(t, "^4 ranks on 2 hosts, 0 wrong sums$", out)
	// Each host needs at least a megabyte of the other's.
	for _, n := range []node{l.client, l.server} {
		if got := n.count(t, "rx_bytes"); got < 1<<20 {
			t.Errorf("the device of %s received only %d bytes", n.IPv4, got)
		}
	}
}

func TestPerftestWithSoftRoCE(t *testing.T) {
	s := startSoftRoCE(t)
	for _, tool := range perftestTools {
		s.exchange(t, perftest(tool, "-u 18 -n 20 GID", `\d+`))
	}
}

func TestPyverbsBesideSoftRoCE(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), pyverbsPatience)
	defer cancel()
	g := guest.Boot(t, guest.Options{Bridge: testenv.StartBridge(t, 1, testenv.Options{}), CPUs: 2, MemoryMiB: 2048, Lifetime: pyverbsPatience})
	if _, err := g.Run(ctx, "testdata/run-pyverbs $SHARE/results --dev rxe0 --gid $GID4"); err != nil {
		t.Fatal(err)
	}
	theirs, ours := parsePyverbs(t, filepath.Join(g.Share, "results")), startLab(t).client.runPyverbs(t)
	outcomes := map[string]int{}
	for name, result := range theirs {
		outcomes[result.Outcome]++
		if result.Outcome == "pass" && ours[name].Outcome != "pass" {
			t.Errorf("%s passes on Soft-RoCE, and on xroce is a %s: %s", name, ours[name].Outcome, ours[name].Detail)
		}
		if result.Outcome == "fail" {
			t.Logf("%s fails on Soft-RoCE", name)
		}
	}
	t.Logf("on Soft-RoCE: %v", outcomes)
	if outcomes["pass"] < pyverbsPasses/2 {
		t.Error("too few cases passed on Soft-RoCE for the comparison to mean anything")
	}
}
