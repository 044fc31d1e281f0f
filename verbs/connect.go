package verbs

import (
	"cmp"
	"net/netip"
	"slices"
	"time"

	"github.com/xroce/xroce/internal/rdma"
)

// Endpoint is what a QP's peer must know to connect to it. Send it by any
// means: it is plain data, and encodes as JSON or gob.
type Endpoint struct {
	Addr netip.Addr
	QPN  QPN
	// PSN is the first that the QP will send.
	PSN PSN
	// MTU and MaxReads are the most that the QP can take.
	MTU      MTU
	MaxReads int
	// Extensions are those that the QP offers.
	Extensions Extensions
}

// Endpoint returns the record to give to the peer. It changes when a QP that has
// been connected is reset.
func (qp *QP) Endpoint() Endpoint {
	d := qp.dev
	d.engine.Lock()
	defer d.engine.Unlock()
	port := d.provider.Port()
	return Endpoint{
		Addr: cmp.Or(qp.config.Local, firstAddress(port.Addresses)), QPN: qp.Number(), PSN: qp.firstPSN,
		MTU: port.MTU, MaxReads: d.limits.MaxReads, Extensions: qp.offer(),
	}
}

// firstAddress returns the first entry of a GID table that is in use.
func firstAddress(table []netip.Addr) netip.Addr {
	if i := slices.IndexFunc(table, netip.Addr.IsValid); i >= 0 {
		return table[i]
	}
	return netip.Addr{}
}

func (qp *QP) offer() Extensions {
	if qp.config.Standard || !qp.common.Type.Reliable() {
		return 0
	}
	return qp.dev.extensions
}

// ConnectOptions adjust ConnectWith. The zero value is what Connect uses.
type ConnectOptions struct {
	// Path marks the packets. Its addresses default to those of the two Endpoints.
	Path Path
	// MTU defaults to the smaller of the Endpoints'. Both ends must use the same.
	MTU MTU
	// Timeout is how long to wait for an ACK, rounded up to 4.096 µs times a power
	// of two. It defaults to 67 ms. The QP gives up after eight, which grow longer.
	Timeout time.Duration
	// MaxReads limits this end's outstanding READs and atomics below the peer's limit.
	MaxReads int
}

const (
	defaultTimeout  = 14 // 67 ms
	defaultRNRTimer = 8  // 160 µs
	maxRetries      = 7
)

// Init moves a QP from Reset to Init, so that receives can be posted before it
// is connected. It serves every remote operation; the MRs say what is allowed.
func (qp *QP) Init() error {
	attr := Attr{State: Init, Port: 1, Access: remoteAccess, QKey: qp.config.QKey}
	return qp.Modify(attr, qp.attrsToReach(Init))
}

// Connect takes a QP from Reset or Init to ReadyToSend, connected to peer. The
// peer does the same with this QP's Endpoint.
func (qp *QP) Connect(peer Endpoint) error { return qp.ConnectWith(peer, ConnectOptions{}) }

// ConnectWith is Connect with options. If the peer cannot be reached, the QP is
// left in Init and may try again.
func (qp *QP) ConnectWith(peer Endpoint, options ConnectOptions) error {
	if qp.config.Type == UD {
		return rdma.Errorf(ErrInvalid, "a UD QP has no peer; call Activate")
	}
	own := qp.Endpoint()
	if !own.Addr.IsValid() {
		return rdma.Errorf(ErrInvalid, "%s has no IP address; add one with ip address add", qp.dev.Name())
	}
	attr := Attr{
		Path: options.Path, PeerQPN: peer.QPN, RecvPSN: peer.PSN, SendPSN: own.PSN,
		Extensions: own.Extensions & peer.Extensions,
		MTU:        cmp.Or(options.MTU, min(own.MTU, cmp.Or(peer.MTU, own.MTU))),
		MaxReads:   min(cmp.Or(options.MaxReads, own.MaxReads), cmp.Or(peer.MaxReads, own.MaxReads)), MaxPeerReads: own.MaxReads,
		Timeout: defaultTimeout, Retries: maxRetries, RNRRetries: maxRetries, MinRNRTimer: defaultRNRTimer,
	}
	attr.Path.Peer = cmp.Or(attr.Path.Peer, peer.Addr)
	if !attr.Path.Local.IsValid() && own.Addr.Is4() == attr.Path.Peer.Unmap().Is4() {
		attr.Path.Local = own.Addr
	}
	if options.Timeout > 0 {
		for attr.Timeout = 1; attr.Timeout < 31 && rdma.Timeout(attr.Timeout) < options.Timeout; {
			attr.Timeout++
		}
	}
	return qp.bringUp(attr)
}

// Activate takes a UD QP from Reset or Init to ReadyToSend.
func (qp *QP) Activate() error {
	if qp.config.Type != UD {
		return rdma.Errorf(ErrInvalid, "a %s QP needs a peer; call Connect", qp.config.Type)
	}
	return qp.bringUp(Attr{SendPSN: qp.Endpoint().PSN})
}

func (qp *QP) attrsToReach(s State) AttrMask {
	return AttrMask(rdma.AttrsToReach(qp.common.Type, rdma.State(s)))
}

func (qp *QP) bringUp(attr Attr) error {
	info, err := qp.Query()
	if err == nil && info.State == Reset {
		err = qp.Init()
	}
	for from := Init; err == nil && from < ReadyToSend; from++ {
		attr.State = from + 1
		err = qp.Modify(attr, qp.attrsToReach(attr.State))
	}
	return err
}
