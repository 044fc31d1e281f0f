package agent

import (
	"sync"
	"time"

	"github.com/xroce/xroce/internal/firewall"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/namespace"
	"github.com/xroce/xroce/loader"
)

const (
	// firewallTick is how soon a change to iptables-legacy takes effect.
	firewallTick = time.Second
	// lookInterval is for verdicts that change with no word from nftables, as when an
	// element of a set expires.
	lookInterval = 10 * time.Second
	// changePause keeps a run of changes from starting an epoch each.
	changePause = 20 * time.Millisecond
)

// firewallGuard makes a device obey the namespace's netfilter rules, while it has any.
// It is safe for concurrent use.
type firewallGuard struct {
	inbound inboundGuard

	// mu is taken outside the network's lock.
	mu      sync.Mutex
	network *hostnet.Network // nil unless it is running
	prober  *firewall.Prober
	rules   firewall.Rules
	lookAt  time.Time
}

func newFirewallGuard(device *loader.Device, ns *namespace.Handle, warn func(string, error)) *firewallGuard {
	return &firewallGuard{
		inbound: inboundGuard{device: device, namespace: ns, warn: warn, listeners: map[int]*firewall.Listener{}},
	}
}

// start puts the rules into force, and returns what follows them until stopping is closed.
func (g *firewallGuard) start(network *hostnet.Network, stopping <-chan struct{}) (follow func(), err error) {
	var watcher *firewall.Watcher
	if err := g.inbound.namespace.Do(func() (err error) {
		watcher, err = firewall.NewWatcher()
		return err
	}); err != nil {
		return nil, err
	}
	g.mu.Lock()
	g.network = network
	g.mu.Unlock()
	if err := g.review(); err != nil {
		watcher.Close()
		return nil, err
	}
	return func() { g.follow(watcher, stopping) }, nil
}

func (g *firewallGuard) follow(watcher *firewall.Watcher, stopping <-chan struct{}) {
	changed := make(chan struct{}, 1)
	var watching sync.WaitGroup
	defer watching.Wait()
	defer watcher.Close()
	watching.Go(func() {
		watcher.Run(func() {
			select {
			case changed <- struct{}{}:
			default:
			}
		})
	})
	ticker := time.NewTicker(firewallTick)
	defer ticker.Stop()
	for {
		select {
		case <-stopping:
			return
		case <-ticker.C:
		case <-changed:
		}
		g.inbound.warn("cannot follow the firewall", g.review())
		time.Sleep(changePause)
	}
}

// review has every peer looked at again, if the rules may have changed or it is time.
func (g *firewallGuard) review() error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.network == nil {
		return nil
	}
	before := g.rules
	if err := g.inbound.namespace.Do(g.readRules); err != nil {
		return err
	}
	now := time.Now()
	changed := g.rules != before
	if !changed && !g.rules.Legacy && now.Before(g.lookAt) {
		g.network.Appeal()
		return nil
	}
	var outbound hostnet.Firewall
	if g.rules.Any() {
		outbound = hostnet.Firewall{Drops: g.prober.Drops, Egress: g.rules.Egress}
	}
	err := g.inbound.lookAgain(g.rules.Any())
	g.network.Obey(outbound)
	g.lookAt = now.Add(lookInterval)
	// A packet that met the old rules may have been counted for the new epoch.
	if changed || err != nil {
		g.lookAt = now
	}
	return err
}

func (g *firewallGuard) readRules() (err error) {
	rules, _ := firewall.ReadRules() // If it fails, the kernel is asked about every peer.
	if rules.Any() && g.prober == nil {
		if g.prober, err = firewall.NewProber(); err != nil {
			return err
		}
	}
	g.rules = rules
	return nil
}

// stop follows the end of the agent's own context, by which the hooks know that nobody listens.
func (g *firewallGuard) stop() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.network != nil {
		g.network.Obey(hostnet.Firewall{})
	}
	g.network = nil
	g.inbound.close()
	if g.prober != nil {
		g.prober.Close()
	}
}
