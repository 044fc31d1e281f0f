package agent

import (
	"reflect"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/maps"
)

// updatePort derives the port from a.state and tells every context of a change.
// GID indices hold still only while an application could be relying on them, so
// that GID 0 is otherwise the best address. It needs a.mu.
func (a *Agent) updatePort() {
	port := a.state.Port
	port.PKeys, port.Congestion = a.config.PKeys, a.config.Congestion
	port.Paths = a.config.Paths
	for slot := range a.tenants {
		if slot != maps.AgentSlot {
			port.Addresses = protocol.UpdateTable(a.port.Addresses, port.Addresses)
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
	if !t.orphaned() {
		protocol.PortChanged.Update(t.peer.conn, "", t.agent.port)
	}
}
