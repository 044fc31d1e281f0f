package handshake

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"
	"time"
)

// ErrGone says that the connection to the peer has ended.
var ErrGone = errors.New("the peer went away")

// PeerError is why an xroce peer gave up, in its own words.
type PeerError string

func (f PeerError) Error() string {
	return "the peer failed: " + strconv.Quote(string(f))
}

// Between two xroce ends, everything after the greeting travels in frames of a
// kind, a 16-bit length and a body, so that a failure can be told at any point.
const (
	frameData byte = iota
	frameFailure
	frameHeaderSize = 3
)

// answerLimit is how long a peer may take over a step that moves no test data.
// It allows for allocating some gigabytes of device memory.
const answerLimit = 60 * time.Second

// Peer is the other end of a test. It is not safe for concurrent use.
type Peer struct {
	stream io.ReadWriteCloser
	format Format
	client bool
	xroce  bool

	// A goroutine keeps reading, so that a loop that moves data learns of the
	// peer's next message, or its death, with no system call.
	chunks  chan []byte
	unread  []byte
	closing chan struct{}
	ended   chan struct{}
	cause   error // written before ended is closed
}

func newPeer(stream io.ReadWriteCloser, format Format, client bool) *Peer {
	p := &Peer{
		stream: stream, format: format, client: client,
		chunks: make(chan []byte, 16), closing: make(chan struct{}), ended: make(chan struct{}),
	}
	go func() {
		defer close(p.ended)
		p.cause = p.pump()
	}()
	return p
}

// Xroce reports whether the peer is xroce perf and not a stock tool.
func (p *Peer) Xroce() bool { return p.xroce }

// Spoke reports whether a message waits to be read.
func (p *Peer) Spoke() bool { return len(p.unread) > 0 || len(p.chunks) > 0 }

// Err returns nil while the connection lasts, then ErrGone or a PeerError.
func (p *Peer) Err() error {
	select {
	case <-p.ended:
		return p.cause
	default:
		return nil
	}
}

// Await sleeps until a message waits, for as long as the connection lasts.
func (p *Peer) Await(ctx context.Context) error {
	if len(p.unread) > 0 {
		return nil
	}
	return p.more(ctx)
}

// Linger waits for the peer to close the connection, for at most limit.
func (p *Peer) Linger(ctx context.Context, limit time.Duration) {
	select {
	case <-p.ended:
	case <-ctx.Done():
	case <-time.After(limit):
	}
}

// Fail tells an xroce peer why this end gives up.
func (p *Peer) Fail(reason error) {
	if p.xroce && p.Err() == nil {
		_ = p.writeFrame(frameFailure, []byte(reason.Error())) // the peer may be gone too
	}
}

// Close ends the connection.
func (p *Peer) Close() error {
	close(p.closing)
	err := p.stream.Close()
	<-p.ended
	return err
}

func (p *Peer) pump() error {
	chunk := make([]byte, versionSize)
	_, err := io.ReadFull(p.stream, chunk)
	next := p.readBytes
	if isXroce(chunk) {
		next = p.readFrame
	}
	for ; err == nil; chunk, err = next() {
		select {
		case p.chunks <- chunk:
		case <-p.closing:
			return ErrGone
		}
	}
	if _, ok := errors.AsType[PeerError](err); ok {
		return err
	}
	return gone(err)
}

func gone(err error) error {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%w: see its output, and give both ends the same test and flags", ErrGone)
	}
	return fmt.Errorf("%w (%w): see its output, and check the network", ErrGone, err)
}

func (p *Peer) readBytes() ([]byte, error) {
	chunk := make([]byte, textKeySize)
	n, err := io.ReadAtLeast(p.stream, chunk, 1)
	return chunk[:n], err
}

func (p *Peer) readFrame() ([]byte, error) {
	var header [frameHeaderSize]byte
	if _, err := io.ReadFull(p.stream, header[:]); err != nil {
		return nil, err
	}
	body := make([]byte, binary.BigEndian.Uint16(header[1:]))
	if _, err := io.ReadFull(p.stream, body); err != nil {
		return nil, err
	}
	if header[0] != frameData {
		return nil, PeerError(body)
	}
	return body, nil
}

// more adds the next chunk to what is unread.
func (p *Peer) more(ctx context.Context) error {
	select {
	case chunk := <-p.chunks:
		p.unread = append(p.unread, chunk...)
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-p.ended:
		if len(p.chunks) == 0 {
			return p.cause
		}
		p.unread = append(p.unread, <-p.chunks...)
	}
	return nil
}

func (p *Peer) read(ctx context.Context, n int) ([]byte, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, answerLimit,
		fmt.Errorf("the peer has not answered for %v: give both ends the same test and flags", answerLimit))
	defer cancel()
	for len(p.unread) < n {
		if err := p.more(ctx); err != nil {
			return nil, err
		}
	}
	message := p.unread[:n:n]
	p.unread = p.unread[n:]
	return message, nil
}

func (p *Peer) write(message []byte) error {
	if p.xroce {
		return p.writeFrame(frameData, message)
	}
	return p.writeBytes(message)
}

func (p *Peer) writeFrame(kind byte, body []byte) error {
	body = body[:min(len(body), math.MaxUint16)]
	return p.writeBytes(append(binary.BigEndian.AppendUint16([]byte{kind}, uint16(len(body))), body...))
}

func (p *Peer) writeBytes(b []byte) error {
	if _, err := p.stream.Write(b); err != nil {
		// What the peer said last explains more than a broken pipe does.
		p.Linger(context.Background(), 100*time.Millisecond)
		if cause := p.Err(); cause != nil {
			return cause
		}
		return gone(err)
	}
	return nil
}

// exchange is perftest's one move: the client writes, and the server answers
// with as many bytes.
func (p *Peer) exchange(ctx context.Context, mine []byte) ([]byte, error) {
	if p.client {
		if err := p.write(mine); err != nil {
			return nil, err
		}
		return p.read(ctx, len(mine))
	}
	theirs, err := p.read(ctx, len(mine))
	if err != nil {
		return nil, err
	}
	return theirs, p.write(mine)
}
