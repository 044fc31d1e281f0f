package agent

import (
	"cmp"
	"context"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

func startCMSession(a *Agent, p *peer) func() {
	m := a.cm
	client := &cmcore.Client{
		User:   p.UID,
		OwnsQP: func(qpn wire.QPN) bool { return a.ownsQP(p, qpn) },
		Notify: func(event cmcore.Event) { protocol.CMEvent.Send(p.conn, event) },
	}
	m.run(func(mono.Time) { m.clients[client] = struct{}{} })
	do := func(command cmcore.Command) (result protocol.CMResult) {
		if !m.run(func(now mono.Time) { result.Port, result.Err = m.core.Do(now, client, command) }) {
			result.Err = cmcore.Errorf(unix.ENODEV, "xroce is detaching from %s; attach it again", a.name())
		}
		return result
	}
	protocol.CMCall.Handle(p.conn, func(_ context.Context, command cmcore.Command) (protocol.CMResult, error) {
		result := do(command)
		// The caller may have added the address a moment ago.
		if result.Err != nil && result.Err.Errno == unix.EADDRNOTAVAIL && a.network.Refresh() == nil {
			result = do(command)
		}
		return result, nil
	})
	protocol.CMTell.Handle(p.conn, func(command cmcore.Command) {
		if err := do(command).Err; err != nil {
			client.Notify(cmcore.Event{Type: cmcore.Failed, ID: command.ID, Err: err})
		}
	})
	a.serveProbes(p)
	routes := a.network.NewFollower(func(hostnet.Route) {})
	protocol.CMResolve.Handle(p.conn, func(ctx context.Context, ends driver.Ends) (protocol.CMRoute, error) {
		if ends.Peer.IsLoopback() || ends.Peer.IsUnspecified() {
			ends.Peer = cmp.Or(ends.Local, a.firstAddress(ends.Peer.Is4()), ends.Peer)
		}
		route, err := a.resolve(ctx, routes, ends)
		if err != nil {
			return protocol.CMRoute{Err: &cmcore.Error{Errno: unix.EHOSTUNREACH, Text: err.Error()}}, nil //nolint:nilerr // the reply carries it, with its errno
		}
		routes.Forget(route.Ends, 1)
		terms := m.terms()
		terms.MTU = a.chooseMTU(ctx, route.Route)
		return protocol.CMRoute{Ends: route.Ends, Terms: terms}, nil
	})
	return func() {
		routes.Close()
		m.run(func(now mono.Time) {
			m.core.Drop(now, client)
			delete(m.clients, client)
		})
	}
}

// ownsQP reports whether a QP number belongs to a context of the peer's process.
func (a *Agent) ownsQP(p *peer, qpn wire.QPN) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	t := a.tenants[maps.SlotOf(qpn)]
	return t != nil && !t.peer.own && t.peer.UID == p.UID && t.peer.PID == p.PID && t.peer.process == p.process
}

// firstAddress returns the device's best address of an IP version, if it has one.
func (a *Agent) firstAddress(v4 bool) netip.Addr {
	a.mu.Lock()
	defer a.mu.Unlock()
	addresses := a.state.Port.Addresses
	if i := slices.IndexFunc(addresses, func(addr netip.Addr) bool { return addr.Is4() == v4 }); i >= 0 {
		return addresses[i]
	}
	return netip.Addr{}
}
