package cm

import (
	"context"
	"errors"
	"fmt"
	"net/netip"

	"github.com/xroce/xroce/verbs"
)

// Listener takes requests on a port.
type Listener struct {
	id *ID
	// gone ends every Accept once the listener has no device left.
	gone context.Context
	lose context.CancelCauseFunc
}

// Listen takes requests for connections to "host:port". With no host it listens on
// every address of every device, and port 0 picks a free one.
func (h *Host) Listen(address string) (*Listener, error) { return h.listen(address, verbs.RC) }

// ListenUD is Listen for peers that look up a UD QP, in the UDP port space.
func (h *Host) ListenUD(address string) (*Listener, error) { return h.listen(address, verbs.UD) }

func (h *Host) listen(address string, qpType verbs.QPType) (*Listener, error) {
	if err := h.checkService(spaceFor(qpType), qpType); err != nil {
		return nil, err
	}
	id := h.newID(spaceFor(qpType), qpType, h.newHandle())
	addrs, err := lookUp(context.Background(), address)
	if err == nil {
		err = id.Bind(addrs[0])
	}
	if err == nil {
		err = id.Listen(0)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("listen on %q: %w", address, err), id.Close())
	}
	l := &Listener{id: id}
	l.gone, l.lose = context.WithCancelCause(context.Background())
	return l, nil
}

// Addr returns the address that the listener is bound to.
func (l *Listener) Addr() netip.AddrPort { return l.id.LocalAddr() }

// Accept waits for a request, which the caller must then accept or reject.
func (l *Listener) Accept(ctx context.Context) (*Request, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.gone, cancel)()
	e, err := l.id.Wait(ctx)
	if err == nil && e.Type == EventConnectRequest {
		return &Request{id: e.ID, peer: e.Params}, nil
	}
	if err == nil {
		l.lose(e.Err)
	}
	if l.gone.Err() != nil {
		err = context.Cause(l.gone)
	}
	return nil, err
}

// Close frees the port, and rejects the requests that Accept has not returned.
func (l *Listener) Close() error { return l.id.Close() }

// Request is a peer that asks to connect.
type Request struct {
	id   *ID
	peer Params
}

// Peer returns what the peer said, such as its private data.
func (r *Request) Peer() Params { return r.peer }

// Type returns the type of QP that Accept needs.
func (r *Request) Type() verbs.QPType { return r.id.Type() }

// Interface returns the name of the device on which that QP must be.
func (r *Request) Interface() string { return r.id.Interface() }

// Device returns the host's Device on that interface.
func (r *Request) Device() (*verbs.Device, error) { return r.id.host.Device(r.Interface()) }

// LocalAddr returns the address that the peer asked for.
func (r *Request) LocalAddr() netip.AddrPort { return r.id.LocalAddr() }

// RemoteAddr returns the peer's address.
func (r *Request) RemoteAddr() netip.AddrPort { return r.id.RemoteAddr() }

// Accept connects a QP in Reset or Init, and waits for the peer to confirm. The peer
// may send at once, so call qp.Init and post receives first. If Accept fails, the
// request is rejected.
func (r *Request) Accept(ctx context.Context, qp *verbs.QP, options Options) (*Conn, error) {
	params, err := options.prepare(r.id, qp)
	if err == nil {
		params.QKey = qkeyOf(qp)
		err = r.id.Accept(params)
	}
	if err == nil && !r.id.datagram() {
		_, err = r.id.awaitEstablished(ctx)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("accept %s: %w", r.RemoteAddr(), err), r.id.Close())
	}
	return newConn(r.id, qp, r.peer), nil
}

func qkeyOf(qp *verbs.QP) verbs.QKey {
	info, _ := qp.Query() // a closed QP has failed earlier
	return info.QKey
}

// Reject refuses the request, and gives the peer up to 148 bytes (136 for UD).
func (r *Request) Reject(privateData []byte) error {
	return errors.Join(r.id.Reject(ByApplication, privateData), r.id.Close())
}
