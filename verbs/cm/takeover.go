package cm

import (
	"context"
	"maps"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/cmcore"
)

// An agent that is killed or replaced takes the connection manager's state with it,
// while the QPs carry on. Each link then notes what its IDs need, and tells the next.

// history is what an agent has said of an ID, read or not. It is guarded by the host's mu.
type history struct {
	memo               cmcore.Memo
	established, ended bool
}

func (h *history) note(news cmcore.Event) {
	switch news.Type {
	case cmcore.Requested, cmcore.Replied:
		h.memo = news.Memo
	case cmcore.Established:
		h.established = true
	default:
		h.ended = true
	}
}

// follow moves the link from agent to agent, until the device goes or ctx ends.
func (l *link) follow(ctx context.Context) {
	for session := l.current(); session != nil; {
		select {
		case <-session.Done():
		case <-ctx.Done():
		}
		var next *client.Session
		if ctx.Err() == nil {
			l.suspend()
			next, _ = session.AwaitSuccessor(ctx) // either reason to fail is final
		}
		session.Close()
		if session = next; next != nil {
			l.resume(next)
		}
	}
	l.remove()
}

func (l *link) suspend() {
	l.host.mu.Lock()
	ids := slices.Collect(maps.Values(l.ids))
	l.host.mu.Unlock()
	for _, id := range ids {
		id.suspend(l)
	}
}

func (id *ID) suspend(l *link) {
	id.mu.Lock()
	defer id.mu.Unlock()
	id.host.mu.Lock()
	past := id.history
	id.host.mu.Unlock()
	switch {
	case id.state <= routeResolved:
		l.remind(cmcore.Command{Op: cmcore.Bind, ID: id.handle, Binding: id.binding})
		if id.state == listening {
			l.remind(cmcore.Command{Op: cmcore.Listen, ID: id.handle, Backlog: id.backlog})
		}
	case id.device != l || id.state >= failed || past.ended || id.datagram() && id.state >= accepted:
	case id.state == connected || past.established:
		l.remind(cmcore.Command{Op: cmcore.Restore, ID: id.handle, Memo: past.memo, Offer: id.ours})
		if id.disconnecting {
			id.disconnectAlone()
		}
	default:
		id.state = failed
		id.raise(&Event{Type: EventConnectError, Err: fail(unix.ECONNABORTED, "the agent of %s stopped during the handshake; try again", l.name)})
	}
}

// disconnectAlone ends a connection at once, and leaves the next agent to tell the peer.
func (id *ID) disconnectAlone() {
	l := id.device
	l.remind(cmcore.Command{Op: cmcore.Close, ID: id.handle})
	id.host.mu.Lock()
	defer id.host.mu.Unlock()
	if !id.history.ended {
		id.history.ended = true
		id.post(&Event{Type: EventDisconnected, ID: id})
	}
	delete(l.ids, id.handle)
}

// remind tells the agent or, if there is none, the next one.
func (l agentManager) remind(command cmcore.Command) {
	l.host.mu.Lock()
	defer l.host.mu.Unlock()
	if !l.lost() {
		protocol.CMTell.Send(l.current().Conn, command)
	} else if !l.removed {
		l.reminders = append(l.reminders, command)
	}
}

// resume waits for each reminder, since all at once could be more than a socket may queue.
func (l *link) resume(session *client.Session) {
	protocol.CMEvent.Handle(session.Conn, l.receive)
	l.host.mu.Lock()
	defer l.host.mu.Unlock()
	for len(l.reminders) > 0 {
		command := l.reminders[0]
		l.reminders = l.reminders[1:]
		l.host.mu.Unlock()
		// If this agent has gone too, its successor is told everything again. A
		// connection that cannot be restored still carries data, so only a lost port is news.
		if result, _ := client.Call(session, protocol.CMCall, command); result.Err != nil && command.Op == cmcore.Bind {
			l.receive(cmcore.Event{Type: cmcore.Failed, ID: command.ID, Err: result.Err})
		}
		l.host.mu.Lock()
	}
	l.session.Store(session)
}

// remove tells each ID whose last device this was, unless it is bound to none and
// Watch may bring another.
func (l *link) remove() {
	l.host.retire(l.name)
	watches := l.host.watches()
	for _, id := range l.orphans() {
		id.mu.Lock()
		if id.device != nil || !watches {
			id.raise(&Event{Type: EventDeviceRemoval, Err: l.lostError()})
		}
		id.mu.Unlock()
	}
}

// orphans empties the link for good, and returns the IDs that have no other.
func (l *link) orphans() (ids []*ID) {
	l.host.mu.Lock()
	defer l.host.mu.Unlock()
	held := l.ids
	l.ids, l.reminders, l.removed = map[cmcore.Handle]*ID{}, nil, true
	for handle, id := range held {
		if !slices.ContainsFunc(l.host.links, func(other *link) bool { return other.ids[handle] == id }) {
			ids = append(ids, id)
		}
	}
	return ids
}
