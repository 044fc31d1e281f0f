package rsocket

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs/cm"
)

// Connect starts to connect, and gives EINPROGRESS. Once the socket is Writable,
// another call gives the outcome; until then, EALREADY.
func (s *Socket) Connect(peer netip.AddrPort) error {
	s.setup.Lock()
	defer s.setup.Unlock()
	if begin, err := s.outcome(); !begin {
		return err
	}
	if s.id == nil {
		if err := s.openID(s.bound); err != nil {
			return err
		}
	}
	id := s.id
	_, o := s.snapshot()
	if err := id.ResolveAddr(netip.AddrPort{}, peer, 0); err != nil {
		return err
	}
	s.locked(func() { s.state = connecting })
	s.workers.Go(func() {
		if err := s.dial(id, &o); err != nil {
			s.locked(func() { s.failConnecting(err) })
			return
		}
		s.follow(id)
	})
	return unix.EINPROGRESS
}

// outcome needs setup. It returns what Connect has to say, unless that should begin.
func (s *Socket) outcome() (begin bool, err error) {
	s.stack.mu.Lock()
	state, failure, announced := s.state, s.unreported(), s.announced
	s.announced = state == connected
	if state == failed {
		s.state = idle
		s.err = nil
		s.reported = false
	}
	s.stack.mu.Unlock()
	switch {
	case state == idle:
		return true, nil
	case state == failed:
		_ = s.closeID() // an ID connects only once, and one of a stream closes without fail
		return failure == nil, failure
	case state == connecting:
		return false, unix.EALREADY
	case state == closed:
		return false, unix.EBADF
	case state == connected && !announced:
		return false, nil
	default:
		return false, unix.EISCONN
	}
}

func (s *Socket) failConnecting(err error) {
	if s.state == connecting {
		s.state = failed
		s.err = err
		s.changed()
	}
}

func await(ctx context.Context, id *cm.ID, want cm.EventType) (*cm.Event, error) {
	event, err := id.Wait(ctx)
	if err == nil && event.Type != want {
		err = cmp.Or(event.Err, cm.ErrDisconnected)
	}
	return event, err
}

// dial goes on from ResolveAddr.
func (s *Socket) dial(id *cm.ID, o *options) error {
	ctx := context.Background()
	if _, err := await(ctx, id, cm.EventAddrResolved); err != nil {
		return err
	}
	if err := id.ResolveRoute(); err != nil {
		return err
	}
	if _, err := await(ctx, id, cm.EventRouteResolved); err != nil {
		return err
	}
	return s.handshake(id, o, func(params *cm.Params) (greeting, error) {
		if err := id.Connect(params); err != nil {
			return greeting{}, err
		}
		reply, err := await(ctx, id, cm.EventEstablished)
		if err != nil {
			return greeting{}, err
		}
		peer, err := parseGreeting(reply.Params.PrivateData)
		if err != nil {
			err = errors.Join(err, id.Disconnect())
		}
		return peer, err
	})
}

// handshake gives a connecting socket its conn, once exchange has swapped greetings.
func (s *Socket) handshake(id *cm.ID, o *options, exchange func(*cm.Params) (greeting, error)) error {
	if class := cmp.Or(o.values[trafficClass], o.values[trafficClass6]); class != 0 {
		if err := id.SetTOS(uint8(class)); err != nil {
			return err
		}
	}
	c, err := s.stack.newConn(id, o, s.changed)
	if err != nil {
		return err
	}
	// Messages that need no credit count on RNR retries that never end.
	const forEver = 7
	params := cm.Params{PrivateData: c.greeting().marshal(), Retries: forEver, RNRRetries: forEver, FlowControl: true}
	if c.bySend { // an iWARP connection may open with an empty READ
		params.InitiatorDepth, params.ResponderResources = 1, 1
	}
	peer, err := exchange(&params)
	if err == nil {
		err = s.establish(id, c, peer)
	}
	if err != nil {
		return errors.Join(err, s.stack.closeConn(c))
	}
	return nil
}

func (s *Socket) establish(id *cm.ID, c *conn, peer greeting) error {
	local, remote := id.LocalAddr(), id.RemoteAddr()
	_, mtu := id.Path()
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	if s.state != connecting {
		return unix.EBADF
	}
	s.state = connected
	s.conn = c
	s.local, s.peer = local, remote
	s.options.values[maxSegment] = int(mtu)
	s.scheduleKeepAlive()
	c.start(peer)
	return nil
}

// follow runs until the connection ends, or its ID closes.
func (s *Socket) follow(id *cm.ID) {
	event, err := id.Wait(context.Background())
	if err != nil {
		return
	}
	// That flushes the receives, so the conn learns of it after all that had arrived.
	_ = id.Disconnect() // fails only if the socket has closed
	// A thread that spins may hold completions that come before the failure.
	q := s.conn.queue
	q.polling.Lock()
	s.locked(func() {
		q.drain()
		if event.Err != nil {
			s.conn.fail(event.Err)
		}
		q.polling.Unlock()
		q.progress()
	})
}

// scheduleKeepAlive follows any change to the state or the options.
func (s *Socket) scheduleKeepAlive() {
	if s.keepAlive != nil {
		s.keepAlive.Stop()
	}
	if s.state != connected || !s.options.has(keepAlive) {
		return
	}
	s.keepAlive = time.AfterFunc(time.Duration(s.options.values[keepIdle])*time.Second, func() {
		s.stack.mu.Lock()
		defer s.stack.mu.Unlock()
		if s.state == connected {
			s.conn.queue.progress()
			s.conn.probe()
			s.scheduleKeepAlive()
		}
	})
}
