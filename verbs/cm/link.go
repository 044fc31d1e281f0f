package cm

import (
	"errors"
	"slices"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/cmcore"
)

// A manager carries out the commands of IDs, and gives their events to link.receive.
type manager interface {
	// call runs a command and waits for the outcome.
	call(cmcore.Command) (port uint16, err error)
	// tell sends a command whose outcome is an event.
	tell(cmcore.Command) error
	// remind is tell for a command that must outlast a change of agents.
	remind(cmcore.Command)
}

// agentManager is a RoCE device's manager, which is in its agent.
type agentManager struct{ *link }

// A link is the way to the manager of one interface.
type link struct {
	manager
	host    *Host
	name    string
	session atomic.Pointer[client.Session]

	// Guarded by host.mu.
	ids map[cmcore.Handle]*ID
	// reminders wait for the next agent, unless the device has been removed.
	reminders []cmcore.Command
	removed   bool
}

func newLink(h *Host, session *client.Session) *link {
	l := &link{host: h, name: session.Interface, ids: map[cmcore.Handle]*ID{}}
	l.manager = agentManager{l}
	l.session.Store(session)
	protocol.CMEvent.Handle(session.Conn, l.receive)
	return l
}

func (l *link) current() *client.Session { return l.session.Load() }

func (l *link) lost() bool { return l.current().Context().Err() != nil }

func (l *link) lostError() error {
	l.host.mu.Lock()
	defer l.host.mu.Unlock()
	return l.lostErrorLocked()
}

func (l *link) lostErrorLocked() error {
	if l.host.closed {
		return errClosed
	}
	return fail(unix.ENODEV, "%v", l.current().Explain(ipc.ErrClosed))
}

func (l agentManager) call(command cmcore.Command) (port uint16, err error) {
	result, err := client.Call(l.current(), protocol.CMCall, command)
	switch {
	case errors.Is(err, client.ErrNoAgent):
		return 0, l.lostError()
	case err == nil && result.Err != nil:
		return 0, result.Err
	}
	return result.Port, err
}

func (l agentManager) tell(command cmcore.Command) error {
	if l.lost() {
		return l.lostError()
	}
	protocol.CMTell.Send(l.current().Conn, command)
	return nil
}

func (l *link) receive(news cmcore.Event) {
	l.host.mu.Lock()
	defer l.host.mu.Unlock()
	id := l.ids[news.ID]
	switch {
	case news.Type == cmcore.Requested:
		l.receiveRequest(news)
	case id == nil:
	case news.Type == cmcore.Unconfirmed:
		go id.confirmByData()
	default:
		id.history.note(news)
		id.post(newEvent(id, news))
	}
}

func (l *link) receiveRequest(news cmcore.Event) {
	listener := l.ids[news.Listener]
	if listener == nil { // it closed while the news was on its way
		go l.remind(cmcore.Command{Op: cmcore.Close, ID: news.ID})
		return
	}
	id := newRequestID(listener, l, news)
	l.ids[news.ID] = id
	id.history.note(news)
	event := newEvent(id, news)
	event.Listener = listener
	listener.post(event)
}

// enrol routes a handle's events to an ID or, given nil, to nobody.
func (l *link) enrol(handle cmcore.Handle, id *ID) {
	l.host.mu.Lock()
	defer l.host.mu.Unlock()
	if id == nil {
		delete(l.ids, handle)
		return
	}
	l.ids[handle] = id
	if l.host.holders != nil {
		l.host.holders[handle] = id
	}
}

// listensEverywhere needs id.mu.
func (id *ID) listensEverywhere() bool { return id.state == listening && !specific(id.local.Addr()) }

// leaveHolders does so, and returns true, unless the ID listens on every device.
func (id *ID) leaveHolders() bool {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.listensEverywhere() {
		return false
	}
	id.host.mu.Lock()
	defer id.host.mu.Unlock()
	delete(id.host.holders, id.handle)
	return true
}

// listenOn extends a listener to those links that it lacks, and whose port is free.
func (id *ID) listenOn(links []*link) {
	id.mu.Lock()
	defer id.mu.Unlock()
	for _, l := range links {
		if !id.listensEverywhere() || slices.Contains(id.links, l) {
			continue
		}
		if _, err := l.call(cmcore.Command{Op: cmcore.Bind, ID: id.handle, Binding: id.binding}); err != nil {
			continue
		}
		l.enrol(id.handle, id)
		id.links = append(slices.Clip(id.links), l)
		l.remind(cmcore.Command{Op: cmcore.Listen, ID: id.handle, Backlog: id.backlog})
	}
}
