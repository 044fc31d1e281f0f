package maps

import (
	"sync/atomic"

	"github.com/xroce/xroce/bpf"
)

// Steering is the library's side of bpf/steer.h: the count of what the hook has given to
// the context's socket, and of what has been read there. It is not safe for concurrent use.
type Steering struct{ shared *bpf.XDPInbox }

// Steered counts datagrams, modulo 2^32.
type Steered uint32

// Steering returns that of the inbox's context.
func (in *Inbox) Steering() Steering { return Steering{in.shared} }

// Allow says whether the hook may steer.
func (s Steering) Allow(on bool) { atomic.StoreUint32(&s.shared.TakesTrains, word(on)) }

// Steered returns how many datagrams the hook has sent on their way to the socket.
func (s Steering) Steered() Steered { return Steered(atomic.LoadUint32(&s.shared.Steered)) }

// Awaited returns how many of the first so many have yet to be collected.
func (s Steering) Awaited(of Steered) int { return max(int(int32(uint32(of)-s.shared.Collected)), 0) }

// Collect says that up to n more are in the inbox, or lost. Once all are, the hook serves
// lone packets itself again.
func (s Steering) Collect(n int) {
	atomic.StoreUint32(&s.shared.Collected, s.shared.Collected+uint32(min(n, s.Awaited(s.Steered()))))
}

// Abandoned reports whether the hook has given up on what is in the socket, and gone on
// without it. It steers nothing until Resume.
func (s Steering) Abandoned() bool { return atomic.LoadUint32(&s.shared.Abandoned) != 0 }

// Resume follows the emptying of the socket.
func (s Steering) Resume() {
	s.Collect(s.Awaited(s.Steered()))
	atomic.StoreUint32(&s.shared.Abandoned, 0)
}
