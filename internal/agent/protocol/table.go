package protocol

import (
	"net/netip"
	"slices"
)

// UpdateTable returns a GID table of the current addresses in which those of the
// old table keep their indices. The others fill the gaps first.
func UpdateTable(old, current []netip.Addr) []netip.Addr {
	unplaced := map[netip.Addr]bool{}
	for _, addr := range current {
		unplaced[addr] = addr.IsValid()
	}
	table := slices.Clone(old)
	for i, addr := range old {
		if !unplaced[addr] {
			table[i] = netip.Addr{}
		}
		delete(unplaced, addr)
	}
	gap := 0
	for _, addr := range current {
		if !unplaced[addr] {
			continue
		}
		for gap < len(table) && table[gap].IsValid() {
			gap++
		}
		if gap == len(table) {
			table = append(table, addr)
		}
		table[gap] = addr
	}
	return table
}
