package firewall_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

// onEgress returns a table with one rule for what leaves an interface.
func onEgress(iface, rule string) string {
	return fmt.Sprintf("table netdev one { chain c { type filter hook egress device %q priority 0; %s; }; }", iface, rule)
}

// The egress hook lies beneath neighbour discovery, and drops as a full queue does.
func TestEgressRules(t *testing.T) {
	inEachHook(t, func(t *testing.T, mode loader.Mode) {
		w := rig.VethIn(t, mode)
		host := w.A.Host
		eachVersion(t, w, "a new neighbour", func(c *rig.Case) {
			setRules(c, c.A, onEgress(host.Interface, "udp dport 4791 drop"))
			xrocetest.IP(c.T, host.Namespace, "neighbour flush all")
			if !refused(c, c.A, c.B) {
				c.Fatal("a route was given")
			}
			wantNamed(c, host, "outbound by `udp dport 4791 drop` (nftables table netdev one")
			setRules(c, c.A, onEgress(host.Interface, "udp dport 53 drop"))
			wantOpen(c)
		})
		for name, rule := range map[string]string{"found again": "udp dport 4791 drop", "lost": "policy drop"} {
			eachVersion(t, w, "an open connection, whose neighbour is "+name, func(c *rig.Case) {
				impatient(c)
				a, b := c.Connect(verbs.RC)
				setRules(c, c.A, onEgress(host.Interface, rule))
				defer setRules(c, c.A, "")
				xrocetest.IP(c.T, host.Namespace, "neighbour flush all")
				change(c, c.A, "nft", "add table inet other")
				if !refused(c, c.A, c.B) {
					c.Fatal("a route was given")
				}
				c.Await("the QP to hear", func() bool { return !write(c, a, b, 0) })
			})
		}
		eachVersion(t, w, "a full queue is no verdict", func(c *rig.Case) {
			c.Connect(verbs.RC)
			tc := func(edit string) { xrocetest.Run(c.T, host.Namespace, "tc", strings.Fields(edit)...) }
			tc("qdisc add dev " + host.Interface + " root tbf rate 8bit burst 100 limit 1")
			defer tc("qdisc delete dev " + host.Interface + " root")
			setRules(c, c.A, onEgress(host.Interface, "udp dport 53 drop"))
			if refused(c, c.A, c.B) {
				c.Error("the route was closed")
			}
		})
	})
}
