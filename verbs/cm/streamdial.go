package cm

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/bytestream"
	"github.com/xroce/xroce/verbs"
)

// streamMagic starts the private data of both ends, and its last byte is the
// version. The address and the key of the sender's ring follow.
const streamMagic = "xrs\x01"

var errNotStream = fail(unix.EPROTO, "the peer does not speak this version of xroce's streams")

var streamConfig = bytestream.Config{
	Inbound: ringSize, Outbound: ringSize, SendDepth: streamSendDepth, RecvDepth: streamReceives, MaxInline: 1,
}

func greeting(ring *verbs.MR) []byte {
	b := binary.BigEndian.AppendUint64([]byte(streamMagic), ring.Addr())
	return binary.BigEndian.AppendUint32(b, uint32(ring.Key()))
}

func parseGreeting(b []byte) (ring verbs.Region, ok bool) {
	if len(b) < len(streamMagic)+8+4 {
		return ring, false
	}
	ring = verbs.Region{Addr: binary.BigEndian.Uint64(b[4:]), Len: ringSize, Key: verbs.Key(binary.BigEndian.Uint32(b[12:]))}
	return ring, string(b[:4]) == streamMagic
}

// startStream has connect join a new QP on the ID's device to the peer. If it
// fails, it closes the ID.
func (id *ID) startStream(connect func(*verbs.QP, Options) (*Conn, error)) (*Stream, error) {
	h := id.host
	device, err := h.Device(id.Interface())
	var queues *bytestream.Queues
	if err == nil {
		queues, err = bytestream.NewQueues(device, streamConfig)
	}
	if err != nil {
		return nil, errors.Join(err, id.Close())
	}
	conn, err := connect(queues.QP, Options{PrivateData: greeting(queues.Inbound), ACKTimeout: h.streamACKTimeout()})
	if err != nil {
		return nil, errors.Join(err, queues.Close())
	}
	ring, ok := parseGreeting(conn.Peer().PrivateData)
	s := &Stream{host: h, conn: conn, queues: queues, local: Addr{conn.LocalAddr()}, peer: Addr{conn.RemoteAddr()}, peerRing: ring}
	s.changed.L = &s.mu
	s.burst = bytestream.NewBurst(&s.mu, s.flush)
	s.poll, s.cancelPoll = context.WithCancel(context.Background())
	if err = errNotStream; ok {
		err = h.adopt(s)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close(), queues.Close())
	}
	return s, nil
}

// DialStream connects to a ListenStream at "host:port".
func (h *Host) DialStream(ctx context.Context, address string) (*Stream, error) {
	id, err := h.reach(ctx, address, verbs.RC, nil, netip.Addr{})
	if err != nil {
		return nil, dialError(address, err)
	}
	s, err := id.startStream(func(qp *verbs.QP, options Options) (*Conn, error) { return id.dial(ctx, qp, options) })
	return s, dialError(address, err)
}

// maxHandshakes bounds the streams that a listener is setting up or holds for Accept.
const maxHandshakes = 128

// StreamListener is a net.Listener whose connections are of type *Stream. Like a
// TCP listener it completes handshakes by itself, so a slow peer delays no other.
type StreamListener struct {
	host     *Host
	listener *Listener
	ready    chan *Stream
	open     context.Context
	shut     context.CancelCauseFunc
	workers  sync.WaitGroup
}

// ListenStream is Listen for streams.
func (h *Host) ListenStream(address string) (*StreamListener, error) {
	listener, err := h.Listen(address)
	if err != nil {
		return nil, err
	}
	l := &StreamListener{host: h, listener: listener, ready: make(chan *Stream)}
	l.open, l.shut = context.WithCancelCause(context.Background())
	l.workers.Go(l.serve)
	if err := h.adopt(l); err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func (l *StreamListener) serve() {
	handshakes := make(chan struct{}, maxHandshakes)
	for {
		handshakes <- struct{}{} // closing ends them all
		request, err := l.listener.Accept(l.open)
		if err != nil {
			l.shut(err)
			return
		}
		l.workers.Go(func() {
			l.handshake(request)
			<-handshakes
		})
	}
}

// handshake leaves its failures for the peer to report.
func (l *StreamListener) handshake(request *Request) {
	if _, ok := parseGreeting(request.Peer().PrivateData); !ok {
		_ = request.Reject(nil)
		return
	}
	s, err := request.id.startStream(func(qp *verbs.QP, options Options) (*Conn, error) { return request.Accept(l.open, qp, options) })
	if err != nil {
		return
	}
	select {
	case l.ready <- s:
	case <-l.open.Done():
		_ = s.Close()
	}
}

// Accept returns the next *Stream.
func (l *StreamListener) Accept() (net.Conn, error) {
	select {
	case s := <-l.ready:
		return s, nil
	case <-l.open.Done():
		return nil, &net.OpError{Op: "accept", Net: l.Addr().Network(), Addr: l.Addr(), Err: context.Cause(l.open)}
	}
}

// Addr returns the listener's Addr.
func (l *StreamListener) Addr() net.Addr { return Addr{l.listener.Addr()} }

// Close frees the port, and closes the streams that Accept has not returned.
func (l *StreamListener) Close() error {
	l.shut(errClosed)
	err := l.listener.Close()
	l.workers.Wait()
	l.host.disown(l)
	return err
}
