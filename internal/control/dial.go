package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/control/ipc"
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
	peer  Credentials
}

func (e *impostorError) Error() string {
	return fmt.Sprintf("the xroce socket of %s is held by process %d of user %d, not by root; end that process",
		e.iface, e.peer.PID, e.peer.UID)
}

func connect(iface *net.Interface) (*net.UnixConn, error) {
	socket, err := net.DialUnix("unix", nil, Address(iface.Index))
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil, fmt.Errorf("%w on %s; start one with `sudo xroce attach %[2]s`", ErrNoAgent, iface.Name)
	}
	if err != nil {
		return nil, fmt.Errorf("reach the agent of %s: %w", iface.Name, err)
	}
	// Anyone can bind an abstract name.
	peer, err := PeerCredentials(socket)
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
	listener, err := net.ListenUnix("unix", Address(iface.Index))
	if !errors.Is(err, unix.EADDRINUSE) {
		return listener, err
	}
	socket, err := connect(iface)
	if errors.Is(err, ErrNoAgent) {
		return nil, fmt.Errorf("another process holds the socket %s; try again, or find it with `ss -xap`", Address(iface.Index))
	}
	if err != nil {
		return nil, err
	}
	return nil, errors.Join(fmt.Errorf("xroce is already attached to %s; see `xroce status %[1]s`, or run `xroce detach %[1]s` first", iface.Name), socket.Close())
}

// A Session is a connection to an agent.
type Session struct {
	*ipc.Conn
	// Interface is the name that the interface had when the session began.
	Interface string
}

// Dial starts a session with the agent of an interface in the calling thread's
// network namespace. The name "" picks the only such interface.
func Dial(name string, kind Kind) (*Session, error) {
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
	socket, err := connect(iface)
	if err != nil {
		return nil, err
	}
	return Greet(socket, iface.Name, kind)
}

// Greet starts a session on a socket that leads to an agent, and takes the socket.
func Greet(socket *net.UnixConn, iface string, kind Kind) (*Session, error) {
	s := &Session{Conn: ipc.New(socket, clientLimits), Interface: iface}
	go s.Run()
	if _, err := Call(s, Hello, Greeting{Version: Version, Kind: kind}); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// Close ends the session and waits until its socket is closed.
func (s *Session) Close() {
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
		return fmt.Errorf("%w on %s any more; start one with `sudo xroce attach %[2]s` and open the device again", ErrNoAgent, s.Interface)
	case errors.Is(err, context.DeadlineExceeded):
		return fmt.Errorf("the agent of %s does not answer (%w); check that its process is not stopped", s.Interface, err)
	}
	return err
}
