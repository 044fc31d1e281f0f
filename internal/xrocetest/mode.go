package xrocetest

import (
	"cmp"
	"os"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
)

// modeVariable chooses the way in for a whole run: one value of --mode, or two
// with a comma between them, for a network's first host and for its others.
const modeVariable = "XROCE_TEST_MODE"

// Mode returns the mode that this run gives a host. It is Native by default.
// A test that is about one mode names that instead.
func Mode(tb testing.TB, host *testenv.Host) loader.Mode {
	tb.Helper()
	name, others, two := strings.Cut(cmp.Or(os.Getenv(modeVariable), loader.Native.String()), ",")
	if two && host.Number > 1 {
		name = others
	}
	mode, err := loader.ParseMode(name)
	if err != nil {
		tb.Fatalf("%s: %v", modeVariable, err)
	}
	return mode
}

// HookMode is Mode for a test that needs the responder to be in the kernel. It gives
// the veth's default, tc, in place of Socket.
func HookMode(tb testing.TB, host *testenv.Host) loader.Mode {
	tb.Helper()
	if mode := Mode(tb, host); mode != loader.Socket {
		return mode
	}
	return loader.TC
}

// Config returns an agent's defaults, in the host's Mode.
func Config(tb testing.TB, host *testenv.Host) agent.Config {
	tb.Helper()
	return agent.Config{Mode: Mode(tb, host)}
}

// AttachCommand returns the arguments of xroce that attach a host in a mode.
func AttachCommand(host *testenv.Host, mode loader.Mode) []string {
	return []string{"attach", host.Interface, "--mode", mode.String()}
}

// AttachPair attaches each end of a veth pair in its Mode.
func AttachPair(tb testing.TB, pair *testenv.Pair) (a, b *agent.Agent) {
	tb.Helper()
	return AttachPairIn(tb, pair, Mode(tb, pair.A), Mode(tb, pair.B))
}

// AttachPairIn attaches the ends of a veth pair in the given modes. If both are
// native, it returns once each has seen that the other takes its replies.
func AttachPairIn(tb testing.TB, pair *testenv.Pair, modeA, modeB loader.Mode) (a, b *agent.Agent) {
	tb.Helper()
	a = Attach(tb, pair.A, agent.Config{Mode: modeA})
	b = Attach(tb, pair.B, agent.Config{Mode: modeB})
	if modeA == loader.Native && modeB == loader.Native {
		Eventually(tb, "replies from XDP at both ends", func() bool { return a.Status().XDPReplies && b.Status().XDPReplies })
	}
	return a, b
}
