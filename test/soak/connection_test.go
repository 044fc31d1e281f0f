//go:build full

package soak_test

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/verbs"
)

// Each message in flight has a slot of its own at both ends.
const (
	slots    = 32
	slotSize = 20_000
	maxBatch = slots / 2
	// After the slots come as many again for an unreliable receiver, and then the counter.
	counterAt = 2 * slots * slotSize
	qkey      = 0x50a4
	rights    = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic
)

// A side is one end of a connection.
type side struct {
	qp  *verbs.QP
	cq  *verbs.CQ
	mr  *verbs.MR
	srq *verbs.SRQ
	// Work is numbered in order, so that a completion lost or doubled shows at once.
	posted, completed uint64
}

// A connection sends from one side to the other, and sees both.
type connection struct {
	*soak
	random   *rand.Rand
	service  verbs.QPType
	from, to side
	address  verbs.SendWR
	made     []io.Closer
	// sum is what the counter must hold.
	sum uint64
	// unseen has the length of each recent unreliable message that has not arrived.
	unseen map[uint32]int
}

// runConnection is the whole life of one.
func (s *soak) runConnection(random *rand.Rand, service verbs.QPType) (err error) {
	a, b := s.pick(random)
	c := &connection{soak: s, random: random, service: service, unseen: map[uint32]int{}}
	defer func() {
		for _, object := range slices.Backward(c.made) {
			err = errors.Join(err, object.Close())
		}
	}()
	began := time.Now()
	if err := c.open(a, b); err != nil {
		return excuseSetUp(err, began, a, b)
	}
	batch := c.reliableBatch
	if service == verbs.UC || service == verbs.UD {
		batch = c.unreliableBatch
	}
	for end := time.Now().Add(upTo(random, 3*time.Second)); time.Now().Before(end); time.Sleep(2 * time.Millisecond) {
		began = time.Now()
		if err := batch(); errors.Is(err, verbs.ErrRetryExceeded) && flapped(began, a, b) {
			s.count(brokenByFlap, 1)
			break
		} else if err != nil {
			return fmt.Errorf("%s from %s to %s: %w", service, a.IPv4, b.IPv4, err)
		}
	}
	return nil
}

func (c *connection) open(a, b *host) error {
	local, peer, target := a.IPv4, b.IPv4, c.service
	if c.random.IntN(2) == 0 {
		local, peer = a.IPv6, b.IPv6
	}
	if c.service == verbs.XRCInitiator {
		target = verbs.XRCTarget
	}
	if err := cmp.Or(c.openSide(&c.from, a.device, c.service, local), c.openSide(&c.to, b.device, target, peer)); err != nil {
		return err
	}
	if c.to.srq != nil {
		c.address.SRQ = c.to.srq.Number()
	}
	if c.service != verbs.UD {
		return errors.Join(c.from.qp.Connect(c.to.qp.Endpoint()), c.to.qp.Connect(c.from.qp.Endpoint()))
	}
	ah, err := c.from.qp.PD().NewAH(verbs.Path{Local: local, Peer: peer})
	c.address.To = verbs.Destination{AH: ah, QPN: c.to.qp.Number(), QKey: qkey}
	return errors.Join(c.keep(ah, err), c.from.qp.Activate(), c.to.qp.Activate())
}

func (c *connection) keep(object io.Closer, err error) error {
	if err == nil {
		c.made = append(c.made, object)
	}
	return err
}

func (c *connection) openSide(s *side, device *verbs.Device, kind verbs.QPType, local netip.Addr) error {
	pd, err := device.NewPD()
	if c.keep(pd, err) != nil {
		return err
	}
	if c.random.IntN(2) == 0 {
		s.mr, err = pd.Alloc(counterAt+8, rights)
	} else {
		s.mr, err = c.registerOrdinary(pd)
	}
	if c.keep(s.mr, err) != nil {
		return err
	}
	if s.cq, err = device.NewCQ(2 * slots); c.keep(s.cq, err) != nil {
		return err
	}
	config := verbs.QPConfig{Type: kind, SendCQ: s.cq, RecvCQ: s.cq, Local: local, QKey: qkey, Standard: c.random.IntN(4) == 0}
	if kind == verbs.XRCTarget {
		if config.Domain, err = device.NewXRCDomain(); c.keep(config.Domain, err) != nil {
			return err
		}
		if s.srq, err = pd.NewSRQ(verbs.SRQConfig{Domain: config.Domain, CQ: s.cq}); c.keep(s.srq, err) != nil {
			return err
		}
	}
	s.qp, err = pd.NewQP(config)
	return c.keep(s.qp, err)
}

// A mapping is outside Go's heap, and so hidden from the race detector, which
// cannot know that packets order the accesses to it.
type mapping []byte

func (m mapping) Close() error { return unix.Munmap(m) }

func (c *connection) registerOrdinary(pd *verbs.PD) (*verbs.MR, error) {
	memory, err := unix.Mmap(-1, 0, counterAt+8, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if c.keep(mapping(memory), err) != nil {
		return nil, err
	}
	return pd.Register(memory, rights)
}

func (s *side) bytes(slot, length int) []byte { return s.mr.Bytes()[slot*slotSize:][:length] }

func (s *side) receiveInto(slot int) error {
	post := s.qp.PostRecv
	if s.srq != nil {
		post = s.srq.PostRecv
	}
	_, err := post(verbs.RecvWR{ID: s.posted, Local: s.mr.Slice(slot*slotSize, slotSize)})
	s.posted++
	return err
}

// await returns the next completion, whatever its status.
func (s *side) await() (verbs.Completion, error) {
	ctx, cancel := context.WithTimeout(context.Background(), xrocetest.Patience)
	defer cancel()
	var done [1]verbs.Completion
	if _, err := s.cq.Wait(ctx, done[:]); err != nil {
		return done[0], fmt.Errorf("the completion of work %d is lost: %w", s.completed, err)
	}
	return done[0], s.accept(done[0])
}

func (s *side) accept(done verbs.Completion) error {
	if done.ID != s.completed {
		return fmt.Errorf("work %d has completed in place of %d: %+v", done.ID, s.completed, done)
	}
	s.completed++
	return nil
}
