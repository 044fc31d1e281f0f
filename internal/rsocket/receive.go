package rsocket

import (
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

var errProtocol = fmt.Errorf("the peer broke the flow control of rsockets: %w", unix.EPROTO)

// complete takes a completion. After a run of them comes settle.
func (c *conn) complete(done *verbs.Completion) {
	switch {
	case c.broken != nil:
	case !c.started:
		c.early = append(c.early, *done)
	case done.Status != verbs.Success:
		c.fail(c.explain(done.Status))
	case done.Op != verbs.Recv && done.Op != verbs.RecvWriteImm:
		c.ring.completed = markOf(done.ID)
	case c.receiveCompleted(done):
		c.taken++
	default:
		c.fail(errProtocol)
	}
}

func (c *conn) explain(status verbs.Status) error {
	cause := cmp.Or(c.queues.Explain(status), cm.ErrDisconnected)
	if _, carried := errors.AsType[unix.Errno](cause); !carried {
		return fmt.Errorf("%w: %w", unix.ECONNRESET, cause)
	}
	return cause
}

func (c *conn) receiveCompleted(done *verbs.Completion) bool {
	if done.Op == verbs.RecvWriteImm {
		return !c.bySend && c.receive(message(done.Imm), done.Len)
	}
	if done.Len != messageSize {
		return false
	}
	m := message(c.peer.order.Uint32(c.queues.Received(done)))
	return c.receive(m, c.presumedLength(m))
}

// presumedLength stands in for that of a WRITE that made no completion. A buffer may be
// noticed before its own message, since its length is the last of it to be placed.
func (c *conn) presumedLength(m message) int {
	switch {
	case m.kind() == dataMessage:
		return m.argument()
	case m.kind() == iomapMessage:
		return mappingSize
	case m.kind() == creditMessage && parseSGE(c.nextSGE(), ownOrder).Len > 0:
		return sgeSize
	default:
		return 0
	}
}

func (c *conn) nextSGE() []byte { return c.tables()[c.out.next*sgeSize:][:sgeSize] }

// receive takes a message with so long a payload, and reports whether it keeps to the rules.
func (c *conn) receive(m message, length int) bool {
	switch m.kind() {
	case dataMessage:
		return c.theirs == open && length == m.argument() && c.in.arrive(length)
	case creditMessage:
		if length == sgeSize {
			buffer := parseSGE(c.nextSGE(), ownOrder)
			clear(c.nextSGE())
			return c.out.offer(buffer) && c.out.credit(uint16(m))
		}
		return length == 0 && c.out.credit(uint16(m))
	case iomapMessage:
		return length == mappingSize && c.receiveMapping(m.argument())
	case controlMessage:
		if m == shutdownMessage {
			c.theirs = max(c.theirs, shutDown)
		}
		if m == disconnectMessage {
			c.theirs = disconnected
		}
		return length == 0
	default:
		return false
	}
}
