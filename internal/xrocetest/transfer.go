package xrocetest

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/verbs"
)

// TransferSize is the size of each message of End.Transfer: many packets, and a
// short last one.
const TransferSize = 40_001

// An End is one side of an RC connection, with device memory for either side to use.
type End struct {
	QP    *verbs.QP
	Offer Offer
	// Peer is the memory of the other side, once connected.
	Peer verbs.Region
	cq   *verbs.CQ
	mr   *verbs.MR
}

// An Offer is what an End's peer must know. It encodes as JSON.
type Offer struct {
	verbs.Endpoint
	Region verbs.Region
}

// NewEnd makes an End that lasts as long as its device. A zero local address
// stands for the device's first.
func NewEnd(device *verbs.Device, local netip.Addr) (*End, error) {
	pd, err := device.NewPD()
	if err != nil {
		return nil, err
	}
	e := &End{}
	if e.mr, err = pd.Alloc(3*TransferSize, verbs.LocalWrite|verbs.RemoteWrite|verbs.RemoteRead); err != nil {
		return nil, err
	}
	if e.cq, err = device.NewCQ(2); err != nil {
		return nil, err
	}
	if e.QP, err = pd.NewQP(verbs.QPConfig{SendCQ: e.cq, RecvCQ: e.cq, Local: local}); err != nil {
		return nil, err
	}
	e.Offer = Offer{e.QP.Endpoint(), e.mr.Region()}
	return e, nil
}

// Connect connects the End to the peer that made the offer.
func (e *End) Connect(peer Offer) error {
	e.Peer = peer.Region
	// Longer than the default, for busy and emulated machines.
	return e.QP.ConnectWith(peer.Endpoint, verbs.ConnectOptions{Timeout: 250 * time.Millisecond})
}

// Close frees the End before its device does.
func (e *End) Close() error {
	return errors.Join(e.QP.Close(), e.cq.Close(), e.mr.Close(), e.QP.PD().Close())
}

// Transfer WRITEs new bytes to the peer, READs them back and checks every one.
func (e *End) Transfer() error {
	const out, back, remote = 0, TransferSize, 2 * TransferSize
	seed := pattern.Seed(rand.Uint64())
	seed.Fill(e.mr.Bytes()[out:][:TransferSize])
	ctx, cancel := context.WithTimeout(context.Background(), Patience)
	defer cancel()
	for _, wr := range []verbs.SendWR{
		{Op: verbs.Write, Local: e.mr.Slice(out, TransferSize), Remote: e.Peer.At(remote)},
		{Op: verbs.Read, Local: e.mr.Slice(back, TransferSize), Remote: e.Peer.At(remote)},
	} {
		var done [1]verbs.Completion
		_, err := e.QP.PostSend(wr)
		if err == nil {
			_, err = e.cq.Wait(ctx, done[:])
		}
		if err = errors.Join(err, done[0].Err()); err != nil {
			return fmt.Errorf("%v: %w", wr.Op, err)
		}
	}
	return seed.Check(e.mr.Bytes()[back:][:TransferSize])
}

// Connect joins an address of one device to an address of another, and requires
// that verified data moves both ways.
func Connect(tb testing.TB, a *verbs.Device, addrA netip.Addr, b *verbs.Device, addrB netip.Addr) (endA, endB *End) {
	tb.Helper()
	endA, errA := NewEnd(a, addrA)
	endB, errB := NewEnd(b, addrB)
	err := errors.Join(errA, errB)
	if err == nil {
		err = errors.Join(endA.Connect(endB.Offer), endB.Connect(endA.Offer))
	}
	if err == nil {
		err = errors.Join(endA.Transfer(), endB.Transfer())
	}
	if err != nil {
		tb.Fatalf("between %s and %s: %v", addrA, addrB, err)
	}
	return endA, endB
}
