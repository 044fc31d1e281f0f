//go:build full

package safety_test

import (
	"errors"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

func TestConnectionsOutliveAChangeOfMode(t *testing.T) {
	t.Parallel()
	pair := testenv.StartPair(t, testenv.Options{})
	check(t, errors.Join(xroce(t, pair.A, "attach xr0"), xroce(t, pair.B, "attach xr0 --mode native")))
	inbound, outbound := xrocetest.Connect(t, xrocetest.Open(t, pair.A), pair.A.IPv4, xrocetest.Open(t, pair.B), pair.B.IPv4)
	tr := startTraffic(t, func() error { return errors.Join(inbound.Transfer(), outbound.Transfer()) })
	for _, mode := range []string{"tc", "generic", "native"} {
		killAgent(t, pair.B)
		check(t, xroce(t, pair.B, "attach xr0 --mode "+mode))
		tr.flows(t)
		shown := xrocetest.Run(t, pair.B.Namespace, "ip", "link", "show", "xr0")
		if atTC := mode == "tc"; status(t, pair.B).Mode != mode || strings.Contains(shown, "xdp") == atTC || strings.Contains(shown, "xroce-tc") != atTC {
			t.Errorf("in %s mode, the link is\n%s", mode, shown)
		}
	}
	check(t, tr.stop())
}
