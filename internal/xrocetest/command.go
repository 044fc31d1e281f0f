package xrocetest

import (
	"context"
	"strings"
	"testing"

	"github.com/xroce/xroce/testenv"
)

// Run runs a program inside a namespace, requires that it succeeds, and returns
// its standard output.
func Run(tb testing.TB, ns *testenv.Namespace, program string, args ...string) string {
	tb.Helper()
	ctx, cancel := context.WithTimeout(context.WithoutCancel(tb.Context()), Patience) // also during clean-up
	defer cancel()
	var problems strings.Builder
	cmd := ns.Command(ctx, program, args...)
	cmd.Stderr = &problems
	out, err := cmd.Output()
	if err != nil {
		tb.Fatalf("%s %s: %v\n%s%s", program, strings.Join(args, " "), err, out, &problems)
	}
	return string(out)
}

// IP runs each command, split at spaces, as arguments of ip(8) inside a namespace.
func IP(tb testing.TB, ns *testenv.Namespace, commands ...string) {
	tb.Helper()
	for _, command := range commands {
		Run(tb, ns, "ip", strings.Fields(command)...)
	}
}
