// Package ruleset finds the netfilter rules that drop RoCE, in what nft and iptables-save
// list, so that they can be named. Only the kernel decides: a match that this package
// does not know may or may not hold.
package ruleset

import (
	"slices"
	"strconv"
	"strings"

	"github.com/xroce/xroce/internal/roce/wire"
)

// Likelihood is how sure it is that a rule drops RoCE.
type Likelihood int

const (
	// Possible is for a rule that is not about RoCE, such as one that bans an address.
	Possible Likelihood = iota
	// Likely is for a rule that names the port, or that drops all that nothing has accepted.
	Likely
	// Certain is for a rule that drops RoCE with every peer.
	Certain
)

// A Drop is a rule, or a chain's policy, that RoCE can meet.
type Drop struct {
	// Rule is as its tool lists it, and Place says where.
	Rule, Place string
	Outbound    bool
	Likelihood  Likelihood
}

// A match says whether a condition holds for the first RoCE packet of a flow.
type match int

const (
	never match = iota
	sometimes
	always
)

func matchIf(holds bool) match {
	if holds {
		return always
	}
	return never
}

func (m match) negatedIf(negate bool) match {
	if negate {
		return always - m
	}
	return m
}

type verdict int

const (
	next verdict = iota
	accept
	drop
	back
	jump
	goTo
)

type rule struct {
	text, place string
	match       match
	namesPort   bool
	verdict     verdict
	target      string
}

type chain struct {
	name string
	// hook is in lower case, and empty for a chain that is only jumped to.
	hook  string
	rules []rule
	// policy is nil unless it drops.
	policy *rule
}

type table struct {
	// onlyIPv6 is set if IPv4 still works, whatever the table drops.
	onlyIPv6 bool
	chains   []*chain
}

func (t *table) chain(name string) *chain {
	if i := slices.IndexFunc(t.chains, func(c *chain) bool { return c.name == name }); i >= 0 {
		return t.chains[i]
	}
	t.chains = append(t.chains, &chain{name: name})
	return t.chains[len(t.chains)-1]
}

func findDrops(tables []*table) (drops []Drop) {
	for _, t := range tables {
		for _, c := range t.chains {
			outbound := c.hook == "output" || c.hook == "postrouting" || c.hook == "egress"
			if !outbound && c.hook != "input" && c.hook != "prerouting" && c.hook != "ingress" {
				continue
			}
			w := walk{table: t, outbound: outbound, spared: t.onlyIPv6}
			if !w.through(c, rule{match: always}, 0) && c.policy != nil {
				w.meet(*c.policy)
			}
			drops = append(drops, w.drops...)
		}
	}
	return drops
}

// maxDepth is the kernel's limit on jumps.
const maxDepth = 16

// A walk follows a packet from one base chain.
type walk struct {
	table    *table
	outbound bool
	// spared is set once some packets may have been accepted, and opened if for their port.
	spared, opened bool
	drops          []Drop
}

// through follows a chain to which the rule from has led, and reports whether no packet returns.
func (w *walk) through(c *chain, from rule, depth int) (ends bool) {
	returned := false
	for _, r := range c.rules {
		if r.match == never || r.verdict == next {
			continue
		}
		takesAll := r.match == always
		r.match = min(r.match, from.match)
		r.namesPort = r.namesPort || from.namesPort
		switch r.verdict {
		case back:
			returned = true
			from.match = sometimes
		case jump, goTo:
			ended := depth < maxDepth && w.through(w.table.chain(r.target), r, depth+1)
			returned = returned || r.verdict == goTo && !ended
			takesAll = takesAll && (ended || r.verdict == goTo)
		default:
			w.meet(r)
		}
		if takesAll {
			return !returned
		}
	}
	return false
}

func (w *walk) meet(r rule) {
	if r.verdict == accept {
		w.spared = true
		w.opened = w.opened || r.namesPort
		return
	}
	found := Drop{Rule: r.text, Place: r.place, Outbound: w.outbound}
	switch {
	case r.match == always && !w.spared:
		found.Likelihood = Certain
	case r.namesPort || r.match == always && !w.opened:
		found.Likelihood = Likely
	}
	w.drops = append(w.drops, found)
}

// A condition judges one of the values that a rule compares a field with.
type condition func(value string) match

// anyOf judges values with commas between them.
func (c condition) anyOf(values string) (result match) {
	for value := range strings.SplitSeq(values, ",") {
		value = strings.Trim(value, `{}" `)
		if strings.HasPrefix(value, "@") { // a named set
			return sometimes
		}
		result = max(result, c(value))
	}
	return result
}

func isOneOf(names ...string) condition {
	return func(value string) match { return matchIf(slices.Contains(names, strings.ToLower(value))) }
}

var (
	isUDP   = isOneOf("udp", "17", "all")
	isNew   = isOneOf("new") // Both directions go to port 4791, so no packet is a reply.
	isLocal = isOneOf("local")
)

// isInterface allows for nft's wildcard, and iptables's.
func isInterface(name string) condition {
	return func(value string) match {
		prefix := strings.TrimRight(value, "*+")
		return matchIf(name == value || prefix != value && strings.HasPrefix(name, prefix))
	}
}

func inRange(port int) condition {
	return func(value string) match {
		low, high, isRange := strings.Cut(strings.ReplaceAll(value, ":", "-"), "-")
		if !isRange {
			high = low
		}
		first, firstErr := strconv.Atoi(low)
		last, lastErr := strconv.Atoi(high)
		if firstErr != nil || lastErr != nil {
			return sometimes
		}
		return matchIf(first <= port && port <= last)
	}
}

// lowestSourcePort starts the range that RoCE's source ports are from.
const lowestSourcePort = 0xc000

var (
	isRoCEPort   = inRange(wire.UDPPort)
	isSourcePort = inRange(lowestSourcePort)
)
