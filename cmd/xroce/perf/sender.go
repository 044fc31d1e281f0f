package perf

import (
	"math"

	"github.com/xroce/xroce/cmd/xroce/perf/handshake"
	"github.com/xroce/xroce/verbs"
)

// A work request's ID has its lane in the low bits. Above that, a send has how
// many its lane has posted up to and including it, and a receive has its slot.
const (
	laneBits  = 16
	laneMask  = 1<<laneBits - 1
	receiveID = 1 << 63

	// unlimited is the goal of a round that the clock ends.
	unlimited = math.MaxInt64 >> laneBits
)

// lane is one QP's stream of messages. Its counts start again with each round.
type lane struct {
	qp     *verbs.QP
	remote verbs.Remote
	to     verbs.Destination
	srq    verbs.SRQN
	// counter is what the target of its atomics held before the round.
	counter uint64

	posted, completed, goal int
	untilSignal             int
}

// sender posts a test's work requests.
type sender struct {
	lanes []lane
	// local is the source, or the sink if the verb fetches.
	local *verbs.MR
	// requests is scratch space. The fields that no message changes are filled in.
	requests []verbs.SendWR
	list     int
	meter    meter

	size, stride, laneSize int
	signalEvery            int
	inline                 bool
	// busy counts the lanes that have not reached their goal.
	busy int
}

func (s *session) operation() verbs.SendWR {
	switch {
	case s.Test.Verb == Write:
		return verbs.SendWR{Op: verbs.Write}
	case s.Test.Verb == Read:
		return verbs.SendWR{Op: verbs.Read}
	case s.Test.Verb == Send:
		return verbs.SendWR{Op: verbs.Send}
	case s.Atomic == CompareSwap:
		return verbs.SendWR{Op: verbs.CompareSwap}
	}
	return verbs.SendWR{Op: verbs.FetchAdd, Operand: 1}
}

// aim points each lane at the peer.
func (x *sender) aim(s *session, theirs []handshake.Key) error {
	if !s.posts() {
		return nil
	}
	*x = sender{local: s.source, requests: make([]verbs.SendWR, s.SendDepth), list: s.PostList, laneSize: s.laneSize}
	if s.Test.fetches() {
		x.local = s.sink
	}
	for i := range x.requests {
		x.requests[i] = s.operation()
	}
	for i, key := range theirs[s.firstTarget():] {
		l := lane{qp: s.qps[i], remote: verbs.Remote{Addr: key.Addr, Key: key.RKey}, srq: key.SRQ}
		if s.Connection == UD {
			ah, err := s.pd.NewAH(s.path(key.GID))
			if s.keep(ah, err) != nil {
				return err
			}
			l.to = verbs.Destination{AH: ah, QPN: key.QPN, QKey: qKey}
		}
		x.lanes = append(x.lanes, l)
	}
	return nil
}

func (x *sender) begin(s *session, r round) {
	x.size, x.stride, x.signalEvery = r.size, s.stride(r.size), s.signalEvery(r.size)
	x.inline = s.Inline > 0 && r.size <= s.Inline && !s.Test.fetches()
	x.busy = len(x.lanes)
	for i := range x.lanes {
		l := &x.lanes[i]
		l.counter += uint64(l.posted)
		l.posted, l.completed, l.goal, l.untilSignal = 0, 0, r.count, x.signalEvery
	}
	for i := range x.requests {
		x.requests[i].Local, x.requests[i].Inline = verbs.Buffer{}, nil
	}
}

// fill posts as much as a lane's queue has room for.
func (x *sender) fill(index int) error {
	l := &x.lanes[index]
	for {
		room, left := len(x.requests)-(l.posted-l.completed), l.goal-l.posted
		n := min(room, left)
		if x.list > 0 {
			n = min(x.list, left)
		}
		if n == 0 || n > room {
			return nil
		}
		if err := x.post(index, n); err != nil {
			return err
		}
	}
}

// post gives a lane's next n messages to one PostSend.
func (x *sender) post(index, n int) error {
	l := &x.lanes[index]
	requests := x.requests[:n]
	for i := range requests {
		wr, slot := &requests[i], l.posted*x.stride
		if offset := index*x.laneSize + slot; x.inline {
			wr.Inline = x.local.Bytes()[offset:][:x.size]
		} else {
			wr.Local = x.local.Slice(offset, x.size)
		}
		wr.Remote, wr.To, wr.SRQ = l.remote, l.to, l.srq
		switch wr.Op {
		case verbs.CompareSwap:
			wr.Compare = l.counter + uint64(l.posted)
			wr.Operand = wr.Compare + 1
		case verbs.Write, verbs.Read:
			wr.Remote.Addr += uint64(slot)
		}
		l.posted++
		wr.ID, wr.Flags = uint64(l.posted<<laneBits|index), verbs.Unsignaled
		if l.untilSignal--; l.untilSignal == 0 || l.posted == l.goal {
			wr.Flags, l.untilSignal = 0, x.signalEvery
		}
	}
	_, err := l.qp.PostSend(requests...)
	return err
}

// complete notes a send's completion, and returns how many messages it stands for.
func (x *sender) complete(id uint64) int {
	l := &x.lanes[id&laneMask]
	messages := int(id>>laneBits) - l.completed
	if l.completed += messages; l.completed == l.goal {
		x.busy--
	}
	return messages
}

// windDown makes each lane's next message its last, and so a signalled one.
func (x *sender) windDown() {
	for i := range x.lanes {
		x.lanes[i].goal = min(x.lanes[i].goal, x.lanes[i].posted+1)
	}
}
