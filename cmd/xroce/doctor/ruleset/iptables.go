package ruleset

import (
	"regexp"
	"strings"
)

var iptablesWord = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|\S+`)

// InIPTables returns the drops, for an interface, in what the -save command of a tool
// such as "iptables" or "ip6tables-legacy" prints. It also returns the tables' names.
func InIPTables(tool, listing, iface string) (drops []Drop, names []string) {
	var tables []*table
	var t *table
	var place string
	for line := range strings.Lines(listing) {
		line = strings.TrimSpace(line)
		words := iptablesWord.FindAllString(line, -1)
		switch {
		case strings.HasPrefix(line, "*"):
			t = &table{onlyIPv6: strings.HasPrefix(tool, "ip6")}
			tables = append(tables, t)
			names = append(names, line[1:])
			place = tool + " table " + line[1:]
		case t == nil || len(words) < 2:
		case line[0] == ':' && words[1] != "-":
			c := t.chain(words[0][1:])
			c.hook = strings.ToLower(c.name)
			if words[1] == "DROP" {
				c.policy = &rule{text: "-P " + c.name + " DROP", place: place, match: always, verdict: drop}
			}
		case words[0] == "-A":
			r := parseIPTables(words[2:], iface)
			r.text, r.place = line, place
			c := t.chain(words[1])
			c.rules = append(c.rules, r)
		}
	}
	return findDrops(tables), names
}

var iptablesVerdicts = map[string]verdict{"ACCEPT": accept, "DROP": drop, "REJECT": drop, "RETURN": back}

func parseIPTables(words []string, iface string) rule {
	conditions := map[string]condition{
		"--dport": isRoCEPort, "--dports": isRoCEPort, "--ports": isRoCEPort, "--sport": isSourcePort, "--sports": isSourcePort,
		"-p": isUDP, "--ctstate": isNew, "--state": isNew, "--dst-type": isLocal,
		"-i": isInterface(iface), "-o": isInterface(iface),
	}
	r := rule{match: always}
	for i := 0; i+1 < len(words); i++ {
		negated := i > 0 && words[i-1] == "!"
		switch option, value := words[i], words[i+1]; {
		case option == "-j" || option == "-g":
			// A target such as LOG is taken for a chain with no rules.
			r.verdict, r.target = jump, value
			if v, ok := iptablesVerdicts[value]; ok {
				r.verdict = v
			} else if option == "-g" {
				r.verdict = goTo
			}
			return r
		case conditions[option] != nil:
			r.match = min(r.match, conditions[option].anyOf(value).negatedIf(negated))
			r.namesPort = r.namesPort || !negated && (strings.HasPrefix(option, "--dport") || option == "--ports")
		case strings.HasPrefix(option, "-") && option != "-m" && option != "--comment":
			r.match = min(r.match, sometimes)
		}
	}
	return r
}
