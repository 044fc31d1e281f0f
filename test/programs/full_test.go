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
