// Package rsocket is rdma-core's stream sockets over RDMA, on its wire.
//
// Each end WRITEs the stream into buffers that the other has offered, and a short
// message announces each WRITE. Buffers and messages are both limited by credit.
//
// No call waits for the peer. One that would gives EAGAIN, and Stack.Watch then has a
// descriptor become readable once it is worth trying again. So the caller can sleep in
// a system call of its own, with other descriptors, where signals reach it.
// Every type is safe for concurrent use.
package rsocket

import (
	"errors"
	"maps"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/bytestream"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// Network is where a Stack finds its connection manager and its devices.
type Network interface {
	NewID(*cm.Channel, cm.PortSpace, verbs.QPType) (*cm.ID, error)
	Device(name string) (*verbs.Device, error)
}

// Stack holds a process's sockets.
type Stack struct {
	network Network
	// lacksImmediates reports whether a device's messages must be SENDs.
	lacksImmediates func(*verbs.Device) bool

	// mu guards the rest, and everything that is reached from there. Nothing waits
	// for an agent or a peer under it.
	mu       sync.Mutex
	sockets  map[int]*Socket
	epolls   map[int]*Epoll
	queues   []*queue
	sleepers sleepers
}

// NewStack returns a Stack with no sockets.
func NewStack(network Network) *Stack {
	return &Stack{
		network: network, sockets: map[int]*Socket{}, epolls: map[int]*Epoll{},
		lacksImmediates: func(d *verbs.Device) bool { return d.Port().IWARP },
		sleepers:        sleepers{asleep: map[Waiter]struct{}{}},
	}
}

// Socket returns the socket that has a descriptor, or nil.
func (st *Stack) Socket(fd int) *Socket {
	st.mu.Lock()
	defer st.mu.Unlock()
	return st.sockets[fd]
}

// enrol gives a socket its descriptor. That is an empty epoll instance, which the
// kernel never reports as ready, so callers can leave it among those that they poll.
func (st *Stack) enrol(s *Socket) error {
	fd, err := st.newDescriptor(unix.EPOLL_CLOEXEC)
	if err == nil {
		s.fd = fd
		st.sockets[fd] = s
	}
	return err
}

func (st *Stack) newDescriptor(flags int) (int, error) {
	if err := st.openChannels(); err != nil {
		return -1, err
	}
	return unix.EpollCreate1(flags)
}

// Sockets returns all that are open.
func (st *Stack) Sockets() []*Socket {
	st.mu.Lock()
	defer st.mu.Unlock()
	return slices.Collect(maps.Values(st.sockets))
}

// Close closes every socket, without waiting for its data. No other call may be under way.
func (st *Stack) Close() (err error) {
	for _, s := range st.Sockets() {
		err = errors.Join(err, s.Close())
	}
	for _, e := range slices.Collect(maps.Values(st.epolls)) {
		err = errors.Join(err, e.Close())
	}
	for _, q := range st.queues {
		err = errors.Join(err, q.cq.Close())
	}
	return errors.Join(err, st.sleepers.close())
}

func (st *Stack) progress() {
	for _, q := range st.queues {
		q.progress()
	}
}

// reserve takes mu itself, and returns a queue of the device that has room for so many completions.
func (st *Stack) reserve(device *verbs.Device, completions int) (*queue, error) {
	st.mu.Lock()
	defer st.mu.Unlock()
	for _, q := range st.queues {
		if q.device == device && q.reserve(completions) {
			return q, nil
		}
	}
	q, err := newQueue(st, device, completions)
	if err == nil {
		q.reserved = completions
		st.queues = append(st.queues, q)
	}
	return q, err
}

func (st *Stack) unreserve(q *queue, completions int) {
	st.mu.Lock()
	defer st.mu.Unlock()
	q.reserved -= completions
}

// newConn returns a conn on the device of an ID, and gives the ID its QP. It takes mu itself.
func (st *Stack) newConn(id *cm.ID, o *options, changed func()) (*conn, error) {
	device, err := st.network.Device(id.Interface())
	if err != nil {
		return nil, err
	}
	deepest := device.Limits().MaxQueueDepth
	c := &conn{
		changed: changed,
		bySend:  st.lacksImmediates(device),
		in:      newRecvWindow(o.values[recvBuffer], uint16(min(o.values[recvDepth], deepest-spareReceives))),
		ring:    sendRing{size: o.values[sendBuffer], depth: min(o.values[sendDepth], deepest/2-controlRequests-finalRequests)},
		iomap:   iomap{theirs: make([]mapping, o.values[mappings])},
	}
	c.burst = bytestream.NewBurst(&st.mu, c.flush)
	if c.queue, err = st.reserve(device, c.completions()); err != nil {
		return nil, err
	}
	if c.queues, err = bytestream.NewQueues(device, c.config()); err != nil {
		st.unreserve(c.queue, c.completions())
		return nil, err
	}
	c.queue.attach(c)
	if err := id.SetQP(c.queues.QP); err != nil {
		return nil, errors.Join(err, st.closeConn(c))
	}
	return c, nil
}

// closeConn takes mu itself.
func (st *Stack) closeConn(c *conn) error {
	st.mu.Lock()
	c.broken = unix.EBADF
	delete(c.queue.conns, c.queues.QP.Number())
	st.mu.Unlock()

	defer st.unreserve(c.queue, c.completions())
	c.iomap.close()
	return c.queues.Close()
}

func (c *conn) config() bytestream.Config {
	config := bytestream.Config{
		CQ:        c.queue.cq,
		Inbound:   c.in.size() + sglEntries*sgeSize + len(c.iomap.theirs)*mappingSize,
		Outbound:  c.ring.size,
		SendDepth: c.sendDepth(),
		RecvDepth: c.recvDepth(),
		MaxInline: mappingSize,
	}
	if c.bySend {
		config.RecvSize = messageSize
	}
	return config
}

func (c *conn) sendDepth() int {
	depth := c.ring.depth + controlRequests + finalRequests
	if c.bySend {
		return 2 * depth
	}
	return depth
}

func (c *conn) recvDepth() int   { return int(c.in.credits) + spareReceives }
func (c *conn) completions() int { return c.sendDepth() + c.recvDepth() }
