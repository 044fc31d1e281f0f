//go:build full

package transport_test

import (
	"testing"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

func TestLargestMessage(t *testing.T) {
	onBothProviders(t, sharedTest{"2GiB", testLargestMessage, rig.Veth, []string{"device"}})
}

func testLargestMessage(t *testing.T, w *rig.World) {
	for name, ordinary := range map[string]bool{"device": false, "ordinary": true} {
		w.Once(t, name, func(c *rig.Case) {
			c.Ordinary, c.Size, c.Attr.MTU = ordinary, verbs.MaxMessage+4096, wire.MaxMTU
			a, b := c.Connect(verbs.RC)
			for _, op := range []verbs.Op{verbs.Send, verbs.WriteImm, verbs.Read} {
				move(c, a, b, op, verbs.MaxMessage)
			}
		})
	}
}
