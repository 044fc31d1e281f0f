package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"strings"
	"time"

	"github.com/prometheus/procfs"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
)

const (
	// lingerTime is how long an agent that was started on demand outlasts its last program.
	// It spares a script's next program the start, and lets the CM finish its goodbyes.
	lingerTime = 2 * time.Second
	// dismissTime is how long another user's agent may hold up an attach by its silence.
	dismissTime = 5 * time.Second
)

// demand is what keeps such an agent running. The agent's mu guards it.
type demand struct {
	sessions int
	// ends counts how often the last session has ended, so that only the newest timer counts.
	ends int
}

// hold keeps the agent running for a session, until release. It fails if it is too late.
func (a *Agent) hold(p *peer, kind protocol.Kind) (release func(), ok bool) {
	if !a.config.OnDemand || p.own || kind == protocol.AdminSession {
		return func() {}, true
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.demand.sessions++
	return func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.demand.sessions--; a.demand.sessions == 0 {
			a.linger()
		}
	}, !a.stopped
}

// linger stops the agent unless a session begins soon. It needs a.mu.
func (a *Agent) linger() {
	a.demand.ends++
	ends := a.demand.ends
	time.AfterFunc(lingerTime, func() {
		a.mu.Lock()
		defer a.mu.Unlock()
		if a.demand.sessions == 0 && a.demand.ends == ends {
			a.stopLocked(nil)
		}
	})
}

// dismissSocketAgents clears the way for a hook, which would take their packets. It
// fails if one has contexts, or was attached by this user.
func dismissSocketAgents(iface *net.Interface) error {
	if client.Answers(iface, protocol.UserAddress(iface.Index)) {
		return client.AlreadyAttached(iface.Name)
	}
	return dismiss(iface, socketAgents(iface.Index)...)
}

// socketAgents returns the addresses of all users' agents on an interface of the
// calling thread's network namespace, or of those that would listen to this user.
func socketAgents(index int) (addresses []*net.UnixAddr) {
	thread, err := procfs.NewFS("/proc/thread-self")
	var table *procfs.NetUNIX
	if err == nil {
		table, err = thread.NetUNIX()
	}
	if err != nil || os.Geteuid() != 0 {
		return []*net.UnixAddr{protocol.OnDemandAddress(index)}
	}
	const listening = 1 << 16
	for _, row := range table.Rows {
		if row.Flags&listening != 0 && strings.HasPrefix(row.Path, protocol.Address(index).Name+"/") {
			addresses = append(addresses, &net.UnixAddr{Net: "unix", Name: row.Path})
		}
	}
	return addresses
}

// dismiss has agents stop, and fails only if one refuses.
func dismiss(iface *net.Interface, addresses ...*net.UnixAddr) error {
	ctx, cancel := context.WithTimeout(context.Background(), dismissTime)
	defer cancel()
	for _, address := range addresses {
		if err := client.Dismiss(ctx, iface, address); errors.Is(err, client.ErrRefused) {
			return fmt.Errorf("programs use %s through UDP sockets, and its agent %w", iface.Name, err)
		}
	}
	return nil
}
