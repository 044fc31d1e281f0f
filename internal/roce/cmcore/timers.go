package cmcore

import (
	"container/heap"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/mad"
)

const (
	// What a REQ tells the peer: expect answers within 1.07 s, and resend 15 times
	// (IBA 12.9.8.6, 12.7.27).
	responseTimeout = 18
	maxResends      = 15
	// serviceTimeout is the time that an MRA asks for: 69 s (IBA 12.7.32).
	serviceTimeout = 24

	// This end resends sooner at first, so that one lost message costs little.
	firstResend   = 100 * time.Millisecond
	longestResend = 2 * time.Second
	// answerTimeout is how long a message may go unanswered.
	answerTimeout = 20 * time.Second
	// maxExtension bounds what an MRA can add to that.
	maxExtension = 5 * time.Minute

	// The messages a second that answer duplicates and stray messages, and the
	// requests that reach listeners.
	answerRate    = 2000
	answerBurst   = 256
	admissionRate = 20000
)

// Deadline returns when Expire next has work.
func (m *Manager) Deadline() mono.Time {
	if len(m.timers) == 0 {
		return mono.Never
	}
	return m.timers[0].due
}

// Expire does what is due.
func (m *Manager) Expire(now mono.Time) {
	m.now = now
	for m.Deadline() <= now {
		switch e := m.timers[0]; {
		case e.state == timeWait:
			m.leaveTimeWait(e)
		case e.state == early:
			m.refuseEarly(e)
		case now < e.giveUp:
			m.stats.Resent++
			m.transmit(e)
			if e.state == replySent {
				e.notify(Event{Type: Unconfirmed})
			}
		case e.state == disconnectSent:
			m.finish(e, Event{Type: Disconnected})
		case e.state == disconnectReceived:
			m.disconnect(e)
		case e.state == requestSent, e.state == replySent:
			m.abandon(e, mad.TimedOut, nil, Event{Type: Unreachable})
		default:
			m.abandon(e, mad.TimedOut, nil, Event{Type: Rejected, Reason: mad.TimedOut})
		}
	}
}

// sendWithRetries sends a message until the state changes or answerTimeout passes.
func (m *Manager) sendWithRetries(e *endpoint, message *mad.Message) {
	m.sendWithRetriesAfter(e, message, 0)
}

func (m *Manager) sendWithRetriesAfter(e *endpoint, message *mad.Message, delay time.Duration) {
	e.last, e.resends, e.extended, e.giveUp = message, 0, false, m.now.Add(answerTimeout)
	if delay > 0 {
		m.timers.set(e, m.now.Add(delay))
	} else {
		m.transmit(e)
	}
}

func (m *Manager) transmit(e *endpoint) {
	m.send(e, e.last)
	// The jitter keeps a crowd that was turned away from coming back all at once.
	wait := min(firstResend<<min(e.resends, 8), longestResend)
	wait += time.Duration(m.random.Int64N(int64(wait / 4)))
	e.resends++
	m.timers.set(e, min(m.now.Add(wait), e.giveUp))
}

// awaitClient gives the client as long to act as an MRA can keep the peer waiting.
func (m *Manager) awaitClient(e *endpoint) {
	e.giveUp = m.now.Add(rdma.Timeout(serviceTimeout))
	m.timers.set(e, e.giveUp)
}

// sendMRA answers the duplicate of a message that the client has yet to act on.
func (m *Manager) sendMRA(e *endpoint, subject mad.Subject) {
	m.repeat(e, &mad.Message{Kind: mad.MRA, Subject: subject, ServiceTimeout: serviceTimeout})
}

// onMRA waits longer, once. IBA 12.9.8.5 would also suspend resending, but here it
// goes on, since the answer may yet be lost.
func (m *Manager) onMRA(e *endpoint, mra *mad.Message) {
	awaited := e.state == requestSent && mra.Subject == mad.AboutREQ || e.state == replySent && mra.Subject == mad.AboutREP
	if awaited && !e.extended {
		e.extended, e.giveUp = true, e.giveUp.Add(min(rdma.Timeout(mra.ServiceTimeout), maxExtension))
	}
}

// timers is a heap of the endpoints that have a deadline.
type timers []*endpoint

func (t *timers) set(e *endpoint, due mono.Time) {
	if e.due = due; e.position == 0 {
		heap.Push(t, e)
	} else {
		heap.Fix(t, e.position-1)
	}
}

func (t *timers) cancel(e *endpoint) {
	if e.position != 0 {
		heap.Remove(t, e.position-1)
	}
}

func (t timers) Len() int           { return len(t) }
func (t timers) Less(i, j int) bool { return t[i].due < t[j].due }

func (t timers) Swap(i, j int) {
	t[i], t[j] = t[j], t[i]
	t[i].position, t[j].position = i+1, j+1
}

func (t *timers) Push(x any) {
	e := x.(*endpoint)
	*t = append(*t, e)
	e.position = len(*t)
}

func (t *timers) Pop() any {
	last := len(*t) - 1
	e := (*t)[last]
	(*t)[last], *t, e.position = nil, (*t)[:last], 0
	return e
}

// A bucket allows rate events a second, and burst at once.
type bucket struct {
	rate, burst int
	// full is when it will be full again.
	full mono.Time
}

func (b *bucket) emptyUntil(t mono.Time) {
	b.full = t.Add(time.Duration(b.burst) * time.Second / time.Duration(b.rate))
}

func (b *bucket) take(now mono.Time) bool {
	cost := time.Second / time.Duration(b.rate)
	full := max(b.full, now).Add(cost)
	if full.Sub(now) > time.Duration(b.burst)*cost {
		return false
	}
	b.full = full
	return true
}
