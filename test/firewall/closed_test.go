package firewall_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

func TestInboundRules(t *testing.T) {
	inEachHook(t, func(t *testing.T, mode loader.Mode) {
		w := rig.VethIn(t, mode)
		for name, rules := range map[string]string{
			"port":     onHook("input", "udp dport 4791 drop"),
			"stateful": onHook("prerouting", "policy drop; ct state established,related accept; meta l4proto icmpv6 accept"),
		} {
			eachVersion(t, w, name, func(c *rig.Case) {
				wantOpen(c)
				impatient(c)
				a, b := c.Connect(verbs.RC)
				setRules(c, c.B, rules)
				wantClosed(c, a, b)
				if c.Counted(c.B, "drop_firewall") == 0 {
					c.Error("no drop was counted")
				}
				setRules(c, c.B, strict)
				wantOpen(c)
			})
		}
		w.Once(t, "one address", func(c *rig.Case) {
			setRules(c, c.B, onHook("input", fmt.Sprint("ip saddr ", c.A.IPv4, " drop")))
			impatient(c)
			a, b := c.Connect(verbs.RC)
			wantClosed(c, a, b)
			c.IPv6 = true
			wantOpen(c)
		})
	})
}

func TestARuleTakesEffectUnasked(t *testing.T) {
	t.Parallel()
	rig.VethIn(t, loader.TC).Once(t, "on an open connection", func(c *rig.Case) {
		impatient(c)
		a, b := c.Connect(verbs.RC)
		xrocetest.Run(c.T, c.B.Host.Namespace, "nft", onHook("input", "udp dport 4791 drop"))
		c.Await("a drop", func() bool {
			if a.State() == verbs.Error { // It may have timed out on a busy machine.
				a, b = c.Connect(verbs.RC)
			}
			return !write(c, a, b, 0) && c.Counted(c.B, "drop_firewall") > 0
		})
	})
}

func eachVersion(t *testing.T, w *rig.World, name string, run func(*rig.Case)) {
	for _, version := range []int{4, 6} {
		w.Once(t, fmt.Sprint(name, ",IPv", version), func(c *rig.Case) {
			c.IPv6 = version == 6
			run(c)
		})
	}
}

// refused reports whether a node is told why it cannot send to another.
func refused(c *rig.Case, from, to *rig.Node) bool {
	ah, err := from.PD.NewAH(verbs.Path{Peer: c.Addr(to)})
	if err == nil {
		c.Check(ah.Close())
		return false
	}
	if !strings.Contains(err.Error(), "firewall drops UDP port 4791") {
		c.Fatal(err)
	}
	return true
}

func TestOutboundRules(t *testing.T) {
	inEachHook(t, func(t *testing.T, mode loader.Mode) {
		var w *rig.World
		for _, version := range []int{4, 6} {
			w = rig.VethIn(t, mode) // An earlier case's route may still be held, and would be counted too.
			w.Once(t, fmt.Sprint("a new peer,IPv", version), func(c *rig.Case) {
				c.IPv6 = version == 6
				setRules(c, c.A, onHook("output", "udp dport 4791 reject"))
				if !refused(c, c.A, c.B) {
					c.Fatal("a route was given")
				}
				c.WantCount(c.A, "firewall_refusals", 1)
				setRules(c, c.A, strict)
				wantOpen(c)
				c.WantCount(c.B, "drop_bad_length", 0)
			})
		}
		eachVersion(t, w, "requests and answers of open connections", func(c *rig.Case) {
			impatient(c)
			a, b := c.Connect(verbs.RC)
			serving, reader := c.Connect(verbs.RC)
			family := map[bool]string{false: "ip", true: "ip6"}[c.IPv6]
			setRules(c, c.A, onHook("postrouting", fmt.Sprint(family, " daddr ", c.Addr(c.B), " udp dport 4791 drop")))
			c.Await("the route to close", func() bool { return refused(c, c.A, c.B) })
			sent := func() int { return c.Counted(c.A, "tx_packets") }
			c.Await("the QP to hear", func() bool { return !write(c, a, b, 0) })
			before := sent()
			if succeeds(c, reader, verbs.SendWR{Op: verbs.Read, Local: reader.MR.Slice(0, 8), Remote: serving.At(0)}) || sent() != before {
				c.Error("a READ was answered through the firewall")
			}
			setRules(c, c.A, "")
			c.Await("the route to open", func() bool { return !refused(c, c.A, c.B) })
		})
	})
}

func TestIPTables(t *testing.T) {
	t.Parallel()
	w := rig.VethIn(t, loader.TC)
	for _, tool := range []string{"ip6tables-legacy", "iptables-nft"} {
		w.Once(t, tool, func(c *rig.Case) {
			c.IPv6 = strings.HasPrefix(tool, "ip6")
			rule := func(n *rig.Node, edit string) {
				change(c, n, tool, strings.Fields("-w "+edit+" -p udp --dport 4791 -j DROP")...)
			}
			rule(c.A, "-A OUTPUT")
			if !refused(c, c.A, c.B) {
				c.Error("a route was given")
			}
			wantNamed(c, c.A.Host, "outbound by `-A OUTPUT -p udp -m udp --dport 4791 -j DROP` ("+tool+" table filter)")
			rule(c.A, "-D OUTPUT")
			wantOpen(c)
			impatient(c)
			a, b := c.Connect(verbs.RC)
			rule(c.B, "-A INPUT")
			wantClosed(c, a, b)
			rule(c.B, "-D INPUT")
		})
	}
}

func wantNamed(c *rig.Case, host *testenv.Host, words string) {
	c.Helper()
	doctor := xrocetest.Start(c.T, host.Namespace, xrocetest.Binary(c.T), "doctor", host.Interface)
	_ = doctor.Wait() // It fails for some rules.
	if !strings.Contains(doctor.Stdout(), words) {
		c.Errorf("doctor does not say %q:\n%s", words, doctor.Stdout())
	}
}

func TestDoctorNamesTheRule(t *testing.T) {
	t.Parallel()
	rig.VethIn(t, loader.TC).Once(t, "nftables", func(c *rig.Case) {
		setRules(c, c.B, onHook("input", "udp dport 4791 drop"))
		wantNamed(c, c.B.Host, "fail  firewall    RoCE is dropped inbound by `udp dport 4791 drop` (nftables table inet one, chain c, handle 2)")
		setRules(c, c.B, strict)
		wantNamed(c, c.B.Host, "ok    firewall")

		// A rule that says nothing of RoCE is named once it has been seen to act.
		rule := fmt.Sprint("ip saddr ", c.A.IPv4, " drop")
		setRules(c, c.B, onHook("input", rule))
		impatient(c)
		a, b := c.Connect(verbs.RC)
		wantClosed(c, a, b)
		wantNamed(c, c.B.Host, "perhaps inbound by `"+rule+"`")
	})
}
