package client

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/namespace"
)

// ErrNoAgent matches the error for an interface that xroce is not attached to.
var ErrNoAgent = errors.New("no xroce agent is running")

// callTimeout bounds the wait for an agent that is stopped or stuck.
const callTimeout = 30 * time.Second

// FindInterface looks up a name in the calling thread's network namespace.
func FindInterface(name string) (*net.Interface, error) {
	all, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	for i := range all {
		if all[i].Name == name {
			return &all[i], nil
		}
	}
	// As `ip link` prints the name of a veth or VLAN, and as libibverbs names the device.
	plain, _, _ := strings.Cut(strings.TrimPrefix(name, "xroce_"), "@")
	for i := range all {
		if all[i].Name == plain {
			return &all[i], nil
		}
	}
	return nil, fmt.Errorf("there is no network interface named %q; `ip link` lists those of this namespace", name)
}

// List returns the interfaces of the calling thread's network namespace that
// have an agent.
func List() ([]string, error) {
	all, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	var names []string
	for i := range all {
		socket, err := connect(&all[i])
		if _, impostor := errors.AsType[*impostorError](err); impostor || errors.Is(err, ErrNoAgent) {
			continue
		}
		if err != nil {
			return nil, err
		}
		_ = socket.Close() // nothing was sent
		names = append(names, all[i].Name)
	}
	return names, nil
}

func onlyDevice() (string, error) {
	names, err := List()
	switch {
	case err != nil:
		return "", err
	case len(names) == 0:
		return "", fmt.Errorf("%w in this network namespace; start one with `sudo xroce attach IFACE`", ErrNoAgent)
	case len(names) > 1:
		return "", fmt.Errorf("xroce is attached to several interfaces; name one of %s", strings.Join(names, ", "))
	}
	return names[0], nil
}

type impostorError struct {
	iface string
	peer  protocol.Credentials
}

func (e *impostorError) Error() string {
	return fmt.Sprintf("the xroce socket of %s is held by process %d of user %d, not by root; end that process",
		e.iface, e.peer.PID, e.peer.UID)
}

func connect(iface *net.Interface) (*net.UnixConn, error) {
	socket, err := net.DialUnix("unix", nil, protocol.Address(iface.Index))
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil, fmt.Errorf("%w on %s; start one with `sudo xroce attach %[2]s`", ErrNoAgent, iface.Name)
	}
	if err != nil {
		return nil, fmt.Errorf("reach the agent of %s: %w", iface.Name, err)
	}
	// Anyone can bind an abstract name.
	peer, err := protocol.PeerCredentials(socket)
	if err == nil && !peer.Privileged() {
		err = &impostorError{iface.Name, peer}
	}
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	return socket, nil
}

// Listen claims an interface's socket. Only one process at a time can hold it.
func Listen(iface *net.Interface) (*net.UnixListener, error) {
	// The name is taken and yet refuses connections while an agent starts or dies.
	for deadline := time.Now().Add(time.Second); time.Now().Before(deadline); time.Sleep(firstPause) {
		listener, err := net.ListenUnix("unix", protocol.Address(iface.Index))
		if !errors.Is(err, unix.EADDRINUSE) {
			return listener, err
		}
		socket, err := connect(iface)
		if err == nil {
			return nil, errors.Join(AlreadyAttached(iface.Name), socket.Close())
		}
		if !errors.Is(err, ErrNoAgent) {
			return nil, err
		}
	}
	return nil, fmt.Errorf("another process holds the socket %s; try again, or find it with `ss -xap`", protocol.Address(iface.Index))
}

// ErrAttached matches the error of Listen on an interface that has an agent.
var ErrAttached = errors.New("xroce is already attached")

// AlreadyAttached returns that error.
func AlreadyAttached(name string) error {
	return fmt.Errorf("%w to %s; see `xroce status %[2]s`, or run `xroce detach %[2]s` first", ErrAttached, name)
}

// A Session is a connection to an agent.
type Session struct {
	*ipc.Conn
	// Interface is the name that the interface had when the session began.
	Interface string

	kind    protocol.Kind
	index   int
	removed atomic.Bool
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
	s, err := open(iface)
	if err != nil {
		return nil, err
	}
	return s.greet(kind)
}

func open(iface *net.Interface) (*Session, error) {
	socket, err := connect(iface)
	if err != nil {
		return nil, err
	}
	home, err := namespace.Current()
	if err != nil {
		return nil, errors.Join(err, socket.Close())
	}
	return &Session{Conn: ipc.New(socket, protocol.ClientLimits), Interface: iface.Name, index: iface.Index, home: home}, nil
}

// Greet starts a session on a socket that leads to an agent, and takes the socket.
// Such a session has no successor.
func Greet(socket *net.UnixConn, iface string, kind protocol.Kind) (*Session, error) {
	s := &Session{Conn: ipc.New(socket, protocol.ClientLimits), Interface: iface}
	s.removed.Store(true)
	return s.greet(kind)
}

func (s *Session) greet(kind protocol.Kind) (*Session, error) {
	s.kind = kind
	protocol.Removed.Handle(s.Conn, func(ipc.None) { s.removed.Store(true) })
	go s.Run()
	if _, err := Call(s, protocol.Hello, protocol.Greeting{Version: protocol.Version, Kind: kind, Token: processToken}); err != nil {
		s.Close()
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
	case errors.Is(err, ipc.ErrClosed):
		return fmt.Errorf("%w on %s any more; start one with `sudo xroce attach %[2]s`", ErrNoAgent, s.Interface)
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("the agent of %s does not answer (%w); check that its process is not stopped", s.Interface, err)
	}
	return err
}
