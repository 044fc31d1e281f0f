package safety_test

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

const allRights = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic

// An end is a QP with one CQ and some device memory.
type end struct {
	*verbs.QP
	cq   *verbs.CQ
	mr   *verbs.MR
	peer verbs.Region
	// sum is what the peer's first word must hold.
	sum uint64
}

func newEnd(device *verbs.Device, config verbs.QPConfig) (*end, error) {
	pd, err := device.NewPD()
	if err != nil {
		return nil, err
	}
	e := &end{}
	if e.mr, err = pd.Alloc(16<<10, allRights); err != nil {
		return nil, err
	}
	if e.cq, err = device.NewCQ(4096); err != nil {
		return nil, err
	}
	config.SendCQ, config.RecvCQ = e.cq, e.cq
	e.QP, err = pd.NewQP(config)
	return e, err
}

func mustEnd(tb testing.TB, device *verbs.Device, config verbs.QPConfig) *end {
	tb.Helper()
	e, err := newEnd(device, config)
	check(tb, err)
	return e
}

func (e *end) offer() xrocetest.Offer {
	return xrocetest.Offer{Endpoint: e.Endpoint(), Region: e.mr.Region()}
}

// connect takes a timeout of 0 for the default.
func (e *end) connect(peer xrocetest.Offer, timeout time.Duration) error {
	e.peer = peer.Region
	return e.ConnectWith(peer.Endpoint, verbs.ConnectOptions{Timeout: timeout})
}

// patient is a timeout that a busy machine does not exhaust.
const patient = 250 * time.Millisecond

func connect(t testing.TB, a, b *verbs.Device, timeout time.Duration) (x, y *end) {
	t.Helper()
	x, y = mustEnd(t, a, verbs.QPConfig{}), mustEnd(t, b, verbs.QPConfig{})
	check(t, errors.Join(x.connect(y.offer(), timeout), y.connect(x.offer(), timeout)))
	return x, y
}

func (e *end) next() (verbs.Completion, error) {
	ctx, cancel := context.WithTimeout(context.Background(), xrocetest.Patience)
	defer cancel()
	var done [1]verbs.Completion
	_, err := e.cq.Wait(ctx, done[:])
	return done[0], errors.Join(err, done[0].Err())
}

func (e *end) do(wr verbs.SendWR) error {
	_, err := e.PostSend(wr)
	if err == nil {
		_, err = e.next()
	}
	return err
}

// count adds one to the peer's first word, which needs only the peer's XDP, and
// checks that no addition has been lost or doubled.
func (e *end) count() error {
	if err := e.do(verbs.SendWR{Op: verbs.FetchAdd, Operand: 1, Local: e.mr.Slice(8, 8), Remote: e.peer.At(0)}); err != nil {
		return err
	}
	if got := binary.NativeEndian.Uint64(e.mr.Bytes()[8:]); got != e.sum {
		return fmt.Errorf("the peer's count is %d, want %d", got, e.sum)
	}
	e.sum++
	return nil
}

// traffic is a step that repeats in the background.
type traffic struct {
	steps atomic.Int64
	// stop returns the error that ended it early, if any.
	stop func() error
	done chan struct{}
}

func startTraffic(t *testing.T, step func() error) *traffic {
	tr := &traffic{done: make(chan struct{})}
	var stopping atomic.Bool
	var err error
	go func() {
		defer close(tr.done)
		for ; !stopping.Load() && err == nil; time.Sleep(time.Millisecond) {
			err = step()
			tr.steps.Add(1)
		}
	}()
	tr.stop = sync.OnceValue(func() error {
		stopping.Store(true)
		<-tr.done
		return err
	})
	t.Cleanup(func() { _ = tr.stop() })
	return tr
}

// flows requires that the traffic makes a few more steps.
func (tr *traffic) flows(t *testing.T) {
	t.Helper()
	goal := tr.steps.Load() + 5
	xrocetest.Eventually(t, "traffic", func() bool {
		select {
		case <-tr.done:
			t.Fatalf("the traffic has ended: %v", tr.stop())
		default:
		}
		return tr.steps.Load() >= goal
	})
}

// serve is a process that connects to an offer, prints its own, and
// then only waits for the device to go.
func serve(offer string) error {
	var peer xrocetest.Offer
	if err := json.Unmarshal([]byte(offer), &peer); err != nil {
		return err
	}
	device, err := verbs.Open("", verbs.Options{})
	if err != nil {
		return err
	}
	e, err := newEnd(device, verbs.QPConfig{})
	if err != nil {
		return err
	}
	if err := errors.Join(e.connect(peer, 0), json.NewEncoder(os.Stdout).Encode(e.offer())); err != nil {
		return err
	}
	for {
		if event, err := device.Events().Wait(context.Background()); err != nil || event.Type == verbs.EventDeviceRemoved {
			return errors.Join(err, device.Close())
		}
	}
}

// startServer returns a server on a host, and an end of a local device that has used it.
func startServer(t *testing.T, host *testenv.Host, local *verbs.Device, wrapper ...string) (*xrocetest.Process, *end) {
	t.Helper()
	e := mustEnd(t, local, verbs.QPConfig{})
	offer, err := json.Marshal(e.offer())
	check(t, err)
	p := runServer(t, host, string(offer), wrapper...)
	p.Await("\n")
	var peer xrocetest.Offer
	if err := json.Unmarshal([]byte(p.Stdout()), &peer); err != nil {
		t.Fatalf("the server failed: %s", p.Stderr())
	}
	check(t, e.connect(peer, 0))
	check(t, e.count())
	return p, e
}

const qkey verbs.QKey = 0x5afe

// newDatagramEnd returns a UD end that has some receives posted.
func newDatagramEnd(t *testing.T, device *verbs.Device) *end {
	t.Helper()
	e := mustEnd(t, device, verbs.QPConfig{Type: verbs.UD, QKey: qkey})
	check(t, e.Activate())
	for i := range 16 {
		_, err := e.PostRecv(verbs.RecvWR{ID: uint64(i), Local: e.mr.Slice(1024*i, 1024)})
		check(t, err)
	}
	return e
}

func (e *end) sendTo(t *testing.T, addr netip.Addr, qpn verbs.QPN, text string) {
	t.Helper()
	ah, err := e.PD().NewAH(verbs.Path{Peer: addr})
	check(t, err)
	check(t, e.do(verbs.SendWR{Op: verbs.Send, Inline: []byte(text), To: verbs.Destination{AH: ah, QPN: qpn, QKey: qkey}}))
	check(t, ah.Close())
}

func (e *end) wantDatagram(t *testing.T, want string) {
	t.Helper()
	c, err := e.next()
	check(t, err)
	if got := string(e.mr.Bytes()[1024*c.ID:][verbs.GRHLen:c.Len]); got != want {
		t.Fatalf("received %q, want %q", got, want)
	}
}
