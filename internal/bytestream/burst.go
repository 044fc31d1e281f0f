package bytestream

import (
	"sync"
	"time"

	"github.com/xroce/xroce/internal/mono"
)

const (
	burstGap    = 50 * time.Microsecond
	burstWrites = 4
)

// A Burst is a run of writes that follow each other closely, with no read between.
// They share messages. It is guarded by its stream's lock.
type Burst struct {
	// flush sends what the stream holds, and flushLater takes the lock to do so.
	flush, flushLater func()
	writes            int
	last              mono.Time
	// flushing is set while a goroutine is on its way to send what is held.
	flushing bool
}

// NewBurst returns the Burst of a stream that holds bytes until flush, which needs lock.
func NewBurst(lock sync.Locker, flush func()) *Burst {
	b := &Burst{flush: flush}
	b.flushLater = func() {
		lock.Lock()
		defer lock.Unlock()
		b.flushing = false
		flush()
	}
	return b
}

// Wrote sends the end of a write at once, unless more is likely to follow. Then
// another goroutine does, and what is written until that runs shares the message.
func (b *Burst) Wrote() {
	b.writes++
	if mono.Now().Sub(b.last) > burstGap {
		b.writes = 1
	}
	switch {
	case b.writes <= burstWrites:
		b.flush()
	case !b.flushing:
		b.flushing = true
		go b.flushLater()
	}
	b.last = mono.Now()
}

// End comes before a read, since the peer may need what is held to answer.
func (b *Burst) End() {
	b.writes = 0
	b.flush()
}
