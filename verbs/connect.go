package verbs

import (
	"cmp"
	"net/netip"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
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
	d.mu.Lock()
	defer d.mu.Unlock()
	return Endpoint{
		Addr: cmp.Or(qp.config.Local, d.firstAddress()), QPN: qp.number, PSN: qp.firstPSN,
		MTU: d.portMTU, MaxReads: MaxReads, Extensions: qp.offer(),
	}
}

func (qp *QP) offer() Extensions {
	if qp.config.Standard || !qp.service.Reliable() {
		return 0
	}
	return AllExtensions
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
	return qp.Modify(attr, AttrState|initAttrs&typeAttrs[qp.config.Type])
}

// Connect takes a QP from Reset or Init to ReadyToSend, connected to peer. The
// peer does the same with this QP's Endpoint.
func (qp *QP) Connect(peer Endpoint) error { return qp.ConnectWith(peer, ConnectOptions{}) }

// ConnectWith is Connect with options. If the peer cannot be reached, the QP is
// left in Init and may try again.
func (qp *QP) ConnectWith(peer Endpoint, options ConnectOptions) error {
	if qp.config.Type == UD {
		return errorf(ErrInvalid, "a UD QP has no peer; call Activate")
	}
	own := qp.Endpoint()
	if !own.Addr.IsValid() {
		return errorf(ErrInvalid, "%s has no IP address; add one with ip address add", qp.dev.name)
	}
	attr := Attr{
		Path: options.Path, PeerQPN: peer.QPN, RecvPSN: peer.PSN, SendPSN: own.PSN,
		Extensions: own.Extensions & peer.Extensions,
		MTU:        cmp.Or(options.MTU, min(own.MTU, cmp.Or(peer.MTU, own.MTU))),
		MaxReads:   min(cmp.Or(options.MaxReads, MaxReads), cmp.Or(peer.MaxReads, MaxReads)), MaxPeerReads: MaxReads,
		Timeout: defaultTimeout, Retries: maxRetries, RNRRetries: maxRetries, MinRNRTimer: defaultRNRTimer,
	}
	attr.Path.Peer = cmp.Or(attr.Path.Peer, peer.Addr)
	if !attr.Path.Local.IsValid() && own.Addr.Is4() == attr.Path.Peer.Unmap().Is4() {
		attr.Path.Local = own.Addr
	}
	if options.Timeout > 0 {
		for attr.Timeout = 1; attr.Timeout < 31 && wire.Timeout(attr.Timeout) < options.Timeout; {
			attr.Timeout++
		}
	}
	return qp.bringUp(attr)
}

// Activate takes a UD QP from Reset or Init to ReadyToSend.
func (qp *QP) Activate() error {
	if qp.config.Type != UD {
		return errorf(ErrInvalid, "a %s QP needs a peer; call Connect", qp.config.Type)
	}
	return qp.bringUp(Attr{SendPSN: qp.firstPSN})
}

func (qp *QP) bringUp(attr Attr) error {
	info, err := qp.Query()
	if err == nil && info.State == Reset {
		err = qp.Init()
	}
	for from := Init; err == nil && from < ReadyToSend; from++ {
		attr.State = from + 1
		r := transitions[[2]State{from, attr.State}]
		err = qp.Modify(attr, AttrState|(r.required|r.optional&AttrExtensions)&typeAttrs[qp.config.Type])
	}
	return err
}
