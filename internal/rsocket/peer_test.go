package rsocket

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"net/netip"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/bytestream"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// A rawPeer is a bare QP that has greeted a socket, and then sends whatever it is told to.
type rawPeer struct {
	*bytestream.Queues
	t      *testing.T
	theirs greeting
}

const (
	rawCredits = 16
	rawBuffer  = 100
	// rawSGL is where in the inbound memory the tables are.
	rawSGL = 1000
)

func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
	t.Cleanup(cancel)
	return ctx
}

func (s side) dialRaw(t *testing.T, listener *Socket, change func(*greeting)) (*rawPeer, error) {
	device := must(s.host.Device(s.net.Interface))(t)
	q := must(bytestream.NewQueues(device, bytestream.Config{Inbound: 4096, Outbound: 8192, SendDepth: 64, RecvDepth: 64}))(t)
	at := q.Inbound.Region()
	ours := greeting{
		order: ownOrder, credits: rawCredits,
		sgl: verbs.Region{Addr: at.Addr + rawSGL, Len: sglEntries, Key: at.Key}, buffer: verbs.Region{Addr: at.Addr, Len: rawBuffer, Key: at.Key},
	}
	change(&ours)
	conn, err := s.host.Dial(patiently(t), listener.LocalAddr().String(), q.QP, cm.Options{PrivateData: ours.marshal()})
	if err != nil {
		return nil, err
	}
	return &rawPeer{q, t, must(parseGreeting(conn.Peer().PrivateData))(t)}, nil
}

func (p *rawPeer) send(m message, to verbs.Remote, payload []byte) {
	wr := verbs.SendWR{Op: verbs.WriteImm, Flags: verbs.Unsignaled, Imm: uint32(m), Remote: to, Inline: payload}
	must(p.QP.PostSend(wr))(p.t)
}

func (p *rawPeer) tell(m message) { p.send(m, verbs.Remote{}, nil) }

func (p *rawPeer) offer(entry int, length uint64) {
	sge := make([]byte, sgeSize)
	putSGE(sge, p.theirs.order, verbs.Region{Len: length})
	p.send(creditMessage|rawCredits, p.theirs.sgl.At(entry*sgeSize), sge)
}

func (p *rawPeer) next() (message, int) {
	var done [1]verbs.Completion
	must(p.CQ.Wait(patiently(p.t), done[:]))(p.t)
	check(p.t, done[0].Err())
	return message(done[0].Imm), done[0].Len
}

func TestPeerThatBreaksTheRules(t *testing.T) {
	a, b := startSides(t)
	listener := b.listen(t)
	setOption(t, listener, recvBuffer, 4096)
	for name, misbehave := range map[string]func(*rawPeer){
		"a length that it did not send": func(p *rawPeer) { p.send(dataMessage|9, p.theirs.buffer.At(2), []byte("x")) },
		"the greatest length":           func(p *rawPeer) { p.tell(dataMessage | argumentMask) },
		"more than the buffer": func(p *rawPeer) {
			size := int(p.theirs.buffer.Len) - 1
			must(p.QP.PostSend(verbs.SendWR{Op: verbs.WriteImm, Imm: uint32(size), Local: p.Outbound.Slice(0, size), Remote: p.theirs.buffer.At(2)}))(t)
		},
		"too much credit":   func(p *rawPeer) { p.tell(creditMessage | (rawCredits + 1)) },
		"credit taken back": func(p *rawPeer) { p.tell(creditMessage | (rawCredits - 1)) },
		"an empty buffer":   func(p *rawPeer) { p.offer(1, 0) },
		"half an entry":     func(p *rawPeer) { p.send(creditMessage|rawCredits, p.theirs.sgl.At(sgeSize), make([]byte, 8)) },
		"an unknown type":   func(p *rawPeer) { p.tell(5 << 29) },
		"a SEND":            func(p *rawPeer) { must(p.QP.PostSend(verbs.SendWR{Op: verbs.Send}))(t) },
		"a mapping off the end": func(p *rawPeer) {
			p.send(iomapMessage|message(p.theirs.mappings), p.theirs.sgl.At(0), make([]byte, mappingSize))
		},
		"a third buffer": func(p *rawPeer) {
			p.offer(1, 1)
			p.offer(0, 1)
		},
		"data after its shutdown": func(p *rawPeer) {
			p.tell(shutdownMessage)
			p.send(dataMessage|1, p.theirs.buffer.At(2), []byte("x"))
		},
	} {
		t.Run(name, func(t *testing.T) {
			p := must(a.dialRaw(t, listener, func(*greeting) {}))(t)
			s := accept(t, listener)
			p.send(dataMessage|2, p.theirs.buffer.At(0), []byte("ok"))
			misbehave(p)
			awaitEvents(t, s, Failed)
			got := make([]byte, 8192)
			if n := must(s.Recv(got))(t); string(got[:n]) != "ok" {
				t.Errorf("read %q, want only what came before", got[:n])
			}
			_, err := s.Send(got)
			wantError(t, err, unix.EPROTO)
			check(t, s.Close())
		})
	}
	t.Run("a buffer that is not there", func(t *testing.T) {
		must(a.dialRaw(t, listener, func(g *greeting) { g.buffer.Key++ }))(t)
		s := accept(t, listener)
		_, _ = s.Send([]byte("x")) // the NAK may come before it returns
		awaitEvents(t, s, Failed)
		_, err := s.Recv(make([]byte, 1))
		wantError(t, err, unix.ECONNRESET)
	})
}

func TestBadGreetings(t *testing.T) {
	a, b := startSides(t)
	listener := b.listen(t)
	for _, change := range []func(*greeting){
		func(g *greeting) { g.credits = 0 },
		func(g *greeting) { g.sgl.Len = 0 },
		func(g *greeting) { g.buffer.Len = 0 },
	} {
		_, err := a.dialRaw(t, listener, change)
		wantError(t, err, unix.ECONNREFUSED)
	}
	a.connect(t, listener)

	other := must(b.host.Listen(":0"))(t)
	accepted := make(chan error)
	go func() { accepted <- acceptWithNoGreeting(patiently(t), other) }()
	_, err := a.dial(t, netip.AddrPortFrom(b.net.IPv4, other.Addr().Port()))
	wantError(t, err, unix.EPROTO)
	check(t, <-accepted)
}

func acceptWithNoGreeting(ctx context.Context, listener *cm.Listener) error {
	request, err := listener.Accept(ctx)
	if err != nil {
		return err
	}
	device, err := request.Device()
	if err != nil {
		return err
	}
	q, err := bytestream.NewQueues(device, bytestream.Config{Inbound: 1, Outbound: 1, SendDepth: 1, RecvDepth: 1})
	if err != nil {
		return err
	}
	if _, err = request.Accept(ctx, q.QP, cm.Options{}); errors.Is(err, cm.ErrDisconnected) {
		return nil
	}
	return err
}

func TestBigEndianPeer(t *testing.T) {
	a, b := startSides(t)
	listener := b.listen(t)
	p := must(a.dialRaw(t, listener, func(g *greeting) {
		g.order = binary.BigEndian
		g.mappings = 1
	}))(t)
	s, memory := accept(t, listener), make([]byte, 64)
	check(t, s.Map(memory, 0x1122, true))
	for _, want := range []message{creditMessage | message(p.theirs.credits), iomapMessage} {
		if got, _ := p.next(); got != want {
			t.Fatalf("got message %#x, want %#x", got, want)
		}
	}
	tables, second := p.Inbound.Bytes()[rawSGL:], p.theirs.buffer
	second.Addr += second.Len
	if got := parseSGE(tables[sgeSize:], binary.BigEndian); got != second {
		t.Errorf("the second buffer is %+v, want %+v", got, second)
	}
	if got := tables[2*sgeSize:][:8]; !bytes.Equal(got, []byte{0, 0, 0, 0, 0, 0, 0x11, 0x22}) {
		t.Errorf("the mapping's offset is %x", got)
	}
}
