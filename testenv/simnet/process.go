package simnet

import (
	"fmt"
	"net/netip"
	"os"
	"slices"
	"time"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/roce"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/verbs"
)

// Process is an application on a host. The network plays its background goroutine.
type Process struct {
	*verbs.Device
	Host *Host
	// Latency is how long it takes to notice its inbox. It starts at 1 µs.
	Latency time.Duration

	state   *maps.State
	wire    wireLink
	local   link.Link
	socket  *socketLink
	due     mono.Time
	stopped bool
	closed  bool
}

// Start opens a Device on the host, which is closed when the test ends.
func (h *Host) Start() *Process {
	n := h.net
	n.tb.Helper()
	h.lastSlot++
	context, files, local, err := h.device.open(h.lastSlot)
	n.check(err)
	state, err := maps.Open(h.lastSlot, files)
	n.check(err)

	p := &Process{Host: h, Latency: time.Microsecond, wire: wireLink{host: h}, state: state, due: mono.Never}
	p.local = localLink{local, h}
	h.processes = append(h.processes, p)
	opened := driver.Context{
		Name: "sim0", State: state,
		Wire:    &p.wire,
		Local:   p.local,
		Control: &agent{process: p, context: context, pkeys: slices.Clone(h.PKeys)},
		Prober:  prober{n},
		Clock:   clock{p},
	}
	if h.sockets {
		p.socket = &socketLink{process: p}
		opened.Wire, opened.Local, opened.Sockets = nil, nil, p.socket
	}
	device, err := provider.Front(roce.New(opened))
	n.check(err)
	p.Device = device.(*verbs.Device)
	n.tb.Cleanup(func() { n.check(p.Close()) })
	return p
}

// State returns the maps that the process shares with XDP.
func (p *Process) State() *maps.State { return p.state }

// InjectLocal runs any frame through the local program, with the process's ticket.
func (p *Process) InjectLocal(frame []byte) {
	p.local.Queue(copy(p.local.Frame(), frame))
	p.local.Flush()
}

// SetDrained says whether the interface reports that the process's frames have left,
// as it does at first. They enter the network at once either way.
func (p *Process) SetDrained(drained bool) { p.wire.busy = !drained }

// Stop keeps the network from running the process, as SIGSTOP would. XDP goes on.
func (p *Process) Stop() { p.stopped = true }

// Resume undoes Stop.
func (p *Process) Resume() {
	p.stopped, p.due = false, mono.Never
	p.wakeAt(p.Host.net.now)
}

func (p *Process) wakeAt(at mono.Time) {
	n := p.Host.net
	if at = max(at, n.now); at >= p.due {
		return
	}
	p.due = at
	n.After(at.Sub(n.now), func() {
		if p.due == at && !p.stopped {
			p.due = mono.Never
			p.Progress()
		}
	})
}

type clock struct{ process *Process }

func (c clock) Now() mono.Time      { return c.process.Host.net.now }
func (c clock) WakeAt(at mono.Time) { c.process.wakeAt(at) }

// prober knows at once what each host is, and nothing else.
type prober struct{ net *Network }

func (prober) Probe(driver.Ends)                    {}
func (prober) Findings(driver.Ends) driver.Findings { return driver.Findings{} }

func (p prober) Identify(ends driver.Ends, _ mono.Time) driver.Peer {
	if slices.ContainsFunc(p.net.hosts, func(h *Host) bool { return !h.Foreign && slices.Contains(h.addresses(), ends.Peer) }) {
		return driver.Xroce
	}
	return driver.Foreign
}

// agent is the slow path of a network that never changes.
type agent struct {
	process *Process
	context context
	pkeys   []wire.PKey
}

func (a *agent) Port() driver.Port {
	h := a.process.Host
	return driver.Port{Index: 2, MAC: h.MAC, Up: true, LinkMTU: h.net.LinkMTU, Addresses: h.addresses(), PKeys: a.pkeys}
}

func (a *agent) Resolve(ends driver.Ends) (driver.Route, error) {
	h := a.process.Host
	if !ends.Local.IsValid() {
		if ends.Local = h.IPv4; ends.Peer.Is6() {
			ends.Local = h.IPv6
		}
	}
	route := driver.Route{Ends: ends, SourceMAC: h.MAC}
	if !slices.Contains(h.addresses(), ends.Local) {
		return route, fmt.Errorf("%s is not an address of this host", ends.Local)
	}
	if ends.Peer.IsMulticast() {
		route.NextHop = wire.MulticastMAC(ends.Peer)
		return route, nil
	}
	for _, peer := range h.net.hosts {
		if slices.Contains(peer.addresses(), ends.Peer) {
			route.NextHop, route.Loopback = peer.MAC, peer == h
			return route, nil
		}
	}
	return route, fmt.Errorf("no host has the address %s", ends.Peer)
}

func (a *agent) Route(ends driver.Ends) driver.Route {
	route, _ := a.Resolve(ends) // it has succeeded before
	return route
}

func (a *agent) Forget(driver.Ends)   {}
func (a *agent) Suspect(driver.Ends)  {}
func (a *agent) Watch(driver.Watcher) {}

func (a *agent) AddSegment(segment maps.Segment, size int) (*os.File, error) {
	return a.context.AddSegment(segment, size)
}

func (a *agent) RemoveSegment(segment maps.Segment) error { return a.context.RemoveSegment(segment) }

func (a *agent) Join(group netip.Addr, qpn wire.QPN) error {
	return a.setGroup(group, append(a.without(group, qpn), qpn))
}

func (a *agent) Leave(group netip.Addr, qpn wire.QPN) error {
	return a.setGroup(group, a.without(group, qpn))
}

func (a *agent) without(group netip.Addr, qpn wire.QPN) []wire.QPN {
	return slices.DeleteFunc(slices.Clone(a.process.Host.groups[group]), func(n wire.QPN) bool { return n == qpn })
}

func (a *agent) setGroup(group netip.Addr, members []wire.QPN) error {
	h := a.process.Host
	if err := h.device.SetGroup(group, members); err != nil {
		return err
	}
	h.groups[group] = members
	return nil
}

func (a *agent) Close() error {
	a.process.closed = true
	return a.context.Close()
}
