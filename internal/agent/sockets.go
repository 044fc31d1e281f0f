package agent

import (
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

// linkOverhead is a tagged Ethernet header.
const linkOverhead = 18

// bindSocket makes the context's transmit socket, and must run in the device's
// namespace. The agent's own context sends little, and leaves the queues to
// applications.
func (t *tenant) bindSocket(memory *os.File) (*os.File, error) {
	a := t.agent
	if !t.peer.own && link.HasXSK() {
		socket, err := t.bindXSK(memory)
		if socket != nil {
			return socket, nil
		}
		a.warn("cannot use AF_XDP, so a context sends through a packet socket", err)
	}
	t.setTransmit(protocol.PacketSocket, noQueue)
	return link.BindPacket(a.index)
}

// bindXSK returns no socket and no error if every queue is taken, or if the
// interface is stacked. AF_XDP gives its frames no protocol, without which ipvlan
// cannot route them, nor a bond or a tunnel tell their flows apart.
func (t *tenant) bindXSK(memory *os.File) (*os.File, error) {
	a := t.agent
	queues, err := hostnet.ReadQueues(a.index)
	if err != nil || queues.Stacked {
		return nil, err
	}
	umem, err := maps.MapSegment(memory, maps.FirstSegmentSize)
	if err != nil {
		return nil, err
	}
	defer func() { a.warn("cannot unmap a UMEM", unix.Munmap(umem)) }()

	var how protocol.Transmit
	socket, queue, err := a.queues.bind(queueOrder(queues, a.config.ZeroCopyQueues), func(queue int) (*os.File, error) {
		if slices.Contains(a.config.ZeroCopyQueues, queue) {
			how = protocol.XSKZeroCopy
			socket, err := a.bindZeroCopy(queues, queue, umem)
			if err == nil || errors.Is(err, unix.EBUSY) {
				return socket, err
			}
			a.warn("cannot use zero-copy, so a context uses copy mode", err)
		}
		how = protocol.XSKCopy
		return link.BindXSK(a.index, queue, umem)
	})
	if socket != nil {
		t.setTransmit(how, queue)
	}
	return socket, err
}

func (t *tenant) setTransmit(how protocol.Transmit, queue int) {
	t.agent.mu.Lock()
	defer t.agent.mu.Unlock()
	t.transmit, t.queue = how, queue
}

// queueOrder lists the transmit queues, the preferred ones first.
func queueOrder(queues hostnet.Queues, preferred []int) []int {
	var first, rest []int
	for queue := range queues.Transmit {
		if slices.Contains(preferred, queue) {
			first = append(first, queue)
		} else {
			rest = append(rest, queue)
		}
	}
	return append(first, rest...)
}

func (a *Agent) bindZeroCopy(queues hostnet.Queues, queue int, umem []byte) (*os.File, error) {
	if err := checkSetAside(queues, queue); err != nil { // RSS may have changed since attaching
		return nil, err
	}
	a.mu.Lock()
	mtu := a.port.LinkMTU
	a.mu.Unlock()
	return link.BindZeroCopyXSK(a.index, queue, umem, mtu+linkOverhead)
}

// checkZeroCopy refuses a configuration whose zero-copy queues cannot work. It
// must run in the device's namespace.
func (a *Agent) checkZeroCopy(name string) error {
	if len(a.config.ZeroCopyQueues) == 0 {
		return nil
	}
	if !link.HasXSK() {
		return errors.New("zero-copy needs the AF_XDP of Linux 6.6 or later; leave out --zero-copy-queue")
	}
	if has, err := loader.HasZeroCopy(a.index); err != nil {
		return err
	} else if !has || a.config.Mode == loader.Generic || a.config.Mode == loader.TC {
		return fmt.Errorf("%s has no zero-copy AF_XDP with this driver and mode; leave out --zero-copy-queue", name)
	}
	queues, err := hostnet.ReadQueues(a.index)
	if err != nil {
		return err
	}
	for _, queue := range a.config.ZeroCopyQueues {
		if err := checkSetAside(queues, queue); err != nil {
			return fmt.Errorf("%s: %w", name, err)
		}
	}
	return nil
}

// checkSetAside requires that RSS sends nothing to a queue. Zero-copy hands the
// queue's receive side to one application, which would lose or read that traffic.
func checkSetAside(queues hostnet.Queues, queue int) error {
	switch {
	case queue < 1 || queue >= queues.Transmit: // queue 0 receives what RSS cannot hash
		return fmt.Errorf("queue %d cannot be zero-copy; choose one above 0 and below %d, or add queues with `ethtool -L`", queue, queues.Transmit)
	case len(queues.RSS) == 0:
		return fmt.Errorf("the driver does not show whether queue %d receives traffic, which zero-copy would lose; leave out --zero-copy-queue", queue)
	case slices.Contains(queues.RSS, uint32(queue)):
		return fmt.Errorf("queue %d receives traffic, which zero-copy would lose; take it out of RSS with `ethtool -X IFACE equal %[1]d`", queue)
	}
	return nil
}
