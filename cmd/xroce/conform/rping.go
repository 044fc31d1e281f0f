package conform

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

const (
	// ackTimeout, 268 ms, leaves the tester time to answer.
	ackTimeout = 16
	// eventTime is how long the server gets for an event.
	eventTime = 250 * time.Millisecond
)

// Rping reaches a device through the connection manager and a stock rping server. That
// has no buffer to offer. It READs what a SEND describes, says so by a SEND, and WRITEs it
// back to where a second SEND says.
type Rping struct {
	Route rawport.Route
	Port  uint16
	MTU   wire.MTU
	// Size is the server's -S.
	Size int

	device  *verbs.Device
	config  verbs.QPConfig
	pd      *verbs.PD
	session *client.Session
	events  chan cmcore.Event
	lastID  cmcore.Handle
	used    bool
}

// Open readies the host's connection manager, which wants each QP to exist. They stay in
// the Reset state, so that the device leaves their packets to the tester.
func (r *Rping) Open() (err error) {
	if r.device, err = verbs.Open(r.Route.Device(), verbs.Options{}); err != nil {
		return err
	}
	if r.pd, err = r.device.NewPD(); err != nil {
		return err
	}
	if r.config.SendCQ, err = r.device.NewCQ(1); err != nil {
		return err
	}
	r.config.RecvCQ = r.config.SendCQ
	if r.session, err = client.Dial(r.Route.Device(), protocol.CMSession); err != nil {
		return err
	}
	r.events = make(chan cmcore.Event, 64)
	protocol.CMEvent.Handle(r.session.Conn, func(event cmcore.Event) {
		select {
		case r.events <- event:
		default: // they are of connections that are over
		}
	})
	way, err := client.Call(r.session, protocol.CMResolve, driver.Ends{Local: r.Route.Local, Peer: r.Route.Peer})
	if err == nil && way.Err != nil {
		return way.Err
	}
	return err
}

// Close may follow an Open that has failed.
func (r *Rping) Close() error {
	if r.session != nil {
		r.session.Close()
	}
	if r.device == nil {
		return nil
	}
	return r.device.Close()
}

func (r *Rping) lacks(want *needs) string {
	switch length := want.length(r.MTU); {
	case want.memory:
		return "rping offers no buffer; try --perftest"
	case want.receives == noReceives || want.receives == longReceives:
		return "rping always has one receive of 16 bytes posted"
	case want.wrap && want.request == wire.Undefined:
		return "the device's connection manager picks that PSN; try --perftest"
	case want.request == wire.FetchAdd:
		return "rping posts no atomics"
	case length > r.Size:
		return fmt.Sprintf("it needs a longer buffer; give rping -S %d, and --peer-size %[1]d here", bufferPackets*r.MTU)
	}
	return ""
}

func (r *Rping) shares(want *needs) bool {
	return want.request == wire.Undefined && want.receives == anyReceives
}

func (r *Rping) connect(ctx context.Context, want *needs) (*connection, error) {
	for start := time.Now(); ; time.Sleep(retryPause) {
		c, err := r.request(ctx, want)
		switch {
		case !errors.Is(err, errNoListener):
			r.used = true
			return c, err
		case time.Since(start) < restartLimit:
		case r.used:
			return nil, spentError("an earlier case has ended the server; run it as `while :; do rping -s; done`")
		default:
			return nil, fmt.Errorf("%w; start `while :; do rping -s; done` at %s first", err, r.Route.Peer)
		}
	}
}

var errNoListener = errors.New(mad.NoListener.String())

func (r *Rping) do(command cmcore.Command) error {
	command.ID = r.lastID
	result, err := client.Call(r.session, protocol.CMCall, command)
	if err == nil && result.Err != nil {
		return result.Err
	}
	return err
}

func (r *Rping) offer(qpn wire.QPN, want *needs) mad.Offer {
	retries := uint8(7)
	if want.fewRetries {
		retries = fewRetries
	}
	// The WRITE follows a READ of its length, and a SEND.
	first := wrapPSN.Add(-(r.MTU.Packets(uint32(want.length(r.MTU))) + 1))
	if !want.wrap {
		first = 1000
	}
	return mad.Offer{
		QPN: qpn, PSN: first, ResponderResources: 1, InitiatorDepth: 1, RNRRetries: retries,
		Terms: mad.Terms{Transport: mad.RC, MTU: r.MTU, PKey: wire.DefaultPKey, HopLimit: 64, Retries: retries, ACKTimeout: ackTimeout},
	}
}

func (r *Rping) request(ctx context.Context, want *needs) (_ *connection, err error) {
	qp, err := r.pd.NewQP(r.config)
	if err != nil {
		return nil, err
	}
	end := func() { _ = errors.Join(r.do(cmcore.Command{Op: cmcore.Close}), qp.Close()) } // the session's end does the same
	defer func() {
		if err != nil {
			end()
		}
	}()
	r.lastID = r.lastID + 2 | 1
	offer := r.offer(qp.Number(), want)
	if err := r.do(cmcore.Command{Op: cmcore.Bind, Binding: cmcore.Binding{Space: mad.SpaceTCP, Addr: netip.AddrPortFrom(r.Route.Local, 0)}}); err != nil {
		return nil, err
	}
	if err := r.do(cmcore.Command{Op: cmcore.Connect, Local: r.Route.Local, Peer: netip.AddrPortFrom(r.Route.Peer, r.Port), Offer: offer}); err != nil {
		return nil, err
	}
	theirs, err := r.awaitReply(ctx)
	if err != nil {
		return nil, err
	}
	c := &connection{qpn: offer.QPN, peerQPN: theirs.QPN, psn: theirs.PSN, peerPSN: offer.PSN, mtu: theirs.MTU, access: verbs.RemoteWrite}
	c.close = func() {
		r.disconnect()
		end()
	}
	if want.request != wire.Undefined {
		c.provoke = provokeRping
	}
	return c, r.do(cmcore.Command{Op: cmcore.Establish})
}

// disconnect lets the server deal with one event at a time. Each overwrites its only state,
// and it hangs if a completion or a request does so to the disconnection.
func (r *Rping) disconnect() {
	time.Sleep(eventTime)
	defer time.Sleep(eventTime)
	if r.do(cmcore.Command{Op: cmcore.Disconnect}) != nil {
		return
	}
	for limit := time.After(time.Second); ; {
		select {
		case <-limit:
			return
		case event := <-r.events:
			if event.ID == r.lastID && event.Type == cmcore.Disconnected {
				return
			}
		}
	}
}

func (r *Rping) awaitReply(ctx context.Context) (mad.Offer, error) {
	silence := time.After(restartLimit)
	for {
		select {
		case <-ctx.Done():
			return mad.Offer{}, ctx.Err()
		case <-silence:
			if r.used {
				return mad.Offer{}, spentError("the server has stopped answering; start it again, and give this case to --case")
			}
			return mad.Offer{}, fmt.Errorf("the connection manager of %s does not answer; try `xroce ping %[1]s`", r.Route.Peer)
		case event := <-r.events:
			switch {
			case event.ID != r.lastID:
			case event.Type == cmcore.Replied:
				return event.Offer, nil
			case event.Type == cmcore.Rejected && (event.Reason == mad.NoListener || r.used): // the last server may be just leaving
				return mad.Offer{}, errNoListener
			case event.Type == cmcore.Rejected:
				return mad.Offer{}, fmt.Errorf("the connection was rejected: %s", event.Reason)
			}
		}
	}
}

// advertise returns rping's description of a buffer: an address, a key and a length.
func advertise(length int) []byte {
	return binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64(nil, 0x10000), 0x1234<<32|uint64(length))
}

// provokeRping plays rping's client until the server posts the request that the case needs.
func provokeRping(s *session) {
	length := s.needs.length(s.mtu)
	tell := func(n int) {
		p := s.packet(wire.Send, wire.Only, s.at(n), 0)
		p.payload = advertise(length)
		s.send(p)
	}
	tell(0)
	if s.needs.request == wire.Read {
		return
	}
	s.requested(wire.Read, length)
	response := s.message(wire.ReadResponse, s.peerPSN, length)
	for _, p := range response { // The server takes it for a C string.
		p.payload = bytes.Repeat([]byte("x"), len(p.payload))
	}
	last := response[len(response)-1].payload
	last[len(last)-1] = 0
	s.send(response...)
	s.peerPSN = s.theirs(len(response))
	if s.needs.request == wire.Send {
		return
	}
	s.requested(wire.Send, shortLength)
	s.send(s.ack(wire.Ack, s.peerPSN))
	s.peerPSN = s.theirs(1)
	tell(1)
}
