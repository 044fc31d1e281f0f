package cmcore

import (
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/mad"
)

const (
	firstUnprivilegedPort = 1024
	// The ephemeral ports are Linux's by default.
	firstEphemeralPort = 32768
	ephemeralPorts     = 28232
	// maxSharers keeps the search of one port short.
	maxSharers = 1024

	// A program's backlog counts the requests that it has not read. Here it counts
	// those that are not established, so a small one is raised.
	minBacklog     = 128
	defaultBacklog = 1024
	maxBacklog     = 4096
)

func (b Binding) service() mad.Service { return b.Space.Service(b.Addr.Port()) }

func (b Binding) overlaps(other Binding) bool {
	return b.covers(other.Addr.Addr()) || other.covers(b.Addr.Addr())
}

func (m *Manager) bind(c *Client, handle Handle, b Binding) (uint16, *Error) {
	addr := b.Addr.Addr()
	switch port := b.Addr.Port(); {
	case handle%2 == 0 || c.ids[handle] != nil:
		return 0, Errorf(unix.EINVAL, "ID %d is not free", handle)
	case !b.Space.Valid() || !addr.IsValid():
		return 0, Errorf(unix.EINVAL, "the address or the port space is missing")
	case !b.wild() && !m.device.Owns(addr):
		return 0, Errorf(unix.EADDRNOTAVAIL, "%s is not an address of an xroce device; see `xroce status`", addr)
	case port == 0:
		if !m.pickPort(&b) {
			return 0, Errorf(unix.EADDRNOTAVAIL, "all %d ephemeral ports of %s are in use; close some connections", ephemeralPorts, addr)
		}
	case port < firstUnprivilegedPort && c.User != 0:
		return 0, Errorf(unix.EACCES, "only root may bind port %d; use one from %d up", port, firstUnprivilegedPort)
	case m.taken(b, c.User):
		return 0, portInUse(b)
	}
	e, err := m.newEndpoint(c, handle)
	if err != nil {
		return 0, err
	}
	e.binding = b
	m.ports[b.service()] = append(m.ports[b.service()], e)
	return b.Addr.Port(), nil
}

func portInUse(b Binding) *Error {
	return Errorf(unix.EADDRINUSE, "RDMA port %d is in use; pick another, or end the program that has it", b.Addr.Port())
}

func (m *Manager) taken(b Binding, user uint32) bool {
	holders := m.ports[b.service()]
	return len(holders) >= maxSharers || slices.ContainsFunc(holders, func(holder *endpoint) bool {
		shared := b.Reuse && holder.binding.Reuse && holder.user == user && holder.state != listening
		return !shared && b.overlaps(holder.binding)
	})
}

func (m *Manager) pickPort(b *Binding) bool {
	start := m.random.IntN(ephemeralPorts)
	for i := range ephemeralPorts {
		port := uint16(firstEphemeralPort + (start+i)%ephemeralPorts)
		if m.ports[b.Space.Service(port)] == nil {
			b.Addr = netip.AddrPortFrom(b.Addr.Addr(), port)
			return true
		}
	}
	return false
}

func (m *Manager) unbind(e *endpoint) {
	service := e.binding.service()
	if rest := slices.DeleteFunc(m.ports[service], func(holder *endpoint) bool { return holder == e }); len(rest) > 0 {
		m.ports[service] = rest
	} else {
		delete(m.ports, service)
	}
}

func (m *Manager) listen(e *endpoint, backlog int) *Error {
	if e.state != bound && e.state != listening {
		return Errorf(unix.EINVAL, "an ID with a connection cannot listen")
	}
	for _, holder := range m.ports[e.binding.service()] {
		if holder != e && holder.binding.overlaps(e.binding) {
			return portInUse(e.binding)
		}
	}
	if backlog <= 0 {
		backlog = defaultBacklog
	}
	e.state, e.backlog = listening, min(max(backlog, minBacklog), maxBacklog)
	m.admitEarly()
	return nil
}

func (m *Manager) findListener(service mad.Service, from Route, datagram bool) *endpoint {
	for _, e := range m.ports[service] {
		b := e.binding
		if e.state == listening && b.Datagram == datagram && b.covers(from.Local) &&
			(!b.Addr.Addr().IsLoopback() || m.device.Owns(from.Peer)) {
			return e
		}
	}
	return nil
}
