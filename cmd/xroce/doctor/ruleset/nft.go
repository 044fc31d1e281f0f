package ruleset

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

var (
	nftBaseChain  = regexp.MustCompile(`^type \S+ hook (\S+) .*policy (\w+);`)
	nftVerdictMap = regexp.MustCompile(`^(.*) vmap \{ (.*) \}`)
	// A word is also a quoted string, or a set.
	nftWord = regexp.MustCompile(`"[^"]*"|\{[^}]*\}|\S+`)
)

// InNFT returns the drops in the output of `nft -a list ruleset`, for an interface.
// It leaves out the tables with the given names, such as "ip filter".
func InNFT(listing, iface string, except ...string) []Drop {
	var tables []*table
	var t *table
	var c *chain
	var tableName string
	for line := range strings.Lines(listing) {
		text, handle, _ := strings.Cut(strings.TrimSpace(line), " # ")
		words := strings.Fields(text)
		switch {
		case len(words) == 4 && words[0] == "table":
			tableName = words[1] + " " + words[2]
			t = &table{onlyIPv6: words[1] == "ip6"}
			if words[1] != "bridge" && words[1] != "arp" && !slices.Contains(except, tableName) {
				tables = append(tables, t)
			}
		case len(words) == 3 && words[0] == "chain" && t != nil:
			c = t.chain(words[1])
		case text == "}":
			c = nil
		case c != nil:
			c.addNFT(text, handle, fmt.Sprintf("nftables table %s, chain %s", tableName, c.name), iface)
		}
	}
	return findDrops(tables)
}

func (c *chain) addNFT(text, handle, place, iface string) {
	if base := nftBaseChain.FindStringSubmatch(text); base != nil {
		if c.hook = base[1]; (c.hook == "ingress" || c.hook == "egress") && !slices.Contains(strings.FieldsFunc(text, isNFTSeparator), iface) {
			c.hook = ""
		}
		if base[2] == "drop" {
			c.policy = &rule{text: "policy drop", place: place, match: always, verdict: drop}
		}
		return
	}
	cases := []string{text}
	if parts := nftVerdictMap.FindStringSubmatch(text); parts != nil {
		cases = nil
		for entry := range strings.SplitSeq(parts[2], ", ") {
			cases = append(cases, parts[1]+" "+strings.Replace(entry, " : ", " ", 1))
		}
	}
	for _, one := range cases {
		r := parseNFT(nftWord.FindAllString(one, -1), iface)
		r.text, r.place = text, place+", "+handle
		c.rules = append(c.rules, r)
	}
}

func isNFTSeparator(r rune) bool { return strings.ContainsRune(` ",`, r) }

var nftVerdicts = map[string]verdict{"accept": accept, "drop": drop, "reject": drop, "return": back, "jump": jump, "goto": goTo}

// nftOtherProtocols start matches that no UDP packet meets.
var nftOtherProtocols = []string{"tcp", "icmp", "icmpv6", "igmp", "sctp", "dccp", "esp", "ah", "udplite"}

func parseNFT(words []string, iface string) rule {
	conditions := map[string]condition{
		"udp dport": isRoCEPort, "th dport": isRoCEPort, "udp sport": isSourcePort, "th sport": isSourcePort,
		"meta l4proto": isUDP, "ip protocol": isUDP, "ip6 nexthdr": isUDP,
		"ct state": isNew, "ct status": isOneOf(), "fib daddr type": isLocal,
		"iif": isInterface(iface), "iifname": isInterface(iface), "oif": isInterface(iface), "oifname": isInterface(iface),
	}
	r := rule{match: always}
	logging := false
	field := ""
	for i := 0; i < len(words); i++ {
		word := words[i]
		if v, ok := nftVerdicts[word]; ok {
			r.verdict = v
			r.target = words[min(i+1, len(words)-1)]
			break
		}
		field = strings.TrimSpace(field + " " + word)
		switch c := conditions[field]; {
		case c != nil && i+2 < len(words):
			negated := words[i+1] == "!="
			if i++; negated {
				i++
			}
			m := c.anyOf(words[i]).negatedIf(negated)
			r.match = min(r.match, m)
			r.namesPort = r.namesPort || strings.HasSuffix(field, "dport") && !negated
		case startsAny(conditions, field+" "):
			continue
		case slices.Contains(nftOtherProtocols, field):
			r.match = never
		case field == "counter" || field == "log":
			logging = true // Its arguments follow.
		case !logging:
			r.match = min(r.match, sometimes)
		}
		field = ""
	}
	return r
}

func startsAny(conditions map[string]condition, prefix string) bool {
	for field := range conditions {
		if strings.HasPrefix(field, prefix) {
			return true
		}
	}
	return false
}
