// Package firewall asks the kernel's netfilter about RoCE, whose frames would otherwise
// bypass it in both directions. It interprets no rule: the verdicts are the kernel's own.
//
// Each type belongs to the network namespace of the thread that made it.
package firewall

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"

	"github.com/vishvananda/netlink/nl"
	"github.com/vishvananda/netns"
	"golang.org/x/sys/unix"
)

// Rules says which kinds of rule a namespace has. Two readings differ if nftables
// has changed between them.
type Rules struct {
	// NFTables includes what today's iptables makes.
	NFTables bool
	// Egress is set if one of its chains is on an interface's egress hook.
	Egress bool
	// Legacy is for iptables-legacy, whose changes nobody hears of.
	Legacy bool
	// generation differs after any change to nftables.
	generation uint32
}

// Any reports whether there can be a rule at all.
func (r Rules) Any() bool { return r.NFTables || r.Legacy }

// ReadRules looks at the calling thread's namespace. If it fails, it assumes every kind.
func ReadRules() (Rules, error) {
	rules, nftErr := readNFTables()
	ipv4, ipv4Err := hasLegacyTables("ip_tables_names")
	ipv6, ipv6Err := hasLegacyTables("ip6_tables_names")
	if err := errors.Join(nftErr, ipv4Err, ipv6Err); err != nil {
		return Rules{NFTables: true, Egress: true, Legacy: true}, fmt.Errorf("look for firewall rules: %w", err)
	}
	rules.Legacy = ipv4 || ipv6
	return rules, nil
}

func askNFTables(family uint8, message, flags int) ([][]byte, error) {
	request := nl.NewNetlinkRequest(unix.NFNL_SUBSYS_NFTABLES<<8|message, flags)
	request.AddData(&nl.Nfgenmsg{NfgenFamily: family, Version: unix.NFNETLINK_V0})
	return request.Execute(unix.NETLINK_NETFILTER, 0)
}

func readNFTables() (rules Rules, err error) {
	replies, err := askNFTables(unix.NFPROTO_UNSPEC, unix.NFT_MSG_GETGEN, 0)
	if errors.Is(err, unix.EPROTONOSUPPORT) || errors.Is(err, unix.EINVAL) { // The kernel is built without it.
		return rules, nil
	}
	if err != nil {
		return rules, err
	}
	for _, reply := range replies {
		attrs, _ := nl.ParseRouteAttrAsMap(reply[nl.SizeofNfgenmsg:])
		if id := attrs[unix.NFTA_GEN_ID].Value; len(id) == 4 {
			rules.generation = binary.BigEndian.Uint32(id)
		}
	}
	tables, tablesErr := askNFTables(unix.NFPROTO_UNSPEC, unix.NFT_MSG_GETTABLE, unix.NLM_F_DUMP)
	chains, chainsErr := askNFTables(unix.NFPROTO_NETDEV, unix.NFT_MSG_GETCHAIN, unix.NLM_F_DUMP)
	rules.NFTables, rules.Egress = len(tables) > 0, slices.ContainsFunc(chains, isOnEgress)
	if err = errors.Join(tablesErr, chainsErr); errors.Is(err, nl.ErrDumpInterrupted) {
		return rules, nil // The next reading has another generation.
	}
	return rules, err
}

func isOnEgress(chain []byte) bool {
	attrs, _ := nl.ParseRouteAttrAsMap(chain[nl.SizeofNfgenmsg:])
	hook, _ := nl.ParseRouteAttrAsMap(attrs[unix.NFTA_CHAIN_HOOK].Value) // nftables leaves out NLA_F_NESTED.
	number := hook[unix.NFTA_HOOK_HOOKNUM].Value
	return len(number) == 4 && binary.BigEndian.Uint32(number) == unix.NF_NETDEV_EGRESS
}

func hasLegacyTables(list string) (bool, error) {
	names, err := os.ReadFile("/proc/thread-self/net/" + list)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return len(names) > 0, err
}

// A Watcher hears of changes to nftables.
type Watcher struct{ events *nl.NetlinkSocket }

// NewWatcher starts to collect changes.
func NewWatcher() (*Watcher, error) {
	events, err := nl.SubscribeAt(netns.None(), netns.None(), unix.NETLINK_NETFILTER, unix.NFNLGRP_NFTABLES)
	if errors.Is(err, unix.EPROTONOSUPPORT) {
		return &Watcher{}, nil
	}
	if err != nil {
		return nil, fmt.Errorf("follow the firewall's rules: %w", err)
	}
	return &Watcher{events}, nil
}

// Run calls changed after each change has taken effect, until Close.
func (w *Watcher) Run(changed func()) {
	for w.events != nil {
		if _, _, err := w.events.Receive(); err != nil && !errors.Is(err, unix.ENOBUFS) {
			return
		}
		changed()
	}
}

// Close ends Run.
func (w *Watcher) Close() {
	if w.events != nil {
		w.events.Close()
	}
}
