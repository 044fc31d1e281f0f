package agent

import (
	"errors"
	"fmt"

	"github.com/xroce/xroce/internal/engine"
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/rdma/memory"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	gsiDepth   = 2048
	gsiSlotLen = wire.GRHLen + mad.Size
	gsiPD      = rdma.DomainID(1)
)

// A gsi is the general services interface (IBA 13.5.1): the agent's own context, whose
// only QP is QP1. As a driver's does, it lies beneath package verbs, which starts
// agents. It is safe for concurrent use.
type gsi struct {
	device provider.Device
	engine *engine.Engine
	// completed has a value when receive may find more.
	completed chan struct{}

	// The engine's lock guards the rest.
	common   rdma.QP
	qp       provider.QP
	cq       rdma.CQ
	receives rdma.Grant
}

// A datagram is a message with the GRH that it came under.
type datagram [gsiSlotLen]byte

// openGSI owns the device even if it fails.
func openGSI(device provider.Device) (*gsi, error) {
	if err := device.Start(func(rdma.EventType) {}); err != nil {
		return nil, errors.Join(err, device.Close())
	}
	g := &gsi{device: device, engine: device.Engine(), completed: make(chan struct{}, 1)}
	g.cq = rdma.NewCQ(2*gsiDepth, g)
	g.common = rdma.QP{
		Type: rdma.UD, PD: gsiPD, SendCQ: &g.cq, RecvCQ: &g.cq, Raise: func(rdma.EventType) {},
		Sends: rdma.NewSendQueue(gsiDepth, 1, mad.Size), Recvs: rdma.NewRecvQueue(gsiPD, gsiDepth, 1),
	}
	if err := g.makeQP(); err != nil {
		return nil, errors.Join(err, g.close())
	}
	return g, nil
}

func (g *gsi) makeQP() error {
	buffers, err := g.device.Alloc(gsiDepth * gsiSlotLen)
	if err != nil {
		return err
	}
	ring, err := g.device.NewRing(gsiDepth)
	if err != nil {
		return err
	}
	g.engine.Lock()
	defer g.engine.Leave()
	scope := rdma.Scope{PD: gsiPD, Access: rdma.LocalWrite, Memory: memory.Untracked(buffers.Bytes()).Span(), Base: buffers.Address()}
	if err := g.device.Keys().Register(&g.receives, scope); err != nil {
		return err
	}
	if g.qp, err = g.device.NewQP(&g.common, ring, nil); err != nil {
		return err
	}
	if g.common.Number != wire.ManagementQPN {
		return fmt.Errorf("the agent's first QP is %d, not 1", g.common.Number)
	}
	// It never spins, which would take a core from the applications.
	g.engine.Policy.AddSleepers(1)
	g.activate()
	return nil
}

func (g *gsi) activate() {
	attr := rdma.Attr{PKey: g.device.Port().PKeys[0], QKey: mad.QKey}
	for state := rdma.Init; state <= rdma.ReadyToSend; state++ {
		g.qp.Modify(&provider.Change{State: state, Attr: attr, Mask: rdma.AttrsToReach(rdma.UD, state)})
	}
	for i := range uint64(gsiDepth) {
		g.postReceive(i * gsiSlotLen)
	}
}

// postReceive offers the buffer at an offset, which is also its ID.
func (g *gsi) postReceive(offset uint64) {
	slot, _ := g.common.Recvs.Reserve() // there is one for each buffer
	r := g.common.Recvs.At(slot)
	r.ID, r.Length, r.Status = offset, gsiSlotLen, rdma.Success
	r.Buffers = append(r.Buffers[:0], rdma.Buffer{Addr: offset, Len: gsiSlotLen, Key: g.receives.Key()})
	g.qp.PostedReceives([]rdma.RecvSlot{slot})
}

// Added implements rdma.CQListener.
func (g *gsi) Added(bool) {
	select {
	case g.completed <- struct{}{}:
	default:
	}
}

// Overflowed implements rdma.CQListener. The CQ has room for both queues.
func (g *gsi) Overflowed() {}

// receive appends what other QP1s have sent to batch, within its capacity.
func (g *gsi) receive(batch []datagram) []datagram {
	if !g.engine.Enter() {
		return batch
	}
	defer g.engine.Unlock()
	began := g.engine.BeginPoll(g.cq.Len() == 0)
	for g.cq.Len() > 0 && len(batch) < cap(batch) {
		c := *g.cq.Pop()
		if c.Status != rdma.Success {
			g.restart()
			break
		}
		if c.SourceQPN == wire.ManagementQPN && c.Len == gsiSlotLen {
			batch = append(batch, datagram(g.receives.Memory.Bytes[c.ID:]))
		}
		g.postReceive(c.ID)
	}
	g.engine.EndPoll(began, len(batch) > 0)
	return batch
}

// restart brings the QP back from a failure, which no packet may make final.
func (g *gsi) restart() {
	g.qp.Reset()
	g.common.PurgeCompletions()
	if !g.device.Removed() {
		g.activate()
	}
}

// send loses the message if the queue is full, and then one end or the other resends.
func (g *gsi) send(to rdma.Address, message []byte) {
	if !g.engine.Enter() {
		return
	}
	defer g.engine.Unlock()
	now := g.engine.BeginPost()
	if queue := &g.common.Sends; g.common.State == rdma.ReadyToSend && queue.Room() > 0 {
		r := queue.Next()
		*r = rdma.Request{
			Op: rdma.Send, Flags: rdma.Unsignaled, Inline: append(r.Inline[:0], message...), Length: uint32(len(message)),
			To: to, DestQPN: wire.ManagementQPN, QKey: mad.QKey,
		}
		queue.Push()
		g.qp.PostedSends()
	}
	g.engine.EndPost(now)
}

// resolve blocks while the neighbour is found.
func (g *gsi) resolve(path rdma.Path) (rdma.Address, error) {
	if err := path.Check(); err != nil {
		return nil, err
	}
	if !g.engine.Enter() {
		return nil, rdma.ErrClosed
	}
	defer g.engine.Unlock()
	return g.device.NewAH(path)
}

// release undoes resolve.
func (g *gsi) release(address rdma.Address) {
	if g.engine.Enter() {
		address.Release()
		g.engine.Unlock()
	}
}

func (g *gsi) close() error {
	g.engine.Lock()
	g.device.Stop()
	g.device.Keys().Space.Close()
	return errors.Join(g.engine.Close(), g.device.Close())
}
