package transport_test

import (
	"testing"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

func TestBundlesFallBack(t *testing.T) {
	w := rig.Simulated(t)
	for _, op := range []verbs.Op{verbs.Write, verbs.Read} {
		for name, extensions := range map[string]verbs.Extensions{"go-back-N": verbs.Bundles, "selective": verbs.AllExtensions} {
			w.Each(t, op.String()+"/"+name, func(c *rig.Case) {
				c.Size, c.Attr.Extensions = 1<<20, extensions
				a, b := c.Connect(verbs.RC)
				sender := map[verbs.Op]*rig.Node{verbs.Write: c.A, verbs.Read: c.B}[op]
				narrow, large := true, 0
				c.Tap(func(_ *rig.Node, p *wire.Packet) bool {
					if len(p.Payload) <= int(c.Attr.MTU) {
						return true
					}
					large++
					return !narrow
				})
				for messages := 0; c.Counted(sender, "bundle_fallbacks") == 0; messages++ {
					if messages == 8 {
						c.Fatalf("no fall-back after %d large frames were lost", large)
					}
					move(c, a, b, op, c.Size-64)
				}

				large = 0
				c.ResetCounts()
				move(c, a, b, op, c.Size-64)
				if c.WantCount(c.A, "retransmits", 0); large > 0 {
					c.Errorf("%d more large frames were sent", large)
				}

				narrow = false
				c.Net.Run(time.Minute)
				if move(c, a, b, op, c.Size-64); large == 0 {
					c.Error("large frames were never tried again")
				}
			})
		}
	}
}
