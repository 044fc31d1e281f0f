package transport_test

import (
	"fmt"
	"testing"

	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

func TestEveryPairingOfModes(t *testing.T) {
	modes := []loader.Mode{loader.Native, loader.TC, loader.Socket}
	for i, modeA := range modes {
		for _, modeB := range modes[i:] {
			t.Run(fmt.Sprint(modeA, ",", modeB), func(t *testing.T) {
				w := rig.OnPair(t, testenv.StartPair(t, testenv.Options{MTU: 1500}), modeA, modeB)
				wires(t, w, "RC", moveBothWaysAtEachSize)
			})
		}
	}
}

func moveBothWaysAtEachSize(c *rig.Case) {
	a, b := c.Connect(verbs.RC)
	for _, size := range []int{8, 1025, 60_000} {
		for _, op := range dataOps[verbs.RC] {
			move(c, a, b, op, size)
			move(c, b, a, op, size)
		}
	}
	for _, n := range []*rig.Node{c.A, c.B} {
		c.WantCount(n, "drop_bad_icrc", 0)
	}
}
