package firewall_test

import (
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// A is on sockets, and so sends trains, which B's hook must pass to the kernel whole.
func TestSocketsAndTheirTrains(t *testing.T) {
	t.Parallel()
	w := rig.OnPair(t, testenv.StartPair(t, testenv.Options{}), loader.Socket, loader.TC)
	eachVersion(t, w, "an open port", func(c *rig.Case) {
		c.Attr.Timeout = 0
		a, b := c.Connect(verbs.RC)
		setRules(c, c.A, strict)
		setRules(c, c.B, strict)
		from, to := c.Connect(verbs.UD)
		datagrams(c, from, to, verbs.Destination{})
		if checked := c.Counted(c.B, "firewall_checked"); checked < 2 {
			c.Errorf("%d packets were put to the firewall, and no train", checked)
		}
		setRules(c, c.B, strict)
		pattern.Seed(1).Fill(a.MR.Bytes())
		a.Do(verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(0, c.Size), Remote: b.At(0)})
		c.Holds(b.MR.Bytes(), 1)
		wantNoDrops(c)
	})
	w.Once(t, "a closed port", func(c *rig.Case) {
		impatient(c)
		a, b := c.Connect(verbs.RC)
		setRules(c, c.A, onHook("output", "udp dport 4791 drop"))
		wantClosed(c, a, b)
		wantNamed(c, c.A.Host, "outbound by `udp dport 4791 drop`")
		setRules(c, c.A, onHook("input", "udp dport 4791 drop"))
		a, b = c.Connect(verbs.RC)
		wantClosed(c, b, a)
	})
}
