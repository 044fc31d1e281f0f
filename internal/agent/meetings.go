package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/link/shm"
	"github.com/xroce/xroce/maps"
)

const (
	// A context misses an invitation while it is opening, or moving to a new agent.
	inviteAgain = 100 * time.Millisecond
	// maxInvitations is for a process that has stopped.
	maxInvitations = 100
)

// meetings gives two contexts that ask for each other the ends of a channel. It keeps
// nothing of a channel, and makes none before both have asked.
type meetings struct {
	mu      sync.Mutex
	waiting map[invitation]chan shm.End
}

type invitation struct{ from, to *tenant }

var errNoMeeting = errors.New("the other context does not answer")

func (t *tenant) meet(_ context.Context, slot maps.Slot) (protocol.Side, []*os.File, error) {
	a := t.agent
	a.mu.Lock()
	other := a.tenants[slot]
	a.mu.Unlock()
	if other == nil || other == t || other.orphaned() {
		return protocol.Side{}, nil, fmt.Errorf("there is no other context %d", slot)
	}
	var end shm.End
	err := t.whileAlive(func() (err error) {
		end, err = a.meetings.meet(invitation{t, other})
		return err
	})
	return protocol.Side{Second: end.Second}, []*os.File{end.Memory, end.Bell}, err
}

func (m *meetings) meet(i invitation) (shm.End, error) {
	answer, err := m.enter(i)
	if err != nil {
		return shm.End{}, err
	}
	for n := 0; n < maxInvitations && m.invite(i, answer); n++ {
		select {
		case end := <-answer:
			return end, nil
		case <-time.After(inviteAgain):
		case <-i.from.alive.Done():
		case <-i.to.alive.Done():
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(answer) > 0 {
		return <-answer, nil
	}
	delete(m.waiting, i)
	return shm.End{}, errNoMeeting
}

// enter returns where the caller's end will come.
func (m *meetings) enter(i invitation) (chan shm.End, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.waiting[i] != nil {
		return nil, errors.New("that context has been invited already")
	}
	answer, back := make(chan shm.End, 1), invitation{i.to, i.from}
	if m.waiting[back] == nil {
		m.waiting[i] = answer
		return answer, nil
	}
	first, second, err := shm.NewEnds()
	if err != nil {
		return nil, err
	}
	m.waiting[back] <- first
	delete(m.waiting, back)
	answer <- second
	return answer, nil
}

// invite reports whether there is anything to wait for. An invitation never follows its
// meeting's reply, where it would start another.
func (m *meetings) invite(i invitation, answer chan shm.End) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(answer) > 0 || i.from.alive.Err() != nil || i.to.alive.Err() != nil {
		return false
	}
	protocol.Invited.Update(i.to.peer.conn, fmt.Sprint(i.from.slot), i.from.slot)
	return true
}

// announceLeaving comes before the slot can be given out again. It needs a.mu.
func (a *Agent) announceLeaving(slot maps.Slot) {
	for _, t := range a.tenants {
		if !t.orphaned() {
			protocol.Left.Update(t.peer.conn, fmt.Sprint(slot), slot)
		}
	}
}
