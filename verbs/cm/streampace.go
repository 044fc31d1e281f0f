package cm

import (
	"time"

	"github.com/xroce/xroce/internal/mono"
)

const (
	signalEvery  = 32
	shortMessage = 4 << 10
	// quickGap is the most that lies between the messages of a run.
	quickGap = 100 * time.Microsecond
)

// signals picks the messages that get a completion. A run of short ones does mostly
// without, and then draws no ACKs, which would double its packets.
type signals struct {
	unsignaled int
	last       mono.Time
}

// next returns how many messages the completion of this one stands for, or 0 if it needs none.
func (s *signals) next(size int, closing bool, now mono.Time) (messages int) {
	quick := now.Sub(s.last) < quickGap
	s.last = now
	s.unsignaled++
	if quick && size <= shortMessage && !closing && s.unsignaled < signalEvery {
		return 0
	}
	messages = s.unsignaled
	s.unsignaled = 0
	return messages
}

// The scheduler now and then runs a goroutine that has yielded ahead of the others.
const maxYields = 2

// A handoff notices a reader that passes its messages to other goroutines, as gRPC's does.
// Those are queued on the reader's processor, where they would wait while it polls.
type handoff struct {
	// answers is set by each write, so a stream that is only read never yields.
	answers bool
	yields  int
}

func (h *handoff) read() {
	if h.answers {
		h.yields = maxYields
	}
	h.answers = false
}

func (h *handoff) wrote() { *h = handoff{answers: true} }

// shouldYield comes before a read waits.
func (h *handoff) shouldYield() bool {
	if h.yields == 0 {
		return false
	}
	h.yields--
	return true
}
