package transport_test

import (
	"bytes"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

const (
	slotSize = int(wire.MaxMTU)
	slots    = 8
)

// lender grants a peer one slot of memory at a time. lend takes back the slot
// before, if any, and returns where the peer may write now.
type lender func(slot int) verbs.Remote

var lenders = map[string]func(c *rig.Case, b *rig.End) lender{
	"deregister": func(c *rig.Case, b *rig.End) lender {
		mr := rig.Must(c.B.PD.Register(nil, 0))
		c.Cleanup(func() { c.Check(mr.Close()) })
		return func(slot int) verbs.Remote {
			old := mr
			mr = rig.Must(c.B.PD.Register(b.Bytes(slot*slotSize, slotSize), rig.Rights))
			c.Check(old.Close())
			return mr.Region().At(0)
		}
	},
	"rebind": func(_ *rig.Case, b *rig.End) lender {
		window := b.NewWindow(verbs.Type1)
		return func(slot int) verbs.Remote { return b.Bind(window, slot*slotSize, slotSize, verbs.RemoteWrite).At(0) }
	},
	"invalidate": func(_ *rig.Case, b *rig.End) lender {
		window := b.NewWindow(verbs.Type2)
		return func(slot int) verbs.Remote {
			b.Do(verbs.SendWR{Op: verbs.Invalidate, Remote: window.Region().At(0)})
			return b.Bind(window, slot*slotSize, slotSize, verbs.RemoteWrite).At(0)
		}
	},
}

// flood writes to wherever target points, as fast as it can, until the case ends.
// It uses UC, since the first refusal would end a reliable connection.
func flood(c *rig.Case, a *rig.End, target *atomic.Pointer[verbs.Remote]) {
	pattern.Seed(1).Fill(a.MR.Bytes())
	var stop atomic.Bool
	var wg sync.WaitGroup
	wg.Go(func() {
		for !stop.Load() {
			wr := verbs.SendWR{Op: verbs.Write, Flags: verbs.Unsignaled, Local: a.MR.Slice(0, slotSize), Remote: *target.Load()}
			if _, err := a.PostSend(wr, wr, wr, wr); err != nil {
				runtime.Gosched()
			}
		}
	})
	c.Cleanup(func() {
		stop.Store(true)
		wg.Wait()
	})
}

func awaitWrite(c *rig.Case, last *atomic.Uint64) {
	for start := time.Now(); last.Load() == 0; c.B.Progress() {
		if waited := time.Since(start); waited > xrocetest.Patience {
			c.Fatal("no WRITE arrives")
		} else if waited > 100*time.Microsecond {
			_ = unix.Nanosleep(&unix.Timespec{Nsec: 10_000}, nil) // the writer may need this CPU
		}
	}
}

func TestNoByteLandsAfterRevocation(t *testing.T) {
	w, revocations := rig.Veth(t), 10_000
	if xrocetest.Mode(t, w.B.Host) == loader.Socket {
		// Each round drains a socket that the flood has filled. And that responder takes the
		// lock that revoking does, so there is no narrow race to hunt for.
		revocations = 100
	}
	if testing.Short() {
		revocations = 20
	}
	for name, start := range lenders {
		for _, memory := range []string{"device", "ordinary"} {
			w.Once(t, name+"/"+memory, func(c *rig.Case) {
				c.Attr.MTU, c.Size = wire.MaxMTU, slots*slotSize
				a, b := c.Connect(verbs.UC)
				if memory == "ordinary" {
					b.MR = rig.Keep(c, rig.Must(c.B.PD.Register(c.Map(-1, c.Size), rig.Rights)))
				}
				lastWord := func(slot int) *atomic.Uint64 {
					return (*atomic.Uint64)(unsafe.Pointer(&b.MR.Bytes()[(slot+1)*slotSize-8]))
				}
				lend, zeros := start(c, b), make([]byte, slotSize)
				var target atomic.Pointer[verbs.Remote]
				target.Store(new(lend(0)))
				flood(c, a, &target)

				for round := range revocations {
					slot, next := round%slots, (round+1)%slots
					awaitWrite(c, lastWord(slot))
					if !bytes.Equal(b.Bytes(next*slotSize, slotSize), zeros) {
						c.Fatalf("bytes landed after revocation %d", round+1-slots)
					}
					// A WRITE has just ended, so without this every call would fall between two.
					for start := time.Now(); time.Since(start) < time.Duration(round%1000)*10*time.Nanosecond; {
						lastWord(slot).Load()
					}
					remote := lend(next)
					// The last word first: a WRITE still under way would store that last.
					lastWord(slot).Store(0)
					clear(b.Bytes(slot*slotSize, slotSize-8))
					target.Store(&remote)
				}
				if refused := c.Counted(c.B, "drop_invalid_unreliable"); refused == 0 {
					c.Error("no WRITE ever met a revoked key")
				}
			})
		}
	}
}
