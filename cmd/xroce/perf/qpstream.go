package perf

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

const (
	// streamMessage is more than a stock peer ever sends at once.
	streamMessage = 256
	streamDepth   = 8
	// probeInterval is how often a silent peer is asked whether it is still there.
	probeInterval = 2 * time.Second
)

// qpStream carries bytes as SENDs. Read may run beside Write and Close, and
// closing its device frees it.
type qpStream struct {
	qp               *verbs.QP
	conn             *cm.Conn
	sends, receives  *verbs.CQ
	buffers          *verbs.MR
	unread, received []byte
}

func newQPStream(dev *verbs.Device) (*qpStream, error) {
	pd, err := dev.NewPD()
	if err != nil {
		return nil, err
	}
	s := &qpStream{}
	if s.buffers, err = pd.Alloc(streamDepth*streamMessage, verbs.LocalWrite); err != nil {
		return nil, err
	}
	if s.sends, err = dev.NewCQ(streamDepth); err != nil {
		return nil, err
	}
	if s.receives, err = dev.NewCQ(streamDepth); err != nil {
		return nil, err
	}
	s.qp, err = pd.NewQP(verbs.QPConfig{
		SendCQ: s.sends, RecvCQ: s.receives, SendDepth: streamDepth, RecvDepth: streamDepth, MaxInline: streamMessage,
	})
	return s, err
}

// stock posts every receive, after discarding those that a refused connection flushed.
func (s *qpStream) stock() error {
	_, err := s.receives.Poll(make([]verbs.Completion, streamDepth))
	for slot := range streamDepth {
		err = errors.Join(err, s.offer(slot))
	}
	return err
}

func (s *qpStream) offer(slot int) error {
	_, err := s.qp.PostRecv(verbs.RecvWR{ID: uint64(slot), Local: s.buffers.Slice(slot*streamMessage, streamMessage)})
	return err
}

// await returns the next completion on a CQ.
func (s *qpStream) await(ctx context.Context, cq *verbs.CQ) (verbs.Completion, error) {
	var done [1]verbs.Completion
	if _, err := cq.Wait(ctx, done[:]); err != nil {
		return done[0], err
	}
	if done[0].Status != verbs.ErrFlushed {
		return done[0], done[0].Err()
	}
	// The QP has failed by itself, or else the CM has disconnected it.
	info, err := s.qp.Query()
	return done[0], cmp.Or(err, info.Err, io.EOF)
}

func (s *qpStream) Read(b []byte) (int, error) {
	for len(s.unread) == 0 {
		if err := s.receive(); err != nil {
			return 0, err
		}
	}
	n := copy(b, s.unread)
	s.unread = s.unread[n:]
	return n, nil
}

// receive takes the next message. While there is none it probes with an empty
// WRITE, which the peer's program never sees, and which fails the QP if the
// peer's host has vanished.
func (s *qpStream) receive() error {
	ctx, cancel := context.WithTimeout(context.Background(), probeInterval)
	defer cancel()
	message, err := s.await(ctx, s.receives)
	if errors.Is(err, context.DeadlineExceeded) {
		if _, err = s.qp.PostSend(verbs.SendWR{Op: verbs.Write, Flags: verbs.Unsignaled}); errors.Is(err, verbs.ErrQueueFull) {
			return nil // enough probes are on their way
		}
		return err
	}
	if err != nil {
		return err
	}
	slot := int(message.ID)
	s.received = append(s.received[:0], s.buffers.Bytes()[slot*streamMessage:][:message.Len]...)
	s.unread = s.received
	return s.offer(slot)
}

// Write returns once the peer has acknowledged, so that Close loses nothing.
func (s *qpStream) Write(b []byte) (n int, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), stallTimeout)
	defer cancel()
	for n < len(b) {
		message := b[n:min(len(b), n+streamMessage)]
		if _, err := s.qp.PostSend(verbs.SendWR{Op: verbs.Send, Inline: message}); err != nil {
			return n, err
		}
		if _, err := s.await(ctx, s.sends); err != nil {
			return n, err
		}
		n += len(message)
	}
	return n, nil
}

func (s *qpStream) Close() error { return s.conn.Close() }
