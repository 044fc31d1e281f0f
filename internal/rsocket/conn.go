package rsocket

import (
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/bytestream"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// A conn runs the protocol on one QP. It is guarded by its Stack's mu.
type conn struct {
	queues *bytestream.Queues
	queue  *queue
	// changed follows whatever may have made the socket ready.
	changed func()

	// started is set with peer. Completions that overtake its greeting wait in early.
	started bool
	peer    greeting
	early   []verbs.Completion

	in recvWindow
	// taken counts the receives that are yet to be posted again.
	taken int
	out   sendWindow
	ring  sendRing
	// held counts the bytes at the ring's head that wait for the next data message.
	held  int
	burst *bytestream.Burst
	iomap iomap
	// entry is where the inline payload of a message is made.
	entry [mappingSize]byte

	ours, theirs ending
	// last is the request that told the peer of ours.
	last mark
	// broken is why the QP has stopped.
	broken error
}

// An ending is how much of a connection one end has given up.
type ending uint8

const (
	open ending = iota
	shutDown
	disconnected
)

// spareReceives are for the messages that need no credit.
const spareReceives = 16

// Inbound memory is the ring, and then the tables.
func (c *conn) tables() []byte { return c.queues.Inbound.Bytes()[c.in.size():] }

func (c *conn) inbound(offset int, length uint64) verbs.Region {
	mr := c.queues.Inbound
	return verbs.Region{Addr: mr.Addr() + uint64(offset), Len: length, Key: mr.Key()}
}

func (c *conn) greeting() greeting {
	return greeting{
		order: ownOrder, credits: c.in.credits, mappings: len(c.iomap.theirs),
		sgl: c.inbound(c.in.size(), sglEntries), buffer: c.inbound(0, c.in.half),
	}
}

// start follows the handshake.
func (c *conn) start(peer greeting) {
	c.started = true
	c.peer = peer
	c.out = newSendWindow(peer)
	for i := range c.early {
		c.complete(&c.early[i])
	}
	c.early = nil
	c.settle()
}

var errProtocol = fmt.Errorf("the peer broke the flow control of rsockets: %w", unix.EPROTO)

// complete takes a completion. After a run of them comes settle.
func (c *conn) complete(done *verbs.Completion) {
	switch {
	case c.broken != nil:
	case !c.started:
		c.early = append(c.early, *done)
	case done.Status != verbs.Success:
		c.fail(c.explain(done.Status))
	case done.Op == verbs.Write || done.Op == verbs.WriteImm:
		c.ring.completed = markOf(done.ID)
	case done.Op == verbs.RecvWriteImm && c.receive(message(done.Imm), done.Len):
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

// receive takes a message with so long a payload, and reports whether it keeps to the rules.
func (c *conn) receive(m message, length int) bool {
	switch m.kind() {
	case dataMessage:
		return c.theirs == open && length == m.argument() && c.in.arrive(length)
	case creditMessage:
		if length == sgeSize {
			buffer := parseSGE(c.tables()[c.out.next*sgeSize:], ownOrder)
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

// settle sends what completions have made due or possible, and tells the socket.
func (c *conn) settle() {
	if !c.started {
		return
	}
	if err := c.queues.PostReceives(c.taken); err != nil {
		c.fail(err)
	}
	c.taken = 0
	c.sendCredit()
	c.sendMappings()
	c.changed()
}

// alive reports whether the peer still takes messages.
func (c *conn) alive() bool {
	over := max(c.ours, c.theirs) == disconnected || min(c.ours, c.theirs) == shutDown
	return c.broken == nil && !over
}

func (c *conn) sendCredit() {
	for (c.in.owesBuffer() || c.in.owesCredit()) && c.alive() && c.ring.hasControlRoom() {
		wr := verbs.SendWR{Op: verbs.WriteImm, Imm: uint32(c.in.credit())}
		if c.in.owesBuffer() {
			offset, earlier := c.in.offer()
			putSGE(c.entry[:], c.peer.order, c.inbound(offset, c.in.half))
			wr.Inline = c.entry[:sgeSize]
			wr.Remote = c.peer.sgl.At(int(earlier%c.peer.sgl.Len) * sgeSize)
		}
		c.post(&wr, false)
	}
}

// post sends a request, whose Local is empty or is the next bytes of the ring.
func (c *conn) post(wr *verbs.SendWR, signal bool) {
	if due := c.ring.push(wr.Local.Len); !due && !signal {
		wr.Flags = verbs.Unsignaled
	}
	wr.ID = c.ring.posted.id()
	if _, err := c.queues.QP.PostSend(*wr); err != nil {
		c.fail(err)
	}
}

// probe has the peer's device show that it is there. Its program sees nothing.
func (c *conn) probe() {
	if c.alive() && c.ring.hasControlRoom() {
		c.post(&verbs.SendWR{Op: verbs.Write}, true)
	}
}

// end tells the peer, after all that was sent, that this end gives up so much.
func (c *conn) end(how ending) {
	if how <= c.ours {
		return
	}
	c.flush()
	if c.alive() {
		m := shutdownMessage
		if how == disconnected {
			m = disconnectMessage
		}
		c.post(&verbs.SendWR{Op: verbs.WriteImm, Imm: uint32(m)}, true)
		c.last = c.ring.posted
	}
	c.ours = how
	c.changed()
}

// delivered reports whether, after end, the peer's device has all that it will take.
func (c *conn) delivered() bool {
	return c.broken != nil || c.theirs == disconnected || int32(c.ring.completed.requests-c.last.requests) >= 0
}

// fail also stops the QP, so that a peer that broke the rules is served no more.
func (c *conn) fail(cause error) {
	if c.broken != nil {
		return
	}
	c.broken = cause
	_ = c.queues.QP.Modify(verbs.Attr{State: verbs.Error}, verbs.AttrState) // fails only if its device has closed
	c.changed()
}

// failure returns why the connection broke, unless the peer had ended it in order.
func (c *conn) failure() error {
	if c.theirs == disconnected || min(c.ours, c.theirs) == shutDown {
		return nil
	}
	return c.broken
}
