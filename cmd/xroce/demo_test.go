package main

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

func TestDemo(t *testing.T) {
	host := testenv.StartPair(t, testenv.Options{}).A
	links := xrocetest.Run(t, host.Namespace, "ip", "-o", "link")
	out := xrocetest.Run(t, host.Namespace, xrocetest.Binary(t), "demo")
	for pattern, count := range map[string]int{
		`native XDP mode`: 2, `verified +verified`: 7, `µs median`: 2, `Gbit/s`: 1, `placed_in_xdp +[1-9]`: 1, `are gone`: 1,
	} {
		if got := len(regexp.MustCompile(pattern).FindAllString(out, -1)); got != count {
			t.Errorf("%q is there %d times, not %d:\n%s", pattern, got, count, out)
		}
	}
	if after := xrocetest.Run(t, host.Namespace, "ip", "-o", "link"); strings.Count(after, "\n") != strings.Count(links, "\n") || strings.Contains(after, "xdp") {
		t.Errorf("the demo changed the interfaces around it:\n%s", after)
	}
}

func TestInterruptedDemo(t *testing.T) {
	demo := xrocetest.Start(t, testenv.StartPair(t, testenv.Options{}).A.Namespace, xrocetest.Binary(t), "demo")
	demo.Await("native XDP mode")
	if err := demo.Signal(os.Interrupt); err != nil {
		t.Fatal(err)
	}
	if err := demo.Wait(); err == nil || !strings.HasPrefix(err.Error(), "exit status 130") || demo.Stderr() != "xroce: the demo was interrupted\n" {
		t.Errorf("got %v", err)
	}
}
