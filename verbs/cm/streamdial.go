package cm

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
)

// streamMagic starts the private data of both ends, and its last byte is the
// version. The address and the key of the sender's ring follow.
const streamMagic = "xrs\x01"

var errNotStream = fail(unix.EPROTO, "the peer does not speak this version of xroce's streams")

// streamQueues is what a Stream has on its device. A PD of its own keeps other
// peers out of its ring.
type streamQueues struct {
	cq                *verbs.CQ
	qp                *verbs.QP
	inbound, outbound *verbs.MR
	made              []io.Closer
}

func newStreamQueues(device *verbs.Device) (_ *streamQueues, err error) {
	q := &streamQueues{}
	defer func() {
		if err != nil {
			err = errors.Join(err, q.close())
		}
	}()
	pd, err := device.NewPD()
	if err != nil {
		return nil, err
	}
	q.made = append(q.made, pd)
	if q.inbound, err = pd.Alloc(ringSize, verbs.LocalWrite|verbs.RemoteWrite); err != nil {
		return nil, err
	}
	q.made = append(q.made, q.inbound)
	if q.outbound, err = pd.Alloc(ringSize, 0); err != nil {
		return nil, err
	}
	q.made = append(q.made, q.outbound)
	if q.cq, err = device.NewCQ(streamSendDepth + streamReceives); err != nil {
		return nil, err
	}
	q.made = append(q.made, q.cq)
	q.qp, err = pd.NewQP(verbs.QPConfig{
		SendCQ: q.cq, RecvCQ: q.cq, SendDepth: streamSendDepth, RecvDepth: streamReceives, MaxBuffers: 1, MaxInline: 1,
	})
	if err != nil {
		return nil, err
	}
	q.made = append(q.made, q.qp)
	if err := q.qp.Init(); err != nil {
		return nil, err
	}
	if _, err := q.qp.PostRecv(make([]verbs.RecvWR, streamReceives)...); err != nil {
		return nil, err
	}
	return q, nil
}

func (q *streamQueues) close() (err error) {
	for _, object := range slices.Backward(q.made) {
		err = errors.Join(err, object.Close())
	}
	return err
}

func (q *streamQueues) greeting() []byte {
	b := binary.BigEndian.AppendUint64([]byte(streamMagic), q.inbound.Addr())
	return binary.BigEndian.AppendUint32(b, uint32(q.inbound.Key()))
}

// parseGreeting takes private data, which is always long enough.
func parseGreeting(b []byte) (ring verbs.Region, ok bool) {
	ring = verbs.Region{Addr: binary.BigEndian.Uint64(b[4:]), Len: ringSize, Key: verbs.Key(binary.BigEndian.Uint32(b[12:]))}
	return ring, string(b[:4]) == streamMagic
}

// startStream has connect join a new QP on the ID's device to the peer. If it
// fails, it closes the ID.
func (id *ID) startStream(connect func(*verbs.QP, Options) (*Conn, error)) (*Stream, error) {
	h := id.host
	device, err := h.Device(id.Interface())
	var queues *streamQueues
	if err == nil {
		queues, err = newStreamQueues(device)
	}
	if err != nil {
		return nil, errors.Join(err, id.Close())
	}
	conn, err := connect(queues.qp, Options{PrivateData: queues.greeting()})
	if err != nil {
		return nil, errors.Join(err, queues.close())
	}
	ring, ok := parseGreeting(conn.Peer().PrivateData)
	s := &Stream{host: h, conn: conn, streamQueues: queues, local: Addr{conn.LocalAddr()}, peer: Addr{conn.RemoteAddr()}, peerRing: ring}
	s.changed.L = &s.mu
	s.poll, s.cancelPoll = context.WithCancel(context.Background())
	if err = errNotStream; ok {
		err = h.adopt(s)
	}
	if err != nil {
		return nil, errors.Join(err, conn.Close(), queues.close())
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
