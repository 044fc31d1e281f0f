package rsocket

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs/cm"
)

// A backlog has a listener's connections until Accept. As with TCP, handshakes need
// no call, and a slow one delays no other.
type backlog struct {
	// places has a token for each connection that is being made or is ready.
	places chan struct{}
	life   context.Context
	stop   context.CancelFunc

	// The Stack's mu guards these. err is why no more will come.
	ready []*Socket
	err   error
}

const minBacklog, maxBacklog = 128, 4096

func (b *backlog) events() Events {
	switch {
	case b.err != nil:
		return Readable | HangUp
	case len(b.ready) > 0:
		return Readable
	default:
		return 0
	}
}

// close follows the end of the listener's workers.
func (b *backlog) close() (err error) {
	for _, s := range b.ready {
		err = errors.Join(err, s.Close())
	}
	return err
}

// Listen has the socket take connections, of which so many may wait for Accept.
func (s *Socket) Listen(length int) error {
	s.setup.Lock()
	defer s.setup.Unlock()
	switch state, _ := s.snapshot(); state {
	case idle:
	case listening:
		return nil
	default:
		return unix.EINVAL
	}
	if s.id == nil {
		if err := s.openID(cmp.Or(s.bound, s.anyAddress())); err != nil {
			return err
		}
	}
	id := s.id
	length = min(max(length, minBacklog), maxBacklog)
	if err := id.Listen(length); err != nil {
		return err
	}
	b := &backlog{places: make(chan struct{}, length)}
	b.life, b.stop = context.WithCancel(context.Background())
	s.locked(func() {
		s.state = listening
		s.backlog = b
	})
	s.workers.Go(func() { s.serve(id, b) })
	return nil
}

func (s *Socket) serve(id *cm.ID, b *backlog) {
	for {
		select {
		case b.places <- struct{}{}:
		case <-b.life.Done():
			return
		}
		event, err := id.Wait(b.life)
		switch {
		case err != nil:
			return
		case event.Type == cm.EventConnectRequest:
			s.workers.Go(func() { s.admit(event, b) })
		case id.Interface() == "": // it outlasts a device, and takes up the next
			<-b.places
		default:
			s.locked(func() {
				b.err = event.Err
				s.changed()
			})
			return
		}
	}
}

// admit leaves its failures for the peer to report.
func (s *Socket) admit(request *cm.Event, b *backlog) {
	_, o := s.snapshot()
	o.nonBlocking = false
	child := &Socket{serial: serials.Add(1), stack: s.stack, fd: -1, ipv6: s.ipv6, id: request.ID, state: connecting, options: o, announced: true}
	if err := child.answer(b.life, request, &o); err != nil {
		_ = child.Close() // which rejects the request
		<-b.places
		return
	}
	child.workers.Go(func() { child.follow(request.ID) })
	s.locked(func() {
		b.ready = append(b.ready, child)
		s.changed()
	})
}

func (s *Socket) answer(ctx context.Context, request *cm.Event, o *options) error {
	peer, err := parseGreeting(request.Params.PrivateData)
	if err != nil {
		return err
	}
	return s.handshake(request.ID, o, func(params *cm.Params) (greeting, error) {
		if err := request.ID.Accept(params); err != nil {
			return peer, err
		}
		event, err := await(ctx, request.ID, cm.EventEstablished)
		if event != nil && event.Type == cm.EventDisconnected {
			// The confirmation was lost, and the peer has had its say and left.
			return peer, request.ID.Disconnect()
		}
		return peer, err
	})
}

// Accept returns the oldest connection. It has the listener's options, but blocks.
func (s *Socket) Accept() (*Socket, error) {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	b := s.backlog
	switch {
	case s.state != listening:
		return nil, unix.EINVAL
	case b.err != nil:
		return nil, b.err
	case len(b.ready) == 0:
		return nil, unix.EAGAIN
	}
	child := b.ready[0]
	if err := s.stack.enrol(child); err != nil {
		return nil, err
	}
	b.ready = slices.Delete(b.ready, 0, 1)
	<-b.places
	return child, nil
}
