package programs

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

// Matches of nftables for RoCE packets, whose opcode follows the UDP header.
const (
	vendorOpcode = "@th,64,8 >= 0xc0"
	emptyWrite   = "@th,64,8 0x0a udp length 40"
	// The management class is the MAD's second byte, and the method its fourth.
	greetingAnswer = "@th,64,8 0x64 @th,232,8 0x30 @th,248,8 0x81"
)

// countOn returns a count of the RoCE packets that cross a bridge from now on, and match.
func countOn(t *testing.T, bridge *testenv.Bridge, match string) func() int {
	lastPort++
	table := fmt.Sprint("bridge count", lastPort)
	xrocetest.Run(t, bridge.Switch, "nft", fmt.Sprintf(
		"add table %s; add chain %[1]s c { type filter hook forward priority -300; }; add rule %[1]s c udp dport 4791 %s counter", table, match))
	return func() int {
		listed := regexp.MustCompile(`packets (\d+)`).FindStringSubmatch(xrocetest.Run(t, bridge.Switch, "nft", "list table "+table))
		packets, err := strconv.Atoi(listed[1])
		if err != nil {
			t.Fatal(err)
		}
		return packets
	}
}

func TestStockProgramsFindTheirExtensions(t *testing.T) {
	bridge := testenv.StartBridge(t, 2, testenv.Options{MTU: 1500})
	var nodes [2]node
	for i, host := range bridge.Hosts {
		nodes[i] = node{host, xrocetest.Attach(t, host, xrocetest.Config(t, host))}
	}
	if err := bridge.SetLoss(0.01); err != nil {
		t.Fatal(err)
	}
	for _, flags := range []string{"", "--standard", "--paths 4"} {
		t.Run(flags, func(t *testing.T) {
			e, vendor := perftest("write_bw", "-n 300", "65536").fill(nodes[1].IPv4), countOn(t, bridge, vendorOpcode)
			kept := nodes[1].count(t, "early_kept")
			server := nodes[1].serve(t, e.server)
			client := xrocetest.Start(t, nodes[0].Namespace, xroce, strings.Fields("run "+flags+" -- "+e.client)...)
			for _, p := range []*xrocetest.Process{client, server} {
				if err := p.Wait(); err != nil {
					t.Fatal(err)
				}
			}
			kept = nodes[1].count(t, "early_kept") - kept
			if standard := flags == "--standard"; standard != (kept == 0) || standard != (vendor() == 0) {
				t.Errorf("%d packets were kept behind a hole, and %d had a vendor's opcode", kept, vendor())
			}
		})
	}
}

// standardThroughout has Soft-RoCE refuse a greeting, and get nothing but the standard's packets even with loss.
func (s softRoCE) standardThroughout(t *testing.T) {
	vendor, empty, refusals := countOn(t, s.bridge, vendorOpcode), countOn(t, s.bridge, emptyWrite), countOn(t, s.bridge, greetingAnswer)
	s.exchange(t, perftest("write_bw", "-u 18 -s 64 -n 300 GID", "64"))
	if err := s.bridge.SetLoss(0.01); err != nil {
		t.Fatal(err)
	}
	s.exchange(t, perftest("write_bw", "-n 20 -m 1024 GID", "65536"))
	if vendor() != 0 || empty() != 0 || refusals() == 0 {
		t.Errorf("%d packets had a vendor's opcode, %d were empty WRITEs, and %d refused a greeting", vendor(), empty(), refusals())
	}
}
