package client

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/namespace"
)

// callTimeout bounds the wait for an agent that is stopped or stuck.
const callTimeout = 30 * time.Second

// A Session is a connection to an agent.
type Session struct {
	*ipc.Conn
	// Interface is the name that the interface had when the session began.
	Interface string

	kind    protocol.Kind
	index   int
	removed atomic.Bool
	// hooked is set if the agent is that of a hook. Only then can another take over.
	hooked bool
	// home is where a successor is to be found, and nil once the session is closed.
	homeMu sync.Mutex
	home   *namespace.Handle
}

// Dial starts a session with the agent of an interface in the calling thread's
// network namespace. The name "" picks the only such interface.
func Dial(name string, kind protocol.Kind) (*Session, error) {
	var err error
	if name == "" {
		if name, err = onlyDevice(); err != nil {
			return nil, err
		}
	}
	iface, err := FindInterface(name)
	if err != nil {
		return nil, err
	}
	s, err := open(iface, allAgents)
	if err != nil {
		return nil, err
	}
	return s.greet(kind)
}

func open(iface *net.Interface, kinds []addressing) (*Session, error) {
	socket, err := connectAny(iface, kinds)
	if err != nil {
		return nil, err
	}
	home, err := namespace.Current()
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	hooked := socket.RemoteAddr().String() == protocol.Address(iface.Index).Name
	return &Session{Conn: ipc.New(socket, protocol.ClientLimits), Interface: iface.Name, index: iface.Index, hooked: hooked, home: home}, nil
}

// Greet starts a session on a socket that leads to an agent, and takes the socket.
// Such a session has no successor.
func Greet(socket *net.UnixConn, iface string, kind protocol.Kind) (*Session, error) {
	s := &Session{Conn: ipc.New(socket, protocol.ClientLimits), Interface: iface}
	return s.greet(kind)
}

func (s *Session) greet(kind protocol.Kind) (*Session, error) {
	s.kind = kind
	protocol.Removed.Handle(s.Conn, func(ipc.None) { s.removed.Store(true) })
	go s.Run()
	if _, err := Call(s, protocol.Hello, protocol.Greeting{Version: protocol.Version, Kind: kind, Token: processToken}); err != nil {
		s.Close()
		if s.removed.Load() { // It was stopping.
			err = s.Explain(ipc.ErrClosed)
		}
		return nil, err
	}
	return s, nil
}

var processToken = rand.Uint64()

// Close ends the session and waits until its socket is closed. It may be called twice.
func (s *Session) Close() {
	s.homeMu.Lock()
	if s.home != nil {
		_ = s.home.Close() // only a descriptor
		s.home = nil
	}
	s.homeMu.Unlock()
	s.Conn.Close()
	<-s.Done()
}

// Call runs a method that the agent answers promptly.
func Call[Request, Reply any](s *Session, method ipc.Method[Request, Reply], request Request) (Reply, error) {
	ctx, cancel := context.WithTimeout(context.Background(), callTimeout)
	defer cancel()
	reply, err := method.Call(ctx, s.Conn, request)
	return reply, s.Explain(err)
}

// Explain adds the cause and the remedy to the error of a call that got no reply.
func (s *Session) Explain(err error) error {
	switch {
	case errors.Is(err, ipc.ErrClosed) && !s.hooked:
		return fmt.Errorf("%w on %s any more; open the device again", ErrNoAgent, s.Interface)
	case errors.Is(err, ipc.ErrClosed):
		return fmt.Errorf("%w on %s any more; start one with `sudo xroce attach %[2]s`", ErrNoAgent, s.Interface)
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("the agent of %s does not answer (%w); check that its process is not stopped", s.Interface, err)
	}
	return err
}
