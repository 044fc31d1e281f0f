package perf

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"syscall"
	"time"

	"github.com/xroce/xroce/cmd/xroce/perf/handshake"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// connectLimit is how long the CM may take over each QP of a test.
const connectLimit = 20 * time.Second

// overCM is perftest's -R. The connection manager connects a QP that carries the
// handshake, and then the test's own QPs on the same port.
type overCM struct {
	options   Options
	device    string
	listening func()

	host     *cm.Host
	listener *cm.Listener
}

func (m *overCM) meet(ctx context.Context) (_ meeting, err error) {
	if m.options.IWARP {
		m.host, err = cm.OpenIWARP(cm.IWARPOptions{NoCRC: m.options.NoCRC})
	} else {
		m.host, err = cm.Open(m.device)
	}
	if err != nil {
		return meeting{}, err
	}
	// The handshake sleeps in a context of its own, so that the test's packets wake nobody.
	dev, err := m.host.Device(m.device)
	if err != nil {
		return meeting{}, err
	}
	stream, err := newQPStream(dev)
	if err != nil {
		return meeting{}, err
	}
	if !m.options.client() {
		if m.listener, err = m.host.Listen(":" + strconv.Itoa(m.options.Port)); err != nil {
			return meeting{}, fmt.Errorf("%w: choose another port with -p", err)
		}
		m.listening()
	}
	if stream.conn, err = m.connect(ctx, stream.qp, stream.stock); err != nil {
		return meeting{}, err
	}
	return meeting{stream: stream, format: handshake.Binary, local: stream.conn.LocalAddr().Addr().Unmap().WithZone("")}, nil
}

// connect joins a QP to the peer's next. Before each try, prepare finds it in Init.
func (m *overCM) connect(ctx context.Context, qp *verbs.QP, prepare func() error) (*cm.Conn, error) {
	options := cm.Options{TrafficClass: uint8(m.options.TrafficClass), ACKTimeout: m.options.timeoutCode(), NoExtensions: m.options.Standard}
	start := func() error {
		if err := errors.Join(qp.Modify(verbs.Attr{State: verbs.Reset}, verbs.AttrState), qp.Init()); err != nil {
			return err
		}
		return prepare()
	}
	if m.options.client() {
		// A stock server stops listening between the handshake's QP and the others.
		return dialWithRetries(ctx, m.options, syscall.ECONNREFUSED, func(address string) (*cm.Conn, error) {
			if err := start(); err != nil {
				return nil, err
			}
			ctx, cancel := context.WithTimeout(ctx, dialLimit)
			defer cancel()
			return m.host.Dial(ctx, address, qp, options)
		})
	}
	if err := start(); err != nil {
		return nil, err
	}
	request, err := m.listener.Accept(ctx)
	if err != nil {
		return nil, err
	}
	return request.Accept(ctx, qp, options)
}

func (m *overCM) connectEarly(ctx context.Context, s *session) error {
	if err := s.barrier(ctx); err != nil {
		return err
	}
	for i, qp := range s.qps {
		conn, err := m.connectLane(ctx, s.peer, qp)
		if s.keep(conn, err) != nil {
			return cmp.Or(s.peer.Err(), fmt.Errorf("connect QP %d: %w: give both ends the same -q", i+1, err))
		}
	}
	return s.barrier(ctx)
}

func (m *overCM) connectLane(ctx context.Context, peer *handshake.Peer, qp *verbs.QP) (*cm.Conn, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		peer.Linger(ctx, connectLimit)
		cancel()
	}()
	return m.connect(ctx, qp, func() error { return nil })
}

func (*overCM) connectLate(*session, []handshake.Key) error { return nil }

func (m *overCM) close() {
	if m.host != nil {
		_ = m.host.Close() // the test is over
	}
}
