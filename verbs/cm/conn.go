package cm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
)

// Options adjust Dial and Request.Accept. The zero value is the default.
type Options struct {
	// PrivateData goes to the peer: up to 56 bytes from Dial and 196 from Accept.
	PrivateData []byte
	// TrafficClass holds the DSCP in its top six bits.
	TrafficClass uint8
	// ACKTimeout is 4.096 µs times 2 to this power. It defaults to 16, or 268 ms.
	ACKTimeout uint8
	// NoExtensions keeps the connection to the standard wire, even between xroce ends.
	NoExtensions bool
}

// prepare gives the ID its QP and options, and returns what to say to the peer.
func (o Options) prepare(id *ID, qp *verbs.QP) (*Params, error) {
	err := id.SetQP(qp)
	if o.TrafficClass != 0 {
		err = cmp.Or(err, id.SetTOS(o.TrafficClass))
	}
	if o.ACKTimeout != 0 {
		err = cmp.Or(err, id.SetACKTimeout(o.ACKTimeout))
	}
	if o.NoExtensions {
		err = cmp.Or(err, id.SetECE(ECE{}))
	}
	params := defaultParams
	params.PrivateData = o.PrivateData
	return &params, err
}

// Conn is the connection of a QP. When either end closes it, or the peer's process
// dies, the QP goes to Error and its outstanding work is flushed.
type Conn struct {
	id    *ID
	qp    *verbs.QP
	peer  Params
	ended context.Context
	end   context.CancelCauseFunc
}

// ErrDisconnected is the Err of a Conn that the peer has ended.
var ErrDisconnected = fail(unix.ECONNRESET, "the peer has disconnected")

func newConn(id *ID, qp *verbs.QP, peer Params) *Conn {
	c := &Conn{id: id, qp: qp, peer: peer}
	c.ended, c.end = context.WithCancelCause(context.Background())
	id.setHook(func(e *Event) {
		switch e.Type {
		case EventDisconnected:
			_ = c.finish(ErrDisconnected) // Close returns nothing that the peer's leaving caused
		case EventDeviceRemoval:
			c.end(e.Err)
		default:
		}
	})
	return c
}

// QP returns the connected QP.
func (c *Conn) QP() *verbs.QP { return c.qp }

// Peer returns what the peer said: its private data and, for UD, its QPN and QKey.
func (c *Conn) Peer() Params { return c.peer }

// LocalAddr returns this end's address.
func (c *Conn) LocalAddr() netip.AddrPort { return c.id.LocalAddr() }

// RemoteAddr returns the peer's address.
func (c *Conn) RemoteAddr() netip.AddrPort { return c.id.RemoteAddr() }

// Done is closed when the connection has ended, and Err then says why.
func (c *Conn) Done() <-chan struct{} { return c.ended.Done() }

// Err returns nil, ErrDisconnected, net.ErrClosed, or the removal of the device.
func (c *Conn) Err() error { return context.Cause(c.ended) }

// Close disconnects, without waiting for the peer or for outstanding work. The QP
// is still the caller's to close.
func (c *Conn) Close() error { return c.finish(errClosed) }

func (c *Conn) finish(cause error) error {
	c.id.mu.Lock()
	c.id.stopQP()
	c.id.qp = nil // so that a second call leaves a reused QP alone
	c.id.mu.Unlock()
	defer c.end(cause)
	return c.id.Close()
}

// Dial connects a QP in Reset or Init to a listener at "host:port", and returns when
// it is ready to send. To post receives first, call qp.Init. After a failure the QP
// must be reset. A UD QP is only made ready, and Conn.Peer says where to send.
func (h *Host) Dial(ctx context.Context, address string, qp *verbs.QP, options Options) (*Conn, error) {
	if err := h.checkService(spaceFor(qp.Config().Type), qp.Config().Type); err != nil {
		return nil, err
	}
	l, err := h.linkOf(qp.PD().Device().Name())
	if err != nil {
		return nil, err
	}
	id, err := h.reach(ctx, address, qp.Config().Type, []*link{l}, qp.Config().Local)
	if err != nil {
		return nil, dialError(address, err)
	}
	conn, err := id.dial(ctx, qp, options)
	return conn, dialError(address, err)
}

func dialError(address string, err error) error {
	if err != nil {
		return fmt.Errorf("connect to %q: %w", address, err)
	}
	return nil
}

// DeviceFor returns the host's Device that leads to "host:port".
func (h *Host) DeviceFor(ctx context.Context, address string) (*verbs.Device, error) {
	id, err := h.reach(ctx, address, verbs.RC, nil, netip.Addr{})
	if err != nil {
		return nil, dialError(address, err)
	}
	defer id.Close()
	return h.Device(id.Interface())
}

func (h *Host) linkOf(name string) (*link, error) {
	if h.iwarp != nil {
		return h.iwarp.link(name), nil
	}
	h.scan()
	h.mu.Lock()
	defer h.mu.Unlock()
	i := slices.IndexFunc(h.links, func(l *link) bool { return l.name == name })
	if i < 0 {
		return nil, fail(unix.ENODEV, "the host was opened without %s; open it again", name)
	}
	return h.links[i], nil
}

func spaceFor(qpType verbs.QPType) PortSpace {
	if qpType == verbs.UD {
		return UDP
	}
	return TCP
}

// reach returns an ID that is ready to connect to the first of a name's addresses
// that has a route.
func (h *Host) reach(ctx context.Context, address string, qpType verbs.QPType, links []*link, local netip.Addr) (*ID, error) {
	peers, err := lookUp(ctx, address)
	if err != nil {
		return nil, err
	}
	var first error
	for _, peer := range peers {
		l, route, err := h.route(ctx, links, local, peer.Addr())
		if err != nil {
			first = cmp.Or(first, ctx.Err(), err)
			continue
		}
		id := h.newID(spaceFor(qpType), qpType, h.newHandle())
		id.state = routeResolved
		return id, id.takeRoute(l, route, peer.Port())
	}
	return nil, first
}

// lookUp returns at least one address for "host:port". No host means [::].
func lookUp(ctx context.Context, address string) ([]netip.AddrPort, error) {
	host, service, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := net.DefaultResolver.LookupPort(ctx, "tcp", service)
	if err != nil {
		return nil, err
	}
	if addr, err := netip.ParseAddr(host); err == nil { // the resolver would drop its zone
		return []netip.AddrPort{netip.AddrPortFrom(addr.Unmap(), uint16(port))}, nil
	}
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", cmp.Or(host, "::"))
	found := make([]netip.AddrPort, len(addrs))
	for i, addr := range addrs {
		found[i] = netip.AddrPortFrom(addr.Unmap(), uint16(port))
	}
	return found, err
}

// dial closes the ID if it fails.
func (id *ID) dial(ctx context.Context, qp *verbs.QP, options Options) (*Conn, error) {
	params, err := options.prepare(id, qp)
	if err == nil {
		err = id.Connect(params)
	}
	var reply Params
	if err == nil {
		reply, err = id.awaitEstablished(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, id.Close())
	}
	return newConn(id, qp, reply), nil
}

func (id *ID) awaitEstablished(ctx context.Context) (Params, error) {
	e, err := id.Wait(ctx)
	switch {
	case err != nil:
		return Params{}, err
	case e.Type != EventEstablished:
		return Params{}, cmp.Or(e.Err, ErrDisconnected)
	default:
		return e.Params, nil
	}
}
