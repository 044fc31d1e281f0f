package agent

import (
	"net/netip"
	"reflect"
	"slices"

	"github.com/xroce/xroce/internal/control"
	"github.com/xroce/xroce/maps"
)

// updatePort derives the port from a.state and tells every context of a change.
// GID indices hold still only while an application could be relying on them, so
// that GID 0 is otherwise the best address. It needs a.mu.
func (a *Agent) updatePort() {
	port := a.state.Port
	port.PKeys, port.Congestion = a.config.PKeys, a.config.Congestion
	for slot := range a.tenants {
		if slot != maps.AgentSlot {
			port.Addresses = updateTable(a.port.Addresses, port.Addresses)
			break
		}
	}
	if reflect.DeepEqual(port, a.port) {
		return
	}
	a.port = port
	for _, t := range a.tenants {
		t.sendPort()
	}
}

// sendPort needs the agent's mu, which keeps the notices in order.
func (t *tenant) sendPort() {
	control.PortChanged.Update(t.peer.conn, "", t.agent.port)
}

// updateTable returns a table of the current addresses in which those of the
// old table keep their indices. The others fill the gaps first.
func updateTable(old, current []netip.Addr) []netip.Addr {
	unplaced := map[netip.Addr]bool{}
	for _, addr := range current {
		unplaced[addr] = true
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
