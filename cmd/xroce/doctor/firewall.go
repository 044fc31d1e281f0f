package doctor

import (
	"cmp"
	"fmt"
	"os/exec"
	"slices"
	"strings"

	"github.com/xroce/xroce/cmd/xroce/doctor/ruleset"
	"github.com/xroce/xroce/internal/firewall"
)

const openThePort = "accept UDP port 4791 ahead of that, in both directions: RoCE's answers also go to that port, so conntrack takes none for a reply"

// maxNamedRules is how many rules a finding lists.
const maxNamedRules = 3

func (s *subject) checkFirewall() Finding {
	var seen []string
	if n := s.device.Counters["drop_firewall"]; n > 0 {
		seen = append(seen, fmt.Sprintf("has dropped %d arriving packets", n))
	}
	if n := s.device.Counters["firewall_refusals"]; n > 0 {
		seen = append(seen, fmt.Sprintf("has refused a route %d times", n))
	}
	evidence := "the firewall " + strings.Join(seen, " and ")

	rules, err := firewall.ReadRules()
	switch {
	case err != nil && len(seen) > 0:
		return warn(evidence, "run `sudo xroce doctor "+s.name+"` to see by which rule")
	case err != nil:
		return ok("not checked: only root can read its rules")
	case !rules.Any():
		return ok("there are no rules")
	}
	drops, listed := findDrops(rules, s.name)
	if !listed {
		return warn("there are rules, and no tool to list them", "install nftables, or iptables for its legacy tables")
	}
	slices.SortStableFunc(drops, func(a, b ruleset.Drop) int { return cmp.Compare(b.Likelihood, a.Likelihood) })
	switch {
	case len(drops) > 0 && drops[0].Likelihood == ruleset.Certain:
		return fail("RoCE is dropped "+nameRules(drops), openThePort)
	case len(drops) > 0 && drops[0].Likelihood == ruleset.Likely:
		return warn("RoCE with some peers is dropped "+nameRules(drops), openThePort)
	case len(drops) > 0 && len(seen) > 0:
		return warn(evidence+", perhaps "+nameRules(drops), openThePort)
	case len(seen) > 0:
		return ok("no rule closes UDP port 4791 now, though %s; if that goes on, see rp_filter", evidence)
	}
	return ok("no rule closes UDP port 4791")
}

// nameRules names those that are as likely as the first.
func nameRules(drops []ruleset.Drop) string {
	var names []string
	for _, d := range drops[:min(len(drops), maxNamedRules)] {
		direction := "inbound"
		if d.Outbound {
			direction = "outbound"
		}
		if d.Likelihood == drops[0].Likelihood {
			names = append(names, fmt.Sprintf("%s by `%s` (%s)", direction, d.Rule, d.Place))
		}
	}
	return strings.Join(names, ", and ")
}

// findDrops asks each tool for its own rules, since nft cannot show all that iptables makes.
func findDrops(rules firewall.Rules, iface string) (drops []ruleset.Drop, listed bool) {
	var shown []string
	for _, tool := range []struct {
		name, nftFamily string
		wanted          bool
	}{
		{"iptables-nft", "ip", rules.NFTables},
		{"ip6tables-nft", "ip6", rules.NFTables},
		{"iptables-legacy", "", rules.Legacy},
		{"ip6tables-legacy", "", rules.Legacy},
	} {
		if !tool.wanted {
			continue
		}
		listing, err := list(tool.name + "-save")
		if err != nil {
			continue
		}
		found, tables := ruleset.InIPTables(tool.name, listing, iface)
		drops = append(drops, found...)
		listed = listed || len(tables) > 0
		for _, table := range tables {
			shown = append(shown, tool.nftFamily+" "+table)
		}
	}
	if listing, err := list("nft", "-a", "list", "ruleset"); err == nil && rules.NFTables {
		return append(drops, ruleset.InNFT(listing, iface, shown...)...), true
	}
	return drops, listed
}

// list also looks in /usr/sbin, which some users' PATH lacks.
func list(tool string, args ...string) (string, error) {
	if _, err := exec.LookPath(tool); err != nil {
		tool = "/usr/sbin/" + tool
	}
	out, err := exec.Command(tool, args...).Output()
	return string(out), err
}
