package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/loader"
)

const (
	// helloTimeout is how long a connection may stay without a session.
	helloTimeout = 30 * time.Second
	// maxUserConnections is how many a permitted user may hold.
	maxUserConnections = 4096
	// maxRefusedConnections is how many more are kept only to be told why not: for
	// each permitted user, and for all the others together.
	maxRefusedConnections = 64
	// unpermitted is the account of every user who is not permitted. No user has this ID.
	unpermitted = ^uint32(0)
)

// A sessionKind starts a session for a permitted peer, by registering handlers on
// its connection. The result, if not nil, runs when the connection has ended and
// every handler has returned.
type sessionKind func(a *Agent, p *peer) (end func())

var sessionKinds = map[protocol.Kind]sessionKind{
	protocol.ContextSession: startContextSession,
	protocol.ResumeSession:  startResumeSession,
	protocol.AdminSession:   startAdminSession,
	protocol.CMSession:      startCMSession,
}

// A peer is one connection. It ends when its socket closes or its process exits.
type peer struct {
	protocol.Credentials
	// process is from processID or else, after the greeting, from tokenID.
	process uint64
	conn    *ipc.Conn
	// served is closed once the connection has been cleaned up after.
	served chan struct{}
	// own is set for the agent's connection to itself.
	own bool
	// excess is set for a connection past its user's limit.
	excess bool
}

func (a *Agent) accept() {
	for {
		socket, err := a.listener.AcceptUnix()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			a.warn("cannot accept a connection", err)
			time.Sleep(100 * time.Millisecond) // out of descriptors, most likely
			continue
		}
		if err := a.admit(socket, false); err != nil {
			a.log.Debug("refused a connection: " + err.Error())
		}
	}
}

// admit takes a socket and serves it in the background.
func (a *Agent) admit(socket *net.UnixConn, own bool) error {
	credentials, err := protocol.PeerCredentials(socket)
	if err != nil {
		return errors.Join(err, socket.Close())
	}
	process, err := protocol.PeerProcess(socket, credentials.PID)
	if err != nil {
		return errors.Join(err, socket.Close())
	}
	p := &peer{Credentials: credentials, served: make(chan struct{}), own: own}
	p.process, _ = processID(process) // If that fails, the greeting has a token.

	a.mu.Lock()
	defer a.mu.Unlock()
	account, limit := p.UID, maxUserConnections
	if !a.permits(p) && !a.hasOrphan(p.process) {
		account, limit = unpermitted, 0
	}
	if a.usage(account).connections >= limit+maxRefusedConnections {
		return errors.Join(fmt.Errorf("user %d has too many", p.UID), process.Close(), socket.Close())
	}
	p.excess = a.usage(account).connections >= limit
	a.usage(account).connections++
	limits := protocol.AgentLimits
	limits.Budget = &a.usage(account).budget
	p.conn = ipc.New(socket, limits)
	a.peers[p] = struct{}{}
	a.serving.Go(func() {
		defer close(p.served)
		a.serve(p, process)
		a.mu.Lock()
		defer a.mu.Unlock()
		a.usage(account).connections--
		delete(a.peers, p)
	})
	return nil
}

func (a *Agent) permits(p *peer) bool {
	return p.Privileged() || slices.ContainsFunc(a.groupID, func(gid uint32) bool { return slices.Contains(p.Groups, gid) })
}

func (a *Agent) serve(p *peer, process *os.File) {
	// A forked child keeps the socket open, so only the pidfd shows the death.
	var watcher sync.WaitGroup
	if process != nil {
		watcher.Go(func() {
			awaitExit(process)
			p.conn.Close()
		})
	}
	defer watcher.Wait()
	defer process.Close()

	silence := time.AfterFunc(helloTimeout, p.conn.Close)
	defer silence.Stop()
	var end func()
	release := func() {}
	var greeted sync.Once
	protocol.Hello.Handle(p.conn, func(_ context.Context, greeting protocol.Greeting) (ipc.None, error) {
		start, err := a.checkGreeting(p, greeting)
		if err != nil {
			p.conn.Close()
			return ipc.None{}, err
		}
		err = errors.New("this connection already has a session")
		greeted.Do(func() {
			silence.Stop()
			p.process = cmp.Or(p.process, tokenID(greeting.Token))
			var wanted bool
			if release, wanted = a.hold(p, greeting.Kind); !wanted {
				a.hangUp(p) // The program then starts another agent.
				return
			}
			end, err = start(a, p), nil
		})
		return ipc.None{}, err
	})
	p.conn.Run()
	if end != nil {
		end()
	}
	release()
}

func (a *Agent) checkGreeting(p *peer, greeting protocol.Greeting) (sessionKind, error) {
	name := a.name()
	// A process may have dropped its privileges since it opened the context to resume.
	permitted := a.permits(p) || greeting.Kind == protocol.ResumeSession
	switch start := sessionKinds[greeting.Kind]; {
	case !permitted && a.config.Mode == loader.Socket:
		return nil, fmt.Errorf("this agent of %s is another user's; open the device to start your own", name)
	case !permitted && a.config.Group == "":
		return nil, fmt.Errorf("only root may use xroce on %s; use sudo, or attach with --group", name)
	case !permitted:
		return nil, fmt.Errorf("only root and group %s may use xroce on %s; use sudo, or join that group and log in again", a.config.Group, name)
	case p.excess && a.permits(p):
		return nil, ipc.NoMemory("user %d has %d connections to the agent of %s, which is the limit; close some", p.UID, maxUserConnections, name)
	case greeting.Version != protocol.Version || start == nil:
		return nil, a.versionError()
	default:
		return start, nil
	}
}

func (a *Agent) versionError() error {
	return fmt.Errorf("the agent of %s is from another version of xroce than this program; use the same build, or kill -9 the agent (process %d) and attach again",
		a.name(), os.Getpid())
}

func (a *Agent) name() string {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.state.Name
}
