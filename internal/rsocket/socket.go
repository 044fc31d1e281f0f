package rsocket

import (
	"errors"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

type state uint8

const (
	idle state = iota
	listening
	connecting
	// failed follows connecting, and Connect leads back to idle.
	failed
	connected
	closed
)

// Socket is a stream socket. Its calls fail with the errno that TCP's would.
type Socket struct {
	stack  *Stack
	ipv6   bool
	serial uint64

	// setup is held by the calls that ask an agent, and comes before the Stack's mu.
	// It guards id, and bound, which is the address that the program asked for.
	setup sync.Mutex
	id    *cm.ID
	bound netip.AddrPort
	// workers are the goroutines that follow the ID's events.
	workers sync.WaitGroup

	// The Stack's mu guards the rest.
	fd          int
	state       state
	options     options
	local, peer netip.AddrPort
	// conn is set while the socket is connected, and backlog while it listens.
	conn    *conn
	backlog *backlog
	// err is why connecting failed. reported says that the program has been told
	// of that or of the conn's failure, and announced that Connect has told of success.
	err                 error
	reported, announced bool
	readClosed          bool
	keepAlive           *time.Timer
	watchers            watchers
	interests           []*interest
}

// NewSocket returns a socket of AF_INET6, or else of AF_INET.
func (st *Stack) NewSocket(ipv6 bool) (*Socket, error) {
	s := &Socket{serial: serials.Add(1), stack: st, fd: -1, ipv6: ipv6, options: defaultOptions()}
	s.local = s.anyAddress()
	st.mu.Lock()
	defer st.mu.Unlock()
	return s, st.enrol(s)
}

// FD returns the descriptor that stands for the socket.
func (s *Socket) FD() int { return s.fd }

// IPv6 reports whether the socket is of AF_INET6.
func (s *Socket) IPv6() bool { return s.ipv6 }

func (s *Socket) anyAddress() netip.AddrPort {
	if s.ipv6 {
		return netip.AddrPortFrom(netip.IPv6Unspecified(), 0)
	}
	return netip.AddrPortFrom(netip.IPv4Unspecified(), 0)
}

// locked runs f under the Stack's mu.
var serials atomic.Uint64

// Serial tells the socket from a later one with the same descriptor. It is never 0.
func (s *Socket) Serial() uint64 { return s.serial }

func (s *Socket) locked(f func()) {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	f()
}

func (s *Socket) snapshot() (state, options) {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	return s.state, s.options
}

// Bind gives the socket its address, as cm.ID.Bind does.
func (s *Socket) Bind(address netip.AddrPort) error {
	s.setup.Lock()
	defer s.setup.Unlock()
	if state, _ := s.snapshot(); state != idle || s.id != nil {
		return unix.EINVAL
	}
	if err := s.openID(address); err != nil {
		return err
	}
	s.bound = address
	return nil
}

// openID needs setup. It makes the ID, and binds it if the address is valid.
func (s *Socket) openID(address netip.AddrPort) error {
	_, o := s.snapshot()
	id, err := s.stack.network.NewID(nil, cm.TCP, verbs.RC)
	if err != nil {
		return err
	}
	err = errors.Join(id.SetReuseAddr(o.has(reuseAddress)), id.SetV6Only(o.has(v6Only)))
	if err == nil && address.IsValid() {
		err = id.Bind(address)
	}
	if err != nil {
		return errors.Join(err, id.Close())
	}
	s.id = id
	if local := id.LocalAddr(); local.IsValid() {
		s.locked(func() { s.local = local })
	}
	return nil
}

// closeID needs setup. Closing the ID ends its workers.
func (s *Socket) closeID() error {
	if s.id == nil {
		return nil
	}
	err := s.id.Close()
	s.workers.Wait()
	s.id = nil
	return err
}

// LocalAddr returns this end's address, which is unspecified until it has one.
func (s *Socket) LocalAddr() netip.AddrPort {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	return s.local
}

// RemoteAddr returns the peer's address.
func (s *Socket) RemoteAddr() (netip.AddrPort, error) {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	if s.state != connected {
		return netip.AddrPort{}, unix.ENOTCONN
	}
	return s.peer, nil
}

// Scope returns the index of a connected socket's interface, or else 0.
func (s *Socket) Scope() int {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	if s.state != connected {
		return 0
	}
	return s.conn.queue.device.Port().Index
}

func (s *Socket) connection() (*conn, error) {
	switch s.state {
	case connected:
		return s.conn, nil
	case connecting:
		return nil, unix.EAGAIN
	case failed:
		return nil, s.err
	case closed:
		return nil, unix.EBADF
	default:
		return nil, unix.ENOTCONN
	}
}

// unreported returns the error that SO_ERROR has yet to give.
func (s *Socket) unreported() error {
	switch {
	case s.reported:
		return nil
	case s.state == connected:
		return s.conn.failure()
	default:
		return s.err
	}
}

func (s *Socket) events() (ready Events) {
	switch s.state {
	case connected:
		ready = s.conn.events(s.readClosed)
	case listening:
		ready = s.backlog.events()
	case connecting:
	case closed:
		return Invalid
	case failed:
		ready = Readable | Writable | HangUp
	default:
		ready = Writable | HangUp
	}
	if s.unreported() != nil {
		ready |= Failed
	}
	return ready
}

// changed wakes those who wait for what the socket is now ready for.
func (s *Socket) changed() {
	if len(s.watchers) == 0 && len(s.interests) == 0 {
		return
	}
	ready := s.events()
	s.watchers.wake(&s.stack.sleepers, ready)
	for _, i := range s.interests {
		i.note(ready)
	}
}

// Shutdown ends either direction or both. The peer reads all that was sent first.
// A listener that stops reading fails every Accept.
func (s *Socket) Shutdown(read, write bool) error {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	switch s.state {
	case listening:
		if read {
			s.backlog.err = unix.EINVAL
		}
	case connected:
		s.readClosed = s.readClosed || read
		if write && s.readClosed {
			s.conn.end(disconnected)
		} else if write {
			s.conn.end(shutDown)
		}
	default:
		return unix.ENOTCONN
	}
	s.changed()
	return nil
}

// defaultLinger is far more than a full send buffer takes, unless the peer refuses it.
const defaultLinger = 30 * time.Second

// Finish comes before Close, and disconnects in order. Until the socket is Delivered,
// which needs nothing of the peer's program, it returns how long to wait for that.
func (s *Socket) Finish() (linger time.Duration) {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	linger = defaultLinger
	if s.options.linger.Onoff != 0 {
		linger = time.Duration(uint32(s.options.linger.Linger)) * time.Second
	}
	if s.state != connected || linger == 0 {
		return 0
	}
	s.conn.end(disconnected)
	if s.conn.delivered() {
		return 0
	}
	return linger
}

// Unanswered reports whether, after Finish, the peer's host never confirmed the end.
func (s *Socket) Unanswered() bool {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	return s.state == connected && errors.Is(s.conn.failure(), unix.ETIMEDOUT)
}

// Close frees the socket at once. Without Finish, the peer sees ECONNRESET.
func (s *Socket) Close() error {
	s.setup.Lock()
	defer s.setup.Unlock()
	st := s.stack
	st.mu.Lock()
	if s.state == closed {
		st.mu.Unlock()
		return unix.EBADF
	}
	s.state = closed
	s.scheduleKeepAlive()
	s.leaveEpolls()
	s.changed()
	delete(st.sockets, s.fd)
	st.mu.Unlock()

	if s.backlog != nil {
		s.backlog.stop()
	}
	err := s.closeID()
	if s.backlog != nil {
		err = errors.Join(err, s.backlog.close())
	}
	if s.conn != nil {
		err = errors.Join(err, st.closeConn(s.conn))
	}
	if s.fd >= 0 {
		err = errors.Join(err, unix.Close(s.fd))
	}
	return err
}
