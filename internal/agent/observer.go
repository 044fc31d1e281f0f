package agent

import "github.com/xroce/xroce/internal/hostnet"

// observer is the Agent as the network sees it.
type observer Agent

func (o *observer) StateChanged(state hostnet.State) {
	a := (*Agent)(o)
	a.mu.Lock()
	defer a.mu.Unlock()
	a.state = state
	a.backend.stateChanged()
	a.updatePort()
}

func (o *observer) LinkChanged() {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.attachment != nil {
		o.attachment.Recheck()
	}
}

func (o *observer) Lost(cause error) { (*Agent)(o).stop(cause) }

// installAddresses makes XDP's addresses those of a.state. It needs a.mu.
func (a *Agent) installAddresses() {
	for addr, vlan := range a.installed {
		if current, ok := a.state.VLANs[addr]; !ok || current != vlan {
			a.warn("cannot remove an address", a.device.RemoveAddress(addr))
			delete(a.installed, addr)
		}
	}
	for _, addr := range a.state.Port.Addresses {
		if _, done := a.installed[addr]; done {
			continue
		}
		if err := a.device.AddAddress(addr, a.state.VLANs[addr]); err != nil {
			a.warn("cannot serve every address", err)
			return
		}
		a.installed[addr] = a.state.VLANs[addr]
	}
}

// hasVLANs needs a.mu.
func (a *Agent) hasVLANs() bool {
	for _, vlan := range a.state.VLANs {
		if vlan != 0 {
			return true
		}
	}
	return false
}
