package rsocket

import (
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
)

// maxMessage lets the peer read the start of a long write while the rest is sent.
const maxMessage = 64 << 10

// Send takes as much of the buffers as the peer has room for. Unless that is all of
// them, the error says why, which is EAGAIN if there may be room later.
func (s *Socket) Send(buffers ...[]byte) (n int, err error) {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	c, err := s.connection()
	if err != nil {
		return 0, err
	}
	for _, p := range buffers {
		for len(p) > 0 {
			room, err := c.makeRoom(c.room)
			if err != nil {
				return n, err
			}
			copied := copy(c.queues.Outbound.Bytes()[c.ring.head+c.held:][:room], p)
			c.held += copied
			n += copied
			p = p[copied:]
			if copied == room {
				c.flush()
			}
		}
	}
	c.burst.Wrote()
	return n, c.sendError()
}

// room returns how many bytes may join the next data message.
func (c *conn) room() int {
	if c.held == 0 && c.iomap.pending() { // the program may be about to announce them
		return 0
	}
	return min(maxMessage, c.out.room(), c.ring.room()) - c.held
}

// makeRoom returns what room gives, after a look at the CQ if that is nothing.
func (c *conn) makeRoom(room func() int) (int, error) {
	n := room()
	if n <= 0 {
		c.flush()
		c.queue.progress()
		n = room()
	}
	if err := c.sendError(); err != nil {
		return 0, err
	}
	if n <= 0 {
		return 0, unix.EAGAIN
	}
	return n, nil
}

func (c *conn) sendError() error {
	switch {
	case c.ours != open:
		return unix.EPIPE
	case c.theirs == disconnected:
		return unix.ECONNRESET
	default:
		return c.broken
	}
}

// flush sends the bytes that are held, which had room when they were taken.
func (c *conn) flush() {
	size := c.held
	c.held = 0
	if size == 0 || !c.alive() {
		return
	}
	c.post(&verbs.SendWR{
		Op: verbs.WriteImm, Imm: uint32(dataMessage | message(size)),
		Local: c.queues.Outbound.Slice(c.ring.head, size), Remote: c.out.take(size),
	}, false)
}

// Recv fills the buffers with what has arrived. At the end of the stream it returns 0
// and no error. If the connection breaks, what had arrived comes before the error.
func (s *Socket) Recv(buffers ...[]byte) (int, error) {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	n, err := s.peek(buffers)
	if n > 0 {
		s.conn.in.read += uint64(n)
		s.conn.sendCredit()
	}
	return n, err
}

// Peek is Recv that leaves the bytes to be read again.
func (s *Socket) Peek(buffers ...[]byte) (int, error) {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	return s.peek(buffers)
}

func (s *Socket) peek(buffers [][]byte) (int, error) {
	c, err := s.connection()
	if err != nil {
		return 0, err
	}
	c.burst.End()
	wanted := 0
	for _, p := range buffers {
		wanted += len(p)
	}
	if c.in.unread() < wanted {
		c.queue.progress()
	}
	switch {
	case c.in.unread() > 0 || wanted == 0:
		return c.copyOut(buffers), nil
	case c.theirs != open || s.readClosed:
		return 0, nil
	case c.broken != nil:
		return 0, c.broken
	default:
		return 0, unix.EAGAIN
	}
}

func (c *conn) copyOut(buffers [][]byte) (n int) {
	ring := c.queues.Inbound.Bytes()[:c.in.size()]
	for _, p := range buffers {
		p = p[:min(len(p), c.in.unread()-n)]
		beforeWrap := copy(p, ring[c.in.offset(c.in.read+uint64(n)):])
		copy(p[beforeWrap:], ring)
		n += len(p)
	}
	return n
}

// events returns what a connected socket is ready for, as TCP's would be.
func (c *conn) events(readClosed bool) (ready Events) {
	ended := c.theirs != open || c.broken != nil || readClosed
	unwritable := c.sendError() != nil
	if ended {
		ready |= Readable | ReadHangUp
	}
	if c.in.unread() > 0 {
		ready |= Readable
	}
	if unwritable || c.room() > 0 {
		ready |= Writable
	}
	// Programs take this for a failure, so it waits until they have read everything.
	if ended && unwritable && c.in.unread() == 0 {
		ready |= HangUp
	}
	if unwritable || c.ring.room() > 0 {
		ready |= WritableAt
	}
	if c.delivered() {
		ready |= Delivered
	}
	return ready
}
