package ruleset

import (
	"fmt"
	"strings"
	"testing"
)

func describe(drops []Drop) string {
	var lines []string
	for _, d := range drops {
		lines = append(lines, fmt.Sprint([]string{"possible", "likely", "certain"}[d.Likelihood], ": ", d.Rule))
	}
	return strings.Join(lines, "; ")
}

func TestNFT(t *testing.T) {
	const usual = "ct state established,related accept\niif \"lo\" accept\ntcp dport 22 accept\nct state invalid drop\n"
	for _, c := range []struct{ policy, input, other, want string }{
		{"accept", "udp dport 4791 counter packets 0 bytes 0 drop", "", "certain: udp dport 4791 counter packets 0 bytes 0 drop"},
		{"accept", "udp dport { 53, 4000-5000 } reject", "", "certain: udp dport { 53, 4000-5000 } reject"},
		{"accept", "udp dport 53 drop\ntcp dport 4791 drop\nudp dport != 4791 drop\niifname \"wl*\" drop", "", ""},
		{"accept", "ip saddr 192.0.2.1 udp dport 4791 drop", "", "likely: ip saddr 192.0.2.1 udp dport 4791 drop"},
		{"accept", "ip saddr @banned drop", "", "possible: ip saddr @banned drop"},
		{"accept", "udp dport 4791 accept\nmeta l4proto udp drop", "", ""},
		{"drop", usual, "", "certain: policy drop"},
		{"drop", usual + "udp dport 4791 ct state new accept", "", ""},
		{"drop", usual + "ip saddr 192.0.2.0/24 udp dport 4791 accept", "", "possible: policy drop"},
		{"drop", "ip saddr 10.0.0.1 accept", "", "likely: policy drop"},
		{"drop", "iifname vmap { \"lo\" : accept, \"eth0\" : jump other }", "udp dport 4791 accept", ""},
		{"accept", "iifname \"eth*\" goto other\ndrop", "tcp dport 22 accept", ""},
		{"accept", "jump other\nlog prefix \"drop it\" reject with icmpx admin-prohibited", "udp dport 4791 return\ndrop",
			"certain: log prefix \"drop it\" reject with icmpx admin-prohibited"},
	} {
		listing := fmt.Sprintf("table inet t { # handle 1\nset banned {\ntype ipv4_addr\n}\nchain input { # handle 1\n"+
			"type filter hook input priority filter; policy %s;\n%s\n}\nchain other {\n%s\n}\n"+
			"chain forward {\ntype filter hook forward priority filter; policy drop;\n}\n}\n", c.policy, c.input, c.other)
		if got := describe(InNFT(listing, "eth0")); got != c.want {
			t.Errorf("%q with policy %s: got %q, want %q", c.input, c.policy, got, c.want)
		}
	}
}

func TestNFTOnAnInterface(t *testing.T) {
	for devices, want := range map[string]string{
		`device "eth1"`: "certain: policy drop", `devices = { eth0, eth1 }`: "certain: policy drop", `device "eth10"`: "",
	} {
		listing := "table netdev t { # handle 1\nchain c { # handle 1\ntype filter hook egress " + devices + " priority filter; policy drop;\n}\n}\n"
		if got := describe(InNFT(listing, "eth1")); got != want {
			t.Errorf("on %s: got %q, want %q", devices, got, want)
		}
	}
}

func TestIPTables(t *testing.T) {
	const notLocal = "-A INPUT -j other\n-A other -m addrtype --dst-type LOCAL -j RETURN\n-A other -j DROP\n"
	for _, c := range []struct{ tool, policy, rules, want string }{
		{"iptables", "ACCEPT", "-A INPUT -p udp -m udp --dport 4791 -j DROP", "certain: -A INPUT -p udp -m udp --dport 4791 -j DROP"},
		{"ip6tables", "ACCEPT", "-A INPUT -p udp -j DROP", "likely: -A INPUT -p udp -j DROP"},
		{"iptables", "ACCEPT", "-A INPUT ! -i eth+ -j DROP\n-A INPUT -p tcp -j DROP\n-A FORWARD -j DROP", ""},
		{"iptables", "ACCEPT", `-A INPUT -m comment --comment "-j ACCEPT" -j REJECT`, `certain: -A INPUT -m comment --comment "-j ACCEPT" -j REJECT`},
		{"iptables", "DROP", notLocal + "-A INPUT -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT\n-A INPUT -j LOG", "certain: -P INPUT DROP"},
		{"iptables", "DROP", notLocal + "-A INPUT -p udp -m multiport --dports 53,4700:4800 -j ACCEPT", ""},
	} {
		listing := fmt.Sprintf("*filter\n:INPUT %s [0:0]\n:FORWARD DROP [0:0]\n:other - [0:0]\n%s\nCOMMIT\n", c.policy, c.rules)
		if drops, _ := InIPTables(c.tool, listing, "eth0"); describe(drops) != c.want {
			t.Errorf("%q with policy %s: got %q, want %q", c.rules, c.policy, describe(drops), c.want)
		}
	}
}
