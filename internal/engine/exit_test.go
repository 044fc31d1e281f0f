package engine

import (
	"testing"

	"github.com/xroce/xroce/internal/mono"
)

// echoed is a source that owes an ACK after each message.
type echoed struct {
	engine        *Engine
	arrived, owes bool
}

func (s *echoed) Pending() bool { return false }
func (s *echoed) Arm(Wake) bool { return false }

func (s *echoed) Receive(mono.Time) (arrived bool) {
	arrived, s.arrived = s.arrived, false
	if arrived {
		s.owes = true
		s.engine.OwesAck()
	}
	return arrived
}

func (s *echoed) Transmit(mono.Time) mono.Time {
	s.owes = false
	return mono.Never
}

func TestExitSendsAWaitingAck(t *testing.T) {
	s := &echoed{arrived: true}
	e := New(s, nil)
	s.engine = e
	if err := e.Start(nil, new(uint64)); err != nil {
		t.Fatal(err)
	}
	e.Lock()
	e.Policy.reply.rounds = replyRounds
	e.BeginPoll(true) // without EndPoll, no timer is set
	if !s.owes {
		t.Error("the ACK did not wait")
	}
	e.Unlock()
	BeforeExit()
	e.Lock()
	if s.owes {
		t.Error("the ACK is still waiting")
	}
	if err := e.Close(); err != nil {
		t.Error(err)
	}
}
