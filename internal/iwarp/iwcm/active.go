package iwcm

import (
	"errors"
	"fmt"
	"io"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/rdma"
)

// earlyPause is the time between tries of a port that may listen again.
const earlyPause = 10 * time.Millisecond

// Connect asks a peer for a connection. An event tells the outcome.
func (e *Endpoint) Connect(peer netip.AddrPort, ours Offer) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.peer = peer
	if e.unparked {
		e.socket.hangUp()
		if err := e.bind(); err != nil {
			e.fail(Event{Type: Failed, Err: err})
			return
		}
	}
	e.manager.workers.Go(func() {
		reply, err := e.ask(ours, 2)
		for until := time.Now().Add(relistenTime); errors.Is(err, unix.ECONNREFUSED) && time.Now().Before(until); {
			if e.manager.listeners.count(peer, 0) <= 0 || !e.renewSocket() {
				break
			}
			time.Sleep(earlyPause)
			reply, err = e.ask(ours, 2)
		}
		// That is how a responder refuses a revision that it does not know (RFC 6581 section 10).
		if hungUp(err) && e.renewSocket() {
			reply, err = e.ask(ours, 1)
		}
		e.mu.Lock()
		defer e.mu.Unlock()
		switch {
		case e.closed:
		case err != nil:
			e.fail(explain(peer, err))
		case reply.Reject:
			e.fail(Event{Type: Rejected, Peer: offerOf(&reply)})
		default:
			e.establish(ours, &reply)
		}
	})
}

func hungUp(err error) bool {
	return errors.Is(err, io.EOF) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, unix.EPIPE)
}

func (e *Endpoint) renewSocket() bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.socket.hangUp()
	return !e.closed && e.bind() == nil
}

// ask runs without e.mu. Closing the endpoint ends it.
func (e *Endpoint) ask(ours Offer, revision uint8) (reply wire.Startup, err error) {
	s, m := e.socket, e.manager
	if err := errors.Join(s.SetDeadline(time.Now().Add(m.patience())), s.tune(ours.TrafficClass, m.patience())); err != nil {
		return reply, err
	}
	if err := s.connect(e.peer); err != nil {
		return reply, err
	}
	frame := request(ours, revision, !m.NoCRC)
	if _, err := s.Write(frame.Append(nil)); err != nil {
		return reply, err
	}
	reply, err = wire.ReadStartup(s)
	if err == nil && (!reply.Reply || !reply.Reject && (reply.Revision == 0 || reply.Revision > revision)) {
		err = fmt.Errorf("%w: it does not answer revision %d", wire.ErrNotMPA, revision)
	}
	return reply, err
}

func explain(peer netip.AddrPort, err error) Event {
	switch {
	case errors.Is(err, unix.ECONNREFUSED):
		return Event{Type: Refused}
	case errors.Is(err, os.ErrDeadlineExceeded), errors.Is(err, unix.ETIMEDOUT):
		err = rdma.Errorf(unix.ETIMEDOUT, "%s does not answer; check that an iWARP program accepts there, and that the TCP port is open", peer)
		return Event{Type: Unreachable, Err: err}
	case errors.Is(err, unix.EHOSTUNREACH), errors.Is(err, unix.ENETUNREACH):
		return Event{Type: Unreachable, Err: err}
	case hungUp(err), errors.Is(err, io.ErrUnexpectedEOF):
		// A forwarded port with nothing behind it does so too.
		return Event{Type: Refused, Err: rdma.Errorf(unix.ECONNREFUSED, "%s closed the connection with no MPA reply; check that an iWARP program listens there", peer)}
	case errors.Is(err, wire.ErrNotMPA):
		return Event{Type: Failed, Err: rdma.Errorf(unix.EPROTO, "what %s sent is %w; check that an iWARP program listens there", peer, err)}
	default:
		return Event{Type: Failed, Err: err}
	}
}

func (e *Endpoint) fail(event Event) {
	if e.socket.File != nil {
		e.socket.hangUp()
	}
	e.Notify(event)
}

func (e *Endpoint) establish(ours Offer, reply *wire.Startup) {
	terms, err := conclude(reply, ours, !e.manager.NoCRC)
	if cause, refused := errors.AsType[wire.Cause](err); refused {
		framing := wire.Framing{CRC: terms.CRC, Markers: terms.Markers}
		_, _ = e.socket.Write(framing.AppendTerminate(nil, cause, nil)) // the connection ends anyway
		err = rdma.Errorf(unix.EPROTO, "the reply of %s cannot be met: %w", e.peer, cause)
	} else {
		err = e.handOver(ours, offerOf(reply), terms, nil)
	}
	if err != nil {
		e.fail(Event{Type: Failed, Err: err})
	}
}
