package cm

import (
	"cmp"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/verbs"
)

// Every message of a stream is a WRITE with immediate, to the next bytes of the
// peer's ring. It takes one of the peer's receives, and its immediate gives credit.
const (
	ringSize   = 512 << 10
	maxMessage = 128 << 10
	// streamReceives is how many receives each end keeps posted.
	streamReceives = 256

	// The immediate: whether this ends the stream, the receives that have been posted
	// again, and the bytes that have been read, both since the last message.
	finishedBit   = 1 << 31
	receivesShift = 20
	receivesMask  = 1<<11 - 1
	bytesMask     = 1<<receivesShift - 1

	// Credit gets a message of its own when this much is owed.
	receivesOwed = streamReceives / 4
	bytesOwed    = ringSize / 4
	// Data leaves the peer's last receives for the end of the stream and for credit.
	// A whole ring draws no more than ringSize/bytesOwed messages of credit.
	spareReceives = 8
	// streamSendDepth allows for ACKs that lag behind the peer's credit.
	streamSendDepth = 2 * streamReceives
)

// window is the arithmetic of a stream's flow control. Bytes count from its start.
type window struct {
	// Of the bytes written, the peer's device has acknowledged some, and its
	// application has read and credited some.
	written, acknowledged, credited uint64
	unacknowledged                  int // messages
	// placed counts the bytes that a READ has proved the peer to have.
	placed uint64
	// held counts the bytes after those written that wait for the next message.
	held int
	// receivesTaken counts the peer's receives that it has not given back.
	receivesTaken int

	arrived, read, reported uint64
	reposted                int
	peerFinished            bool
}

// room returns how many of so many bytes may join the next message.
func (w *window) room(want int) int {
	if w.receivesTaken >= streamReceives-spareReceives || w.unacknowledged >= streamSendDepth-spareReceives {
		return 0
	}
	free := ringSize - (w.written - min(w.acknowledged, w.credited))
	return min(want, min(maxMessage, int(free), int(ringSize-w.written%ringSize))-w.held)
}

// owesCredit reports whether credit should go now, in a message of its own. One
// receive is kept for the end of the stream, and one more for a message that gives
// receives back, so that the two ends never both run out.
func (w *window) owesCredit(finished bool) bool {
	left := min(streamReceives-w.receivesTaken, streamSendDepth-w.unacknowledged)
	if !finished {
		left--
	}
	return left > 0 && w.reposted >= receivesOwed || left > 2 && w.read-w.reported >= bytesOwed
}

// send accounts for a message, and returns its immediate.
func (w *window) send(finished bool) uint32 {
	imm := uint32(w.reposted)<<receivesShift | uint32(w.read-w.reported)
	if finished {
		imm |= finishedBit
	}
	w.reposted, w.reported = 0, w.read
	w.written, w.held = w.written+uint64(w.held), 0
	w.receivesTaken++
	w.unacknowledged++
	return imm
}

// receive accounts for a message, and reports whether it keeps to the rules.
func (w *window) receive(size int, imm uint32) bool {
	arrived, credited := w.arrived+uint64(size), w.credited+uint64(imm&bytesMask)
	taken := w.receivesTaken - int(imm>>receivesShift&receivesMask)
	if arrived-w.reported > ringSize || credited > w.written || taken < 0 || w.peerFinished && size > 0 || w.reposted == streamReceives {
		return false
	}
	w.arrived, w.credited, w.receivesTaken = arrived, credited, taken
	w.reposted++
	w.peerFinished = w.peerFinished || imm&finishedBit != 0
	return true
}

// send posts a message, with whatever bytes are held.
func (s *Stream) send(finished bool) {
	offset, size := int(s.window.written%ringSize), s.window.held
	wr := verbs.SendWR{Op: verbs.WriteImm, Imm: s.window.send(finished), Remote: s.peerRing.At(offset)}
	if messages := s.signals.next(size, s.writeClosed, mono.Now()); messages > 0 {
		// The ID says how far the stream has got, and by how many messages.
		wr.ID = s.window.written*signalEvery + uint64(messages-1)
	} else {
		wr.Flags = verbs.Unsignaled
	}
	if size > 0 {
		wr.Local = s.queues.Outbound.Slice(offset, size)
	}
	if _, err := s.queues.QP.PostSend(wr); err != nil {
		s.fail(err)
	}
}

// delivered waits for the messages that are on their way, and returns how many bytes the
// peer's device is known to have. With iWARP a completion only says that TCP has them,
// so that takes an empty READ.
func (s *Stream) delivered() uint64 {
	w := &s.window
	drain := func() {
		for w.unacknowledged > 0 && s.broken == nil {
			s.wait()
		}
	}
	drain()
	// Credit proves as much as an ACK, which the peer's disconnect may have overtaken.
	if s.host.iwarp == nil {
		return max(w.acknowledged, w.credited)
	}
	if w.credited < w.written && s.broken == nil {
		w.unacknowledged++
		if _, err := s.queues.QP.PostSend(verbs.SendWR{ID: w.written, Op: verbs.Read, Remote: s.peerRing.At(0)}); err != nil {
			s.fail(err)
		}
		drain()
	}
	return max(w.placed, w.credited)
}

func (s *Stream) flush() {
	if s.window.held > 0 && s.broken == nil {
		s.send(false)
	}
}

func (s *Stream) returnCredit() {
	if s.broken == nil && !s.released && s.window.owesCredit(s.writeClosed) {
		s.send(false)
	}
}

var errProtocol = fail(unix.EPROTO, "the peer broke the stream's flow control")

func (s *Stream) complete(done []verbs.Completion) {
	taken := 0
	for i := range done {
		switch c := &done[i]; {
		case c.Status != verbs.Success:
			s.fail(s.explain(c.Status))
		case c.Op == verbs.WriteImm:
			s.window.acknowledged = c.ID / signalEvery
			s.window.unacknowledged -= int(c.ID%signalEvery) + 1
		case c.Op == verbs.Read:
			s.window.placed = c.ID
			s.window.unacknowledged--
		case c.Op == verbs.RecvWriteImm && s.window.receive(c.Len, c.Imm):
			taken++
		default:
			s.fail(errProtocol)
		}
	}
	if taken > 0 && s.broken == nil {
		if err := s.queues.PostReceives(taken); err != nil {
			s.fail(err)
		}
	}
	s.returnCredit()
}

// explain says why work has failed.
func (s *Stream) explain(status verbs.Status) error {
	if s.broken != nil {
		return s.broken
	}
	return cmp.Or(s.queues.Explain(status), ErrDisconnected)
}

func (s *Stream) fail(cause error) {
	if s.broken == nil {
		s.broken = cause
		s.interrupt()
	}
}
