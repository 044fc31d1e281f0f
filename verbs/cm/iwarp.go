package cm

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/iwarp/host"
	"github.com/xroce/xroce/internal/iwarp/iwcm"
	"github.com/xroce/xroce/internal/namespace"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/verbs"
)

// IWARPOptions adjust OpenIWARP. The zero value is the default.
type IWARPOptions struct {
	// NoCRC leaves TCP's checksum alone to guard the data, unless the peer asks for the CRC.
	NoCRC bool
	// Patience is how long a peer may take to answer a request, or be silent while it
	// owes something. It defaults to 30 s.
	Patience time.Duration
}

// OpenIWARP is Open for iWARP, on every interface of the calling thread's network
// namespace. Its ports are TCP's own, and it connects only RC QPs of devices that were
// opened with verbs.Options.IWARP. Private data has its exact length, up to 508 bytes.
func OpenIWARP(options IWARPOptions) (_ *Host, err error) {
	if options.Patience < 0 {
		return nil, fail(unix.EINVAL, "a patience of %s is negative", options.Patience)
	}
	h := newHost()
	if h.namespace, err = namespace.Current(); err != nil {
		return nil, err
	}
	h.iwarp = &tcpManager{
		host: h, ids: map[cmcore.Handle]*ID{}, endpoints: map[cmcore.Handle]*iwcm.Endpoint{},
		Manager: iwcm.Manager{Namespace: h.namespace, NoCRC: options.NoCRC, Patience: options.Patience},
	}
	h.links = []*link{h.iwarp.link("")}
	h.life, h.hangUp = context.WithCancel(context.Background())
	h.followers.Go(func() {
		<-h.life.Done()
		h.iwarp.close()
		h.links[0].remove()
	})
	return h, nil
}

func (h *Host) checkService(space PortSpace, qpType verbs.QPType) error {
	if h.iwarp != nil && (space != TCP || qpType != verbs.RC) {
		return fail(unix.EOPNOTSUPP, "iWARP connects only RC QPs, in the TCP port space; use a RoCE device")
	}
	return nil
}

func checkMPAPrivate(private []byte) error {
	if len(private) > iwcm.MaxPrivate {
		return fail(unix.EINVAL, "%d bytes of private data do not fit MPA's %d; send the rest once connected", len(private), iwcm.MaxPrivate)
	}
	return nil
}

// tcpManager is the manager of all of an iWARP host's links, which are only names.
type tcpManager struct {
	iwcm.Manager
	host *Host
	// ids is that of every link.
	ids map[cmcore.Handle]*ID

	// mu guards the rest. endpoints is nil once the host has closed.
	mu          sync.Mutex
	endpoints   map[cmcore.Handle]*iwcm.Endpoint
	lastRequest cmcore.Handle
}

func (m *tcpManager) link(name string) *link {
	return &link{manager: m, host: m.host, name: name, ids: m.ids}
}

func (m *tcpManager) owner(addr netip.Addr) (iface *net.Interface, err error) {
	if m.host.life.Err() != nil {
		return nil, errClosed
	}
	err = m.Namespace.Do(func() error {
		iface, err = host.Owner(addr)
		return err
	})
	return iface, err
}

// linkAt returns the link of the interface that has an address, and the terms there.
func (m *tcpManager) linkAt(addr netip.Addr) (*link, mad.Terms, error) {
	iface, err := m.owner(addr)
	if err != nil {
		return nil, mad.Terms{}, err
	}
	return m.link(iface.Name), mad.Terms{MTU: host.PathMTU(iface.MTU)}, nil
}

// route asks the kernel, by connecting a UDP socket. That sends nothing.
func (m *tcpManager) route(local, peer netip.Addr) (l *link, route protocol.CMRoute, err error) {
	if m.host.life.Err() != nil {
		return nil, route, errClosed
	}
	err = m.Namespace.Do(func() error {
		var from *net.UDPAddr
		if local.IsValid() && !local.IsUnspecified() && !local.IsLinkLocalUnicast() {
			from = net.UDPAddrFromAddrPort(netip.AddrPortFrom(local, 0))
		}
		// Package net remembers the indexes of names, whichever namespace they were in.
		if iface, err := net.InterfaceByName(peer.Zone()); err == nil {
			peer = peer.WithZone(strconv.Itoa(iface.Index))
		}
		probe, err := net.DialUDP("udp", from, net.UDPAddrFromAddrPort(netip.AddrPortFrom(peer.Unmap(), 9)))
		if err != nil {
			return fail(unix.EHOSTUNREACH, "there is no route to %s: %v", peer, errors.Unwrap(err))
		}
		defer probe.Close()
		address := func(a net.Addr) netip.Addr { return plain(a.(*net.UDPAddr).AddrPort()).Addr() }
		route.Ends = driver.Ends{Local: address(probe.LocalAddr()), Peer: address(probe.RemoteAddr())}
		return nil
	})
	if err == nil {
		l, route.Terms, err = m.linkAt(route.Local)
	}
	return l, route, err
}

// keep gives an endpoint its handle, or the next for a request if that is 0.
func (m *tcpManager) keep(handle cmcore.Handle, e *iwcm.Endpoint) (cmcore.Handle, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.endpoints == nil {
		e.Close()
		return 0, errClosed
	}
	if handle == 0 {
		m.lastRequest += 2
		handle = m.lastRequest
	}
	e.Notify = func(event iwcm.Event) { m.link("").receive(newsOf(handle, event)) }
	m.endpoints[handle] = e
	return handle, nil
}

func (m *tcpManager) bind(handle cmcore.Handle, b cmcore.Binding) (port uint16, err error) {
	binding := iwcm.Binding{Addr: b.Addr, V6Only: b.V6Only}
	if addr := b.Addr.Addr(); addr.Is6() && addr.IsLinkLocalUnicast() {
		iface, err := m.owner(addr)
		if err != nil {
			return 0, err
		}
		binding.Scope = iface.Index
	}
	e, err := m.Bind(binding)
	if err != nil {
		return 0, err
	}
	_, err = m.keep(handle, e)
	return e.LocalAddr().Port(), err
}

func (m *tcpManager) call(c cmcore.Command) (port uint16, err error) {
	m.mu.Lock()
	e, closed := m.endpoints[c.ID], m.endpoints == nil
	if c.Op == cmcore.Close {
		delete(m.endpoints, c.ID)
	}
	m.mu.Unlock()
	if c.Op == cmcore.Bind && !closed {
		return m.bind(c.ID, c.Binding)
	}
	if e == nil {
		return 0, errClosed
	}
	offer := iwcm.Offer{
		IRD: int(c.Offer.ResponderResources), ORD: int(c.Offer.InitiatorDepth), Private: c.Private,
		QPN: c.Offer.QPN, TrafficClass: c.Offer.TrafficClass,
	}
	switch c.Op {
	case cmcore.Listen:
		err = e.Listen(c.Backlog, func(r iwcm.Request) { m.admit(c.ID, r) })
	case cmcore.Connect:
		e.Connect(c.Peer, offer)
	case cmcore.Accept:
		err = e.Accept(offer)
	case cmcore.Reject:
		e.Reject(c.Private)
	case cmcore.Disconnect:
		e.Disconnect()
	case cmcore.Close:
		e.Close()
	default: // MPA has nothing to confirm
	}
	return 0, err
}

func (m *tcpManager) tell(c cmcore.Command) error {
	_, err := m.call(c)
	return err
}

func (m *tcpManager) remind(c cmcore.Command) { _ = m.tell(c) } // fails only once the host is closed

func (m *tcpManager) admit(listener cmcore.Handle, r iwcm.Request) {
	news := cmcore.Event{Type: cmcore.Requested, Listener: listener, Local: r.LocalAddr(), Peer: r.From, Offer: offerOf(r.Peer), Private: r.Peer.Private}
	l, terms, err := m.linkAt(news.Local.Addr())
	if err != nil {
		r.Close()
		return
	}
	news.Offer.Terms = terms
	if news.ID, err = m.keep(0, r.Endpoint); err == nil {
		l.receive(news)
	}
}

func (m *tcpManager) close() {
	m.mu.Lock()
	endpoints := m.endpoints
	m.endpoints = nil
	m.mu.Unlock()
	for _, e := range endpoints {
		e.Close()
	}
	m.Wait()
}

func offerOf(peer iwcm.Offer) mad.Offer {
	return mad.Offer{ResponderResources: uint8(peer.IRD), InitiatorDepth: uint8(peer.ORD)}
}

var tcpEvents = [...]cmcore.Event{
	iwcm.Established:  {Type: cmcore.Established},
	iwcm.Disconnected: {Type: cmcore.Disconnected},
	iwcm.Rejected:     {Type: cmcore.Rejected, Reason: ByApplication},
	iwcm.Refused:      {Type: cmcore.Rejected, Reason: NoListener},
	iwcm.Unreachable:  {Type: cmcore.Unreachable},
	iwcm.Failed:       {Type: cmcore.Failed},
}

func newsOf(handle cmcore.Handle, event iwcm.Event) cmcore.Event {
	news := tcpEvents[event.Type]
	news.ID, news.Offer, news.Private = handle, offerOf(event.Peer), event.Peer.Private
	if event.Err != nil {
		news.Err = &cmcore.Error{Errno: unix.EIO, Text: event.Err.Error()}
		_ = errors.As(event.Err, &news.Err.Errno)
	}
	return news
}
