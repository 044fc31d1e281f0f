// Package firewall_test shows that the host's netfilter rules decide, in every mode.
package firewall_test

import (
	"context"
	"testing"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

// strict is a stateful rule set that drops all else, but for what neighbour discovery needs.
const strict = `table inet strict {
	chain input {
		type filter hook input priority 0; policy drop
		ct state established,related accept
		meta l4proto { icmpv6, igmp } accept
		ct state invalid drop
		iifname "xr0*" udp dport 4791 ct state new accept
	}
	chain output {
		type filter hook output priority 0; policy drop
		meta l4proto { icmpv6, igmp } accept
		oifname "xr0*" udp dport 4791 accept
	}
}`

// onHook returns a table with one rule.
func onHook(hook, rule string) string {
	return "table inet one { chain c { type filter hook " + hook + " priority 0; " + rule + "; }; }"
}

var hooks = []loader.Mode{loader.Native, loader.TC}

func inEachHook(t *testing.T, run func(*testing.T, loader.Mode)) {
	t.Parallel()
	for _, mode := range hooks {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			run(t, mode)
		})
	}
}

// change runs a command on a node's host, and returns once the agent has seen its effect.
func change(c *rig.Case, n *rig.Node, program string, args ...string) {
	c.Helper()
	xrocetest.Run(c.T, n.Host.Namespace, program, args...)
	status(c, n)
}

func status(c *rig.Case, n *rig.Node) (s protocol.Status) {
	c.Helper()
	xrocetest.Do(c.T, n.Host.Namespace, func() (err error) {
		s, err = client.Ask(n.Host.Interface, protocol.GetStatus)
		return err
	})
	return s
}

func setRules(c *rig.Case, n *rig.Node, rules string) {
	c.Helper()
	change(c, n, "nft", "flush ruleset; "+rules)
}

// impatient makes the case's later QPs give up in a few milliseconds.
func impatient(c *rig.Case) { c.Attr.Timeout, c.Attr.Retries = 10, 1 }

// write fills a word of b's memory, and reports whether that was acknowledged.
func write(c *rig.Case, a, b *rig.End, at int) bool {
	c.Helper()
	a.Bytes(0, 8)[0] = 1
	return succeeds(c, a, verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(0, 8), Remote: b.At(at)})
}

func succeeds(c *rig.Case, a *rig.End, wr verbs.SendWR) bool {
	c.Helper()
	a.Post(wr)
	ctx, cancel := context.WithTimeout(c.Context(), xrocetest.Patience)
	defer cancel()
	var done [1]verbs.Completion
	_, err := a.SendCQ.Wait(ctx, done[:])
	c.Check(err)
	return done[0].Status == verbs.Success
}

// wantOpen requires that a new connection works, with no need of a timer.
func wantOpen(c *rig.Case) {
	c.Helper()
	defer func(attr verbs.Attr) { c.Attr = attr }(c.Attr)
	c.Attr.Timeout = 0
	a, b := c.Connect(verbs.RC)
	if !write(c, a, b, 0) || b.Bytes(0, 1)[0] != 1 {
		c.Fatal("a WRITE failed")
	}
}

// wantClosed requires that a WRITE fails, and does not land.
func wantClosed(c *rig.Case, a, b *rig.End) {
	c.Helper()
	if write(c, a, b, 64) {
		c.Error("a WRITE got through the firewall")
	}
	c.Untouched(b.Bytes(64, 8))
}
