//go:build full

package interop

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"strings"
	"syscall"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// An rpinger speaks rping's protocol. In each round the client names a buffer, the
// server READs it and says so, the client names another, and the server WRITEs the
// text back there and says so. Each of the four messages is a SEND.
type rpinger struct {
	t                     *testing.T
	ctx                   context.Context
	qp                    *verbs.QP
	sends, receives       *verbs.CQ
	message, source, sink *verbs.MR
}

const rpingMessageLen = 16

func succeed(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newRpinger(t *testing.T, device *verbs.Device, size int) *rpinger {
	t.Helper()
	r := &rpinger{t: t, ctx: patiently(t)}
	pd, err := device.NewPD()
	succeed(t, err)
	for _, cq := range []**verbs.CQ{&r.sends, &r.receives} {
		*cq, err = device.NewCQ(8)
		succeed(t, err)
	}
	for _, mr := range []**verbs.MR{&r.message, &r.source, &r.sink} {
		*mr, err = pd.Alloc(size, verbs.LocalWrite|verbs.RemoteRead|verbs.RemoteWrite)
		succeed(t, err)
	}
	r.qp, err = pd.NewQP(verbs.QPConfig{SendCQ: r.sends, RecvCQ: r.receives})
	succeed(t, err)
	succeed(t, r.qp.Init())
	r.expectMessage()
	return r
}

func (r *rpinger) expectMessage() {
	_, err := r.qp.PostRecv(verbs.RecvWR{Local: r.message.Slice(0, rpingMessageLen)})
	succeed(r.t, err)
}

func (r *rpinger) await(cq *verbs.CQ) error {
	var done [1]verbs.Completion
	_, err := cq.Wait(r.ctx, done[:])
	return errors.Join(err, done[0].Err())
}

func (r *rpinger) run(wr verbs.SendWR) error {
	if _, err := r.qp.PostSend(wr); err != nil {
		return err
	}
	return r.await(r.sends)
}

func (r *rpinger) send(region verbs.Region) error {
	b := binary.BigEndian.AppendUint64(nil, region.Addr)
	b = binary.BigEndian.AppendUint32(b, uint32(region.Key))
	return r.run(verbs.SendWR{Inline: binary.BigEndian.AppendUint32(b, uint32(region.Len))})
}

func (r *rpinger) receive() verbs.Region {
	r.t.Helper()
	succeed(r.t, r.await(r.receives))
	defer r.expectMessage()
	b := r.message.Bytes()
	return verbs.Region{Addr: binary.BigEndian.Uint64(b), Key: verbs.Key(binary.BigEndian.Uint32(b[8:])), Len: uint64(binary.BigEndian.Uint32(b[12:]))}
}

// rpingText is what the stock client sends in a round: a C string.
func rpingText(round, size int) []byte {
	const first, letters = 'A', 'z' - 'A' + 1
	text := fmt.Appendf(nil, "rdma-ping-%d: ", round)
	for i := round; len(text) < size-1; i++ {
		text = append(text, byte(first+i%letters))
	}
	return append(text, 0)
}

func (r *rpinger) ping(rounds int) {
	for round := range rounds {
		copy(r.source.Bytes(), rpingText(round, len(r.source.Bytes())))
		for _, mr := range []*verbs.MR{r.source, r.sink} {
			succeed(r.t, r.send(mr.Region()))
			r.receive()
		}
		if !bytes.Equal(r.sink.Bytes(), r.source.Bytes()) {
			r.t.Fatalf("round %d came back as %.60q", round, r.sink.Bytes())
		}
	}
}

func (r *rpinger) serve(rounds int) {
	text := r.sink.Slice(0, len(r.sink.Bytes()))
	for round := range rounds {
		succeed(r.t, r.run(verbs.SendWR{Op: verbs.Read, Local: text, Remote: r.receive().At(0)}))
		if !bytes.Equal(r.sink.Bytes(), rpingText(round, text.Len)) {
			r.t.Fatalf("round %d was read as %.60q", round, r.sink.Bytes())
		}
		succeed(r.t, r.send(verbs.Region{}))
		succeed(r.t, r.run(verbs.SendWR{Op: verbs.Write, Local: text, Remote: r.receive().At(0)}))
		// The client may have left before the last ACK got through.
		if err := r.send(verbs.Region{}); round < rounds-1 || !errors.Is(err, verbs.ErrFlushed) {
			succeed(r.t, err)
		}
	}
}

// cmLab is a lab with a program on verbs/cm.
type cmLab struct {
	lossy bool
	lab
	cm     *cm.Host
	device *verbs.Device
}

// dial tries until a server in the guest has started to listen.
func (l cmLab) dial(t *testing.T, to netip.AddrPort, newQP func() *verbs.QP) (conn *cm.Conn) {
	t.Helper()
	xrocetest.Eventually(t, "a listener in the guest", func() bool {
		var err error
		if conn, err = l.cm.Dial(patiently(t), to.String(), newQP(), cm.Options{}); !errors.Is(err, syscall.ECONNREFUSED) {
			succeed(t, err)
		}
		return err == nil
	})
	return conn
}

func (l cmLab) rpingAsClient(t *testing.T, to netip.AddrPort, rounds, size int) {
	server := l.startInGuest(t, fmt.Sprintf("rping -s -V -a %s -p %d -S %d", to.Addr(), to.Port(), size))
	r := newRpinger(t, l.device, size)
	conn := l.dial(t, to, func() *verbs.QP {
		succeed(t, r.qp.Modify(verbs.Attr{State: verbs.Reset}, verbs.AttrState))
		_, err := r.receives.Poll(make([]verbs.Completion, 8)) // what a refusal has flushed
		succeed(t, errors.Join(err, r.qp.Init()))
		r.expectMessage()
		return r.qp
	})
	if info, err := r.qp.Query(); err != nil || info.Extensions != 0 {
		t.Fatalf("the QP has extensions %v with Soft-RoCE (%v)", info.Extensions, err)
	}
	r.ping(rounds)
	succeed(t, conn.Close())
	_, err := server.Wait(patiently(t))
	succeed(t, err)
}

func (l cmLab) rpingAsServer(t *testing.T, at netip.AddrPort, rounds, size int) {
	listener, err := l.cm.Listen(fmt.Sprint(":", at.Port()))
	succeed(t, err)
	defer listener.Close()
	client := l.startInGuest(t, fmt.Sprintf("rping -c -V -a %s -p %d -S %d -C %d", at.Addr(), at.Port(), size, rounds))
	r := newRpinger(t, l.device, size)
	request, err := listener.Accept(r.ctx)
	succeed(t, err)
	conn, err := request.Accept(r.ctx, r.qp, cm.Options{})
	succeed(t, err)
	r.serve(rounds)
	result, err := client.Wait(r.ctx)
	if err != nil || strings.Contains(result.Stderr, "mismatch") {
		t.Fatal(err, result.Stderr)
	}
	if l.lossy { // Linux sends its DREQ only once when the program exits
		succeed(t, conn.Close())
		return
	}
	select {
	case <-conn.Done():
	case <-r.ctx.Done():
		t.Error("the client's leaving went unnoticed")
	}
}

func (l cmLab) newQP(t *testing.T, qpType verbs.QPType) *verbs.QP {
	t.Helper()
	pd, err := l.device.NewPD()
	succeed(t, err)
	cq, err := l.device.NewCQ(1)
	succeed(t, err)
	qp, err := pd.NewQP(verbs.QPConfig{Type: qpType, SendCQ: cq, RecvCQ: cq})
	succeed(t, err)
	return qp
}

func (l cmLab) closedPorts(t *testing.T) {
	_, err := l.cm.Dial(patiently(t), netip.AddrPortFrom(l.guest.IPv4, 9).String(), l.newQP(t, verbs.RC), cm.Options{})
	if rejected, ok := errors.AsType[*cm.RejectedError](err); !ok || rejected.Reason != cm.NoListener {
		t.Errorf("the guest's closed port gave %v", err)
	}
	result, err := l.guest.Run(patiently(t), fmt.Sprintf("rping -c -a %s -p 9 -C 1", l.host.IPv4))
	if err == nil || !strings.Contains(result.Stderr, "RDMA_CM_EVENT_REJECTED, error 8") {
		t.Errorf("the host's closed port gave %v and %q", err, result.Stderr)
	}
}

// lookUps runs udaddy with no messages, which leaves its SIDR exchange.
func (l cmLab) lookUps(t *testing.T) {
	server := l.startInGuest(t, "udaddy -C 0")
	peer := l.dial(t, netip.AddrPortFrom(l.guest.IPv4, 7174), func() *verbs.QP { return l.newQP(t, verbs.UD) }).Peer()
	if _, err := server.Wait(patiently(t)); err != nil || peer.QKey != cm.QKey || peer.QPN == 0 {
		t.Errorf("found %+v, and the server ended with %v", peer, err)
	}

	listener, err := l.cm.ListenUD(":7174")
	succeed(t, err)
	defer listener.Close()
	client := l.startInGuest(t, fmt.Sprint("udaddy -C 0 -s ", l.host.IPv4))
	request, err := listener.Accept(patiently(t))
	succeed(t, err)
	_, err = request.Accept(patiently(t), l.newQP(t, verbs.UD), cm.Options{})
	succeed(t, err)
	_, err = client.Wait(patiently(t))
	succeed(t, err)
}

func TestConnectionManager(t *testing.T) { cmLab{lab: startLab(t)}.connectionManager(t) }

func (l cmLab) connectionManager(t *testing.T) {
	xrocetest.Do(t, l.host.Namespace, func() (err error) {
		l.cm, err = cm.Open()
		return err
	})
	defer func() { succeed(t, l.cm.Close()) }()
	var err error
	l.device, err = l.cm.Device(l.host.Interface)
	succeed(t, err)

	port := uint16(7200)
	rping := func(name string, host, guest netip.Addr, rounds, size int) {
		port++
		t.Run("rping client "+name, func(t *testing.T) { l.rpingAsClient(t, netip.AddrPortFrom(guest, port), rounds, size) })
		t.Run("rping server "+name, func(t *testing.T) { l.rpingAsServer(t, netip.AddrPortFrom(host, port), rounds, size) })
	}
	rping("IPv4", l.host.IPv4, l.guest.IPv4, 20, 5001)
	rping("IPv6", l.host.IPv6, l.guest.IPv6, 20, 5001)
	t.Run("closed ports", l.closedPorts)
	t.Run("UD lookups", l.lookUps)

	succeed(t, l.bridge.SetLoss(0.02))
	l.lossy = true
	rping("with loss", l.host.IPv4, l.guest.IPv4, 25, 20_001)
	lost, err := l.bridge.Lost()
	if t.Logf("the bridge lost %d packets", lost); err != nil || lost == 0 {
		t.Error("there was no loss to survive", err)
	}
}
