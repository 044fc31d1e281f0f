package rsocket

import (
	"github.com/xroce/xroce/internal/bytestream"
	"github.com/xroce/xroce/verbs"
)

// A conn runs the protocol on one QP. It is guarded by its Stack's mu.
type conn struct {
	queues *bytestream.Queues
	queue  *queue
	// changed follows whatever may have made the socket ready.
	changed func()

	// bySend says that messages are SENDs, and not immediates.
	bySend bool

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
	// entry and word are where the inline bytes of a payload and of a SEND are made.
	entry [mappingSize]byte
	word  [messageSize]byte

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
	var err error
	if c.bySend && wr.Op == verbs.WriteImm {
		err = c.postBySend(wr)
	} else {
		_, err = c.queues.QP.PostSend(*wr)
	}
	if err != nil {
		c.fail(err)
	}
}

func (c *conn) postBySend(wr *verbs.SendWR) error {
	ownOrder.PutUint32(c.word[:], wr.Imm)
	both := []verbs.SendWR{
		{Op: verbs.Write, Flags: verbs.Unsignaled, Local: wr.Local, Inline: wr.Inline, Remote: wr.Remote},
		{Op: verbs.Send, Flags: wr.Flags, ID: wr.ID, Inline: c.word[:]},
	}
	if wr.Local.Len+len(wr.Inline) == 0 {
		both = both[1:]
	}
	_, err := c.queues.QP.PostSend(both...)
	return err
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
