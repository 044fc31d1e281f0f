package client

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/protocol"
)

var (
	// ErrNoAgent matches the error for an interface that has no agent.
	ErrNoAgent = errors.New("no xroce agent is running")
	// ErrImpostor matches the error for an agent's address that another user holds.
	ErrImpostor = errors.New("an impostor")
	// ErrAttached matches the error of Listen on an interface that has an agent.
	ErrAttached = errors.New("xroce is already attached")

	errUnmapped = errors.New("a user outside this user namespace")
)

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

// An addressing gives the address of one kind of agent, by its interface's index.
type addressing func(index int) *net.UnixAddr

var (
	attachedAgents = []addressing{protocol.Address, protocol.UserAddress}
	// allAgents is in the order of preference.
	allAgents = []addressing{protocol.Address, protocol.UserAddress, protocol.OnDemandAddress}
)

// Attached returns the interfaces of the calling thread's network namespace whose
// agent `xroce attach` has started.
func Attached() ([]string, error) { return list(attachedAgents) }

// List is Attached, unless that finds none. It then returns the interfaces for which
// this user's programs have started an agent.
func List() ([]string, error) {
	names, err := Attached()
	if len(names) > 0 || err != nil {
		return names, err
	}
	return list([]addressing{protocol.OnDemandAddress})
}

func list(kinds []addressing) ([]string, error) {
	all, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("list network interfaces: %w", err)
	}
	var names []string
	for i := range all {
		socket, err := connectAny(&all[i], kinds)
		if errors.Is(err, ErrNoAgent) || errors.Is(err, ErrImpostor) || errors.Is(err, errUnmapped) {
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

// Answers reports whether an agent that this user trusts listens at an address.
func Answers(iface *net.Interface, address *net.UnixAddr) bool {
	socket, err := connect(iface, address)
	return err == nil && socket.Close() == nil
}

func onlyDevice() (string, error) {
	names, err := List()
	switch {
	case err != nil:
		return "", err
	case len(names) == 0:
		return "", fmt.Errorf("%w in this network namespace; a program starts one when it opens a device, or start one with `sudo xroce attach IFACE`", ErrNoAgent)
	case len(names) > 1:
		return "", fmt.Errorf("xroce is attached to several interfaces; name one of %s", strings.Join(names, ", "))
	}
	return names[0], nil
}

type impostorError struct {
	iface string
	peer  protocol.Credentials
}

func (e *impostorError) Unwrap() error { return ErrImpostor }

func (e *impostorError) Error() string {
	return fmt.Sprintf("the xroce socket of %s is held by process %d of user %d, not by root or by this user; end that process",
		e.iface, e.peer.PID, e.peer.UID)
}

// connectAny goes past an impostor, who must not be able to hide the user's own agent.
func connectAny(iface *net.Interface, kinds []addressing) (socket *net.UnixConn, err error) {
	var impostor error
	for _, address := range kinds {
		socket, err = connect(iface, address(iface.Index))
		if errors.Is(err, ErrImpostor) {
			impostor = cmp.Or(impostor, err)
		} else if !errors.Is(err, ErrNoAgent) {
			return socket, err
		}
	}
	return nil, cmp.Or(impostor, err)
}

func connect(iface *net.Interface, address *net.UnixAddr) (*net.UnixConn, error) {
	socket, err := net.DialUnix("unix", nil, address)
	if errors.Is(err, unix.ECONNREFUSED) {
		return nil, fmt.Errorf("%w on %s; a program starts one when it opens the device, or start one with `sudo xroce attach %[2]s`", ErrNoAgent, iface.Name)
	}
	if err != nil {
		return nil, fmt.Errorf("reach the agent of %s: %w", iface.Name, err)
	}
	// Anyone can bind an abstract name.
	peer, err := protocol.PeerCredentials(socket)
	switch {
	case err != nil:
	case peer.Privileged():
		return socket, nil
	case peer.UID == protocol.Unmapped:
		err = fmt.Errorf("the agent of %s belongs to %w, where root cannot be told from a stranger; run outside it, or use another interface", iface.Name, errUnmapped)
	default:
		err = &impostorError{iface.Name, peer}
	}
	return nil, errors.Join(err, socket.Close())
}

// Listen claims the socket of an interface's hook.
func Listen(iface *net.Interface) (*net.UnixListener, error) {
	return ListenAt(iface, protocol.Address(iface.Index))
}

// ListenAt claims one of an interface's addresses. Only one process at a time can hold it.
func ListenAt(iface *net.Interface, address *net.UnixAddr) (*net.UnixListener, error) {
	// The name is taken and yet refuses connections while an agent starts or dies.
	for deadline := time.Now().Add(time.Second); time.Now().Before(deadline); time.Sleep(firstPause) {
		listener, err := net.ListenUnix("unix", address)
		if !errors.Is(err, unix.EADDRINUSE) {
			return listener, err
		}
		socket, err := connect(iface, address)
		if err == nil {
			return nil, errors.Join(AlreadyAttached(iface.Name), socket.Close())
		}
		if !errors.Is(err, ErrNoAgent) {
			return nil, err
		}
	}
	return nil, fmt.Errorf("another process holds the socket %s; try again, or find it with `ss -xap`", address)
}

// AlreadyAttached returns an error that matches ErrAttached.
func AlreadyAttached(name string) error {
	return fmt.Errorf("%w to %s; see `xroce status %[2]s`, or run `xroce detach %[2]s` first", ErrAttached, name)
}
