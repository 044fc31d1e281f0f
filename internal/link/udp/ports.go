package udp

import (
	"cmp"
	"errors"
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/namespace"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// These bound a context's descriptors: for its peers' contexts, and for their further lanes.
const maxPorts, maxLanePorts = 64, 2 * wire.MaxLanes

// A port is a socket to send from. It is not connected and forbids fragments, so the
// kernel gives a packet IPv4 ID 0, and the packets of a train 0, 1, 2 and so on.
type port struct {
	socket
	number uint16
}

// ports has one for each of a peer's contexts. Its GRO joins packets that have the same
// source port, and the whole train then goes to the context of the first.
type ports struct {
	home   *namespace.Handle
	bySlot [maxPorts]*port
	byLane map[laneTo]*port
	opened []*port
}

type laneTo struct {
	slot maps.Slot
	lane wire.Lane
}

func (ps *ports) start() (err error) {
	ps.byLane = map[laneTo]*port{}
	if ps.home, err = namespace.Current(); err != nil {
		return err
	}
	if err := ps.open(); err != nil {
		return errors.Join(err, ps.home.Close())
	}
	return nil
}

func (ps *ports) open() error {
	s, err := openSocket(
		option{unix.SOL_IP, unix.IP_MTU_DISCOVER, unix.IP_PMTUDISC_DO},
		option{unix.SOL_IPV6, unix.IPV6_MTU_DISCOVER, unix.IPV6_PMTUDISC_DO},
		option{unix.SOL_SOCKET, unix.SO_SNDBUF, bufferSize},
	)
	if err != nil {
		return err
	}
	p := &port{socket: s}
	if err = errors.Join(s.idle(), s.bind(0)); err == nil {
		p.number, err = s.port()
	}
	if err != nil {
		return errors.Join(fmt.Errorf("take a UDP port to send from: %w", err), s.close())
	}
	ps.opened = append(ps.opened, p)
	return nil
}

// to returns the port for packets to a QP. The first to a further slot, or by a further
// lane, opens one.
func (ps *ports) to(dest wire.QPN, lane wire.Lane) *port {
	slot := maps.SlotOf(dest) % maxPorts
	first := ps.firstLane(slot)
	if lane == 0 {
		return first
	}
	p := ps.byLane[laneTo{slot, lane}]
	if p == nil && len(ps.byLane) < maxLanePorts {
		p = first
		if ps.home.Do(ps.open) == nil {
			p = ps.opened[len(ps.opened)-1]
		}
		ps.byLane[laneTo{slot, lane}] = p
	}
	return cmp.Or(p, first)
}

func (ps *ports) firstLane(slot maps.Slot) *port {
	place := &ps.bySlot[slot]
	if *place == nil {
		if ps.bySlot != [maxPorts]*port{} {
			_ = ps.home.Do(ps.open) // two slots that share a port only lose some packets
		}
		*place = ps.opened[len(ps.opened)-1]
	}
	return *place
}

func (ps *ports) close() error {
	err := ps.home.Close()
	for _, p := range ps.opened {
		err = errors.Join(err, p.close())
	}
	return err
}
