package rsocket

import (
	"context"
	"encoding/binary"
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
)

// A Waiter is an eventfd on which one thread sleeps. It may be woken for nothing.
type Waiter int

// sleepers are the threads that Watch has sent to sleep, and nothing has woken.
// They are guarded by their Stack's mu.
//
// All of them poll the direct channel, but CQs use it only while there is one, who is
// then woken by the device itself. Otherwise a goroutine takes the shared channel's
// events, and wakes only those whose sockets are ready.
type sleepers struct {
	asleep map[Waiter]struct{}
	// The channels come with the first socket.
	direct, shared *verbs.Channel
}

// channel returns where CQs should announce completions, or nil for nowhere.
func (sl *sleepers) channel() *verbs.Channel {
	switch len(sl.asleep) {
	case 0:
		return nil
	case 1:
		return sl.direct
	default:
		return sl.shared
	}
}

func (sl *sleepers) wake(w Waiter) {
	if _, asleep := sl.asleep[w]; !asleep {
		return
	}
	delete(sl.asleep, w)
	var one [8]byte
	binary.NativeEndian.PutUint64(one[:], 1)
	_, _ = unix.Write(int(w), one[:]) // a count that is full is readable too
}

func (sl *sleepers) close() error {
	if sl.direct == nil {
		return nil
	}
	return errors.Join(sl.direct.Close(), sl.shared.Close())
}

func (st *Stack) openChannels() error {
	if st.sleepers.direct != nil {
		return nil
	}
	direct, err := verbs.NewChannel()
	if err != nil {
		return err
	}
	shared, err := verbs.NewChannel()
	if err != nil {
		return errors.Join(err, direct.Close())
	}
	st.sleepers.direct, st.sleepers.shared = direct, shared
	go st.serve(shared)
	return nil
}

func (st *Stack) serve(shared *verbs.Channel) {
	for {
		cq, err := shared.Wait(context.Background())
		if err != nil {
			return
		}
		st.mu.Lock()
		st.announced(cq)
		st.mu.Unlock()
	}
}

func (st *Stack) announced(cq *verbs.CQ) {
	for _, q := range st.queues {
		if q.cq == cq {
			q.armed = nil
			q.progress()
		}
	}
}

// Awake follows a sleep, whatever has ended it.
func (st *Stack) Awake(w Waiter) {
	st.mu.Lock()
	defer st.mu.Unlock()
	delete(st.sleepers.asleep, w)
	for {
		cq, ok := st.sleepers.direct.Next()
		if !ok {
			return
		}
		st.announced(cq)
	}
}

// watchers are the waiters that want to hear, once, of some events.
type watchers []watcher

type watcher struct {
	waiter Waiter
	asked  Events
}

func (ws *watchers) add(w watcher) {
	if !slices.Contains(*ws, w) {
		*ws = append(*ws, w)
	}
}

func (ws *watchers) wake(sl *sleepers, ready Events) {
	*ws = slices.DeleteFunc(*ws, func(w watcher) bool {
		due := ready.among(w.asked) != 0
		if due {
			sl.wake(w.waiter)
		}
		return due
	})
}
