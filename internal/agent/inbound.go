package agent

import (
	"errors"
	"slices"
	"sync"

	"github.com/xroce/xroce/internal/firewall"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/namespace"
	"github.com/xroce/xroce/loader"
)

// inboundGuard keeps the responder's socket filter on each of the device's links. It is
// safe for concurrent use.
type inboundGuard struct {
	device    *loader.Device
	namespace *namespace.Handle
	warn      func(string, error)

	// mu is taken inside the agent's.
	mu        sync.Mutex
	state     hostnet.State
	filtering bool
	filter    *loader.Relay
	listeners map[int]*firewall.Listener
	portTaken bool
}

// setState comes before the hook gets the state's addresses.
func (g *inboundGuard) setState(state hostnet.State) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.state = state
	if !g.filtering {
		return nil
	}
	return g.listen()
}

func (g *inboundGuard) lookAgain(filtering bool) (err error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if filtering {
		err = g.listen()
	} else if !g.filtering {
		g.closeListeners() // An epoch later, so that nothing is still on its way to them.
	}
	g.filtering = filtering
	return errors.Join(err, g.device.StartEpoch(filtering, err == nil))
}

func (g *inboundGuard) listen() (err error) {
	if g.filter == nil {
		if g.filter, err = g.device.NewAllowedFilter(); err != nil {
			return err
		}
	}
	for link, listener := range g.listeners {
		if !slices.Contains(g.state.Links, link) {
			listener.Close()
			delete(g.listeners, link)
		}
	}
	return errors.Join(g.device.SetSiblings(g.state.Siblings), g.namespace.Do(func() error {
		for _, link := range g.state.Links {
			if err := g.listenOn(link); err != nil {
				return err
			}
		}
		return nil
	}))
}

func (g *inboundGuard) listenOn(link int) error {
	if g.listeners[link] == nil {
		listener, err := firewall.Listen(link, g.filter.FD())
		if err != nil {
			return err
		}
		g.listeners[link] = listener
	}
	if err := g.listeners[link].HoldPort(); err != nil && !g.portTaken {
		g.portTaken = true
		g.warn("cannot hold UDP port 4791, so its holder also gets the packets that are put to the firewall", err)
	}
	return nil
}

func (g *inboundGuard) closeListeners() {
	for _, listener := range g.listeners {
		listener.Close()
	}
	clear(g.listeners)
}

func (g *inboundGuard) close() {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.filtering = false
	g.closeListeners()
	if g.filter != nil {
		g.warn("cannot unload the socket filter", g.filter.Close())
	}
}
