package iwcm

import (
	"net/netip"
	"os"
	"sync"
	"time"
)

// Some servers, perftest among them, close their listener, tell a connected client to go
// ahead, and only then listen on the same port again. The client's connect would be refused
// if it came first, so either end allows relistenTime for that while there is a connection.
const relistenTime = 2 * time.Second

// listeners knows which of them have connections. It is safe for concurrent use.
type listeners struct {
	mu sync.Mutex
	// connections has the program's own listeners under ownPort.
	connections map[netip.AddrPort]int
	// parked sockets go on listening after their endpoints have closed, and accept nothing.
	parked map[netip.AddrPort]*parked
}

type parked struct {
	socket  socket
	binding Binding
	timer   *time.Timer
}

func ownPort(local netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(netip.Addr{}, local.Port())
}

// count adds to the connections of a listener, and returns how many there are.
func (l *listeners) count(listener netip.AddrPort, n int) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.connections == nil {
		l.connections, l.parked = map[netip.AddrPort]int{}, map[netip.AddrPort]*parked{}
	}
	n += l.connections[listener]
	l.connections[listener] = n
	if n == 0 {
		delete(l.connections, listener)
		l.release(listener)
	}
	return n
}

// park takes over a listening socket, if it has a connection.
func (l *listeners) park(s socket, b Binding) {
	l.mu.Lock()
	defer l.mu.Unlock()
	port := ownPort(b.Addr)
	if l.connections[port] <= 0 || l.parked[port] != nil {
		return
	}
	fd, err := s.detach() // which ends the accepting
	if err != nil {
		return
	}
	p := &parked{socket: socket{os.NewFile(uintptr(fd), "iwarp"), s.v6}, binding: b}
	p.timer = time.AfterFunc(relistenTime, func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		if l.parked[port] == p {
			l.release(port)
		}
	})
	l.parked[port] = p
}

// unpark returns the socket that was parked with this binding, or else frees the port.
func (l *listeners) unpark(b Binding) (_ socket, found bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	port := ownPort(b.Addr)
	p := l.parked[port]
	if p == nil || p.binding != b {
		l.release(port)
		return socket{}, false
	}
	p.timer.Stop()
	delete(l.parked, port)
	return p.socket, true
}

func (l *listeners) releaseAll() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for port := range l.parked {
		l.release(port)
	}
}

// release needs l.mu.
func (l *listeners) release(port netip.AddrPort) {
	if p := l.parked[port]; p != nil {
		p.timer.Stop()
		p.socket.hangUp()
		delete(l.parked, port)
	}
}
