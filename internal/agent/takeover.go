package agent

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/loader"
)

const (
	// handOverTimeout allows for an agent that is in the middle of making device memory.
	handOverTimeout = 2 * time.Minute
	// deathTime is how long a killed agent may take to let go of its socket.
	deathTime = 5 * time.Second
)

// thisBuild reads the running executable, even if a newer one has taken its name.
var thisBuild = sync.OnceValues(func() (protocol.Build, error) {
	executable, err := os.Open("/proc/self/exe")
	if err != nil {
		return "", fmt.Errorf("identify this build: %w", err)
	}
	defer executable.Close()
	digest := sha256.New()
	_, err = io.Copy(digest, executable)
	return protocol.Build(fmt.Sprintf("%x", digest.Sum(nil))), err
})

// claim gets the interface's socket and a loaded program. Holding the socket
// proves that no other agent writes to the maps. A running agent is asked for it
// only once the kernel has accepted this build's program.
func (a *Agent) claim(iface *net.Interface) (inherited loader.Inherited, err error) {
	supervision := a.config.Supervision
	if err := supervision.CheckLeftover(a.index); err != nil {
		return inherited, err
	}
	a.listener, err = client.Listen(iface)
	occupied := errors.Is(err, client.ErrAttached)
	if err != nil && (!occupied || supervision.restarted()) {
		return inherited, err
	}
	if err := supervision.CheckLeftover(a.index); err != nil { // again, now that nobody else can change it
		return inherited, err
	}
	a.device, err = loader.Inherit(a.index, a.config.Mode)
	if _, differs := errors.AsType[*loader.LayoutError](err); differs {
		return inherited, fmt.Errorf("%s: %w; end the programs that use it, run `xroce detach --force %[1]s` with either build, and attach again", iface.Name, err)
	}
	switch {
	case err != nil:
		return inherited, err
	case a.device == nil && occupied: // it is only just starting
		return inherited, client.AlreadyAttached(iface.Name)
	case a.device == nil && supervision.restarted():
		return inherited, ErrNoLeftover
	case a.device == nil:
		if err := dismissSocketAgents(iface); err != nil {
			return inherited, err
		}
		likely, err := loader.LikelyMode(a.index, a.config.Mode)
		if err == nil {
			a.device, err = loader.Load(likely)
		}
		return inherited, err
	case occupied:
		if a.listener, err = takeSocket(iface); err != nil {
			return inherited, err
		}
	}
	return a.device.Adopt()
}

// takeSocket gets the socket from the agent that has it. One that has just been
// killed still takes connections for a moment.
func takeSocket(iface *net.Interface) (*net.UnixListener, error) {
	for deadline := time.Now().Add(deathTime); ; time.Sleep(10 * time.Millisecond) {
		listener, err := askToHandOver(iface.Name)
		if errors.Is(err, client.ErrNoAgent) {
			if listener, err = client.Listen(iface); err != nil && time.Now().Before(deadline) {
				continue
			}
		}
		return listener, err
	}
}

// askToHandOver returns the old agent's own socket, so that programs which connect
// in between wait, and no stranger can take the name.
func askToHandOver(name string) (*net.UnixListener, error) {
	build, err := thisBuild()
	if err != nil {
		return nil, err
	}
	session, err := client.Dial(name, protocol.AdminSession)
	if err != nil {
		return nil, err
	}
	defer session.Close()
	ctx, cancel := context.WithTimeout(context.Background(), handOverTimeout)
	defer cancel()
	_, files, err := protocol.HandOver.CallForFiles(ctx, session.Conn, build)
	if err != nil {
		return nil, session.Explain(err)
	}
	defer ipc.CloseFiles(files)
	if len(files) != 1 {
		return nil, fmt.Errorf("the agent of %s sent %d descriptors for its socket; attach again", name, len(files))
	}
	listener, err := net.FileListener(files[0])
	if err != nil {
		return nil, fmt.Errorf("take over the socket of %s: %w; attach again", name, err)
	}
	return listener.(*net.UnixListener), nil
}

// handOver is the old agent's side of askToHandOver.
func (a *Agent) handOver(p *peer, successor protocol.Build) (*os.File, error) {
	if !p.Privileged() {
		return nil, fmt.Errorf("only root may replace the agent of %s; use sudo", a.name())
	}
	if build, err := thisBuild(); err != nil {
		return nil, err
	} else if build == successor && !a.config.Supervision.restarted() {
		return nil, client.AlreadyAttached(a.name())
	}
	listener, err := a.listener.File()
	if err != nil {
		return nil, err
	}
	a.mu.Lock()
	if !a.stopped {
		a.leaving.Store(true)
	}
	err = a.stopFor(p)
	a.mu.Unlock()
	if err != nil {
		return nil, errors.Join(err, listener.Close())
	}
	a.log.Info("handing over to another agent")
	<-a.released
	return listener, nil
}

// RemoveLeftover detaches from an interface, of the calling thread's network
// namespace, whose agent has died. Unless forced, it refuses while that agent's
// contexts are in use.
func RemoveLeftover(iface *net.Interface, force bool) error {
	if err := loader.CheckPrivileges(); err != nil {
		return fmt.Errorf("detach from %s: %w", iface.Name, err)
	}
	claim, err := client.Listen(iface) // keeps a new agent from starting meanwhile
	if err != nil {
		return err
	}
	defer claim.Close()
	if !force {
		err = checkUnused(iface)
	}
	removed := false
	if err == nil {
		removed, err = loader.RemoveLeftover(iface.Index)
	}
	if err == nil && !removed {
		return fmt.Errorf("xroce is not attached to %s; `xroce status` lists the devices", iface.Name)
	}
	return err
}

func checkUnused(iface *net.Interface) error {
	owners, err := loader.LeftoverOwners(iface.Index)
	if _, differs := errors.AsType[*loader.LayoutError](err); differs {
		return fmt.Errorf("cannot tell who uses %s: %w; detach with --force", iface.Name, err)
	}
	var holders []holder
	for _, owner := range owners {
		if p, living := findProcess(owner); living {
			_ = p.pidfd.Close()
			holders = append(holders, holder{command: commandOf(p.pid), pid: p.pid, process: owner.Process})
		}
	}
	if len(holders) > 0 {
		return inUse(iface.Name, holders)
	}
	return err
}

// A holder is a process with a context.
type holder struct {
	command string
	pid     int
	// process tells apart those outside this PID namespace, whose pid is 0.
	process uint64
}

// maxNamed is how many processes a refusal to detach lists.
const maxNamed = 8

func inUse(iface string, holders []holder) error {
	var names []string
	for i, h := range holders {
		if !slices.Contains(holders[:i], h) {
			names = append(names, fmt.Sprintf("%q (pid %d)", h.command, h.pid))
		}
	}
	if len(names) > maxNamed {
		names = append(names[:maxNamed], fmt.Sprintf("and %d more", len(names)-maxNamed))
	}
	return fmt.Errorf("%s is in use by %s; end them, or detach with --force", iface, strings.Join(names, ", "))
}
