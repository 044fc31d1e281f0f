package transport_test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

// A test run has room that a real frame may lack, so this needs real ones.
func TestXDPAnswersEveryShortREAD(t *testing.T) {
	for mode, w := range map[string]*rig.World{
		"native":  rig.VethIn(t, loader.Native),
		"tc":      rig.VethIn(t, loader.TC),
		"generic": rig.VethIn(t, loader.Generic),
	} {
		for _, ipv6 := range []bool{false, true} {
			w.Once(t, fmt.Sprint(mode, ",IPv6=", ipv6), func(c *rig.Case) {
				c.IPv6 = ipv6
				for _, service := range []verbs.QPType{verbs.RC, verbs.XRCInitiator} {
					a, b := c.Connect(service)
					move(c, a, b, verbs.Read, 0) // the library hears of a QP's first request
					c.Await("the answer to be counted", func() bool { return c.Counted(c.B, "answered_in_xdp") > 0 })
					c.ResetCounts()
					for length := 1; length <= 256; length++ {
						move(c, a, b, verbs.Read, length)
					}
					c.WantCount(c.B, "answered_in_xdp", 256)
					c.WantCount(c.B, "passed_to_library", 0)
					c.ResetCounts()
				}
			})
		}
	}
}

// wires runs a case on the standard wire, and with the extensions.
func wires(t *testing.T, w *rig.World, name string, run func(*rig.Case)) {
	for suffix, extensions := range map[string]verbs.Extensions{"/standard": 0, "/extended": verbs.AllExtensions} {
		w.Each(t, name+suffix, func(c *rig.Case) {
			c.Attr.Extensions = extensions
			run(c)
		})
	}
}

func testPostAndPollDoNotAllocate(t *testing.T, w *rig.World) {
	// Allocations are counted for the whole process, and an agent makes some.
	wires(t, w, "RC", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		collect := func(cq *verbs.CQ, want int) {
			var done [8]verbs.Completion
			for want > 0 {
				n := rig.Must(cq.Poll(done[:]))
				if n > 0 && done[n-1].Status != verbs.Success {
					c.Fatal(done[n-1].Status)
				}
				want -= n
				c.B.Progress()
			}
		}
		allocations := testing.AllocsPerRun(200, func() {
			var inline [32]byte
			from, to := [2]verbs.Buffer{a.MR.Slice(100, 100), a.MR.Slice(200, 3000)}, [1]verbs.Buffer{b.MR.Slice(100, 4000)}
			rig.Must(b.PostRecv(verbs.RecvWR{Local: b.MR.Slice(0, 8), More: to[:]}, verbs.RecvWR{Local: b.MR.Slice(0, 32)}))
			rig.Must(a.PostSend(
				verbs.SendWR{Op: verbs.Send, Local: a.MR.Slice(0, 8), More: from[:]},
				verbs.SendWR{Op: verbs.WriteImm, Inline: inline[:], Remote: b.At(40000)},
				verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(0, 5000), Remote: b.At(8000)},
				verbs.SendWR{Op: verbs.Read, Local: a.MR.Slice(8000, 5000), Remote: b.At(16000)},
				verbs.SendWR{Op: verbs.FetchAdd, Local: a.MR.Slice(16000, 8), Remote: b.At(32000)},
			))
			collect(a.SendCQ, 5)
			collect(b.RecvCQ, 2)
		})
		if allocations != 0 {
			c.Errorf("%v allocations a round", allocations)
		}
	})
}

func readable(c *rig.Case, fd int, wait time.Duration) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, int(wait.Milliseconds()))
		if err != unix.EINTR {
			c.Check(err)
			return n > 0
		}
	}
}

func testBlocking(t *testing.T, w *rig.World) {
	// The pause lets a waiter fall asleep. A test passes whether or not it has.
	const pause = 5 * time.Millisecond
	wait := func(ctx context.Context, cq *verbs.CQ) <-chan error {
		ended := make(chan error, 1)
		go func() { ended <- failure(cq.Wait(ctx, make([]verbs.Completion, 1))) }()
		time.Sleep(pause)
		return ended
	}
	outcome := func(c *rig.Case, ended <-chan error) error {
		c.Await("Wait to return", func() bool { return len(ended) > 0 })
		return <-ended
	}
	w.Each(t, "each waiter gets a completion", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		b.Recv(0, 0, 8)
		b.Recv(0, 0, 8)
		first, second := wait(c.Context(), b.RecvCQ), wait(c.Context(), b.RecvCQ)
		a.Post(send(a, 1, 8), send(a, 1, 8))
		c.Check(outcome(c, first))
		c.Check(outcome(c, second))
	})
	w.Once(t, "Wait ends with its context, its CQ or its device", func(c *rig.Case) {
		var other *verbs.Device
		xrocetest.Do(c.T, c.A.Host.Namespace, func() (err error) {
			other, err = verbs.Open("", verbs.Options{IWARP: w.IWARP()})
			return err
		})
		defer other.Close()
		ctx, cancel := context.WithCancel(c.Context())
		closing, staying := rig.Must(other.NewCQ(1)), rig.Must(other.NewCQ(1))
		canceled, closed, orphaned := wait(ctx, staying), wait(c.Context(), closing), wait(c.Context(), staying)
		cancel()
		c.Is("a canceled wait", outcome(c, canceled), context.Canceled)
		c.Check(closing.Close())
		c.Is("a closed CQ", outcome(c, closed), verbs.ErrClosed)
		c.Check(other.Close())
		c.Is("a closed device", outcome(c, orphaned), verbs.ErrClosed)
	})
	w.Each(t, "a channel's descriptor", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		channel := rig.Keep(c, rig.Must(verbs.NewChannel()))
		for id := range uint64(100) {
			b.Recv(id, 0, 8)
			c.Check(b.RecvCQ.Notify(channel, false))
			if readable(c, channel.FD(), 0) {
				c.Fatal("readable with no completion")
			}
			a.Do(send(a, id, 8))
			if !readable(c, channel.FD(), xrocetest.Patience) || rig.Must(channel.Wait(c.Context())) != b.RecvCQ {
				c.Fatal("the channel does not name the CQ")
			}
			b.Received(id, verbs.Success)
		}
	})
	wires(t, w, "work goes on while both programs sleep", func(c *rig.Case) {
		c.Size = 2 << 20
		a, b := c.Connect(verbs.RC)
		// A program that has been polling is the harder case: it is expected back.
		for range 100 {
			c.A.Progress()
			c.B.Progress()
		}
		a.Post(write(a, b, 1, 0, 1<<20), verbs.SendWR{Op: verbs.Read, Local: a.MR.Slice(1<<20, 1<<20), Remote: b.At(0)},
			verbs.SendWR{Op: verbs.Read, Flags: verbs.Fence, Local: a.MR.Slice(0, 8), Remote: verbs.Remote{}})
		// The last request is refused, which shows from outside once all the rest is done.
		c.Await("the QP to fail", func() bool { return c.Counted(c.A, "qp_errors") > 0 })
		a.Sent(1, verbs.Success)
		a.Sent(0, verbs.Success)
		a.Sent(0, verbs.ErrRemoteAccess)
		c.Holds(a.Bytes(1<<20, 1<<20), 1)
	})
}

func testGoroutinesShareADevice(t *testing.T, w *rig.World) {
	t.Run("QPs of their own", func(t *testing.T) {
		var wg sync.WaitGroup
		for range 4 {
			wg.Go(func() {
				wires(t, w, "come and go", func(c *rig.Case) {
					a, b := c.Connect(verbs.RC)
					for size := 1; size < c.Size; size *= 7 {
						for _, op := range rcOps(w) {
							move(c, a, b, op, size)
							move(c, b, a, op, size)
						}
					}
				})
			})
		}
		wg.Wait()
	})
	wires(t, w, "one QP", func(c *rig.Case) {
		const goroutines, each = 8, 200
		a, b := c.Connect(verbs.RC)
		ctx, cancel := context.WithTimeout(c.Context(), xrocetest.Patience)
		defer cancel()
		var wg sync.WaitGroup
		for g := range goroutines {
			wg.Go(func() {
				var done [1]verbs.Completion
				for i := range each {
					rig.Must(a.PostSend(verbs.SendWR{Op: verbs.FetchAdd, Local: a.MR.Slice(8*(g*each+i), 8), Remote: b.At(0), Operand: 1}))
					if _, err := a.SendCQ.Wait(ctx, done[:]); err != nil || done[0].Err() != nil {
						c.Error(err, done[0].Status)
						return
					}
				}
			})
		}
		wg.Wait()
		seen := map[uint64]bool{}
		for i := range goroutines * each {
			seen[word(a, 8*i)] = true
		}
		if b.Synchronize(); len(seen) != goroutines*each || word(b, 0) != goroutines*each {
			c.Errorf("%d distinct results, and a total of %d", len(seen), word(b, 0))
		}
	})
}

func testManyQPsLoseNothing(t *testing.T, w *rig.World) {
	const qps, size = 64, 256 << 10
	for _, op := range []verbs.Op{verbs.Write, verbs.Read} {
		w.Each(t, op.String(), func(c *rig.Case) {
			c.Size, c.Attr.MTU = size, wire.MaxMTU
			var ends [qps][2]*rig.End
			for i := range ends {
				ends[i][0], ends[i][1] = c.Connect(verbs.RC)
				pattern.Seed(i).Fill(ends[i][map[bool]int{true: 1}[op == verbs.Read]].MR.Bytes())
			}
			for _, e := range ends {
				e[1].Synchronize()
				e[0].Post(verbs.SendWR{Op: op, Local: e[0].MR.Slice(0, size), Remote: e[1].At(0)})
			}
			for i, e := range ends {
				e[0].Outcome(verbs.SendWR{Op: op}, verbs.Success)
				e[1].Synchronize()
				c.Holds(e[0].MR.Bytes(), pattern.Seed(i))
				c.Holds(e[1].MR.Bytes(), pattern.Seed(i))
			}
			if !c.IWARP() {
				c.WantCount(c.A, "retransmits", 0)
				c.WantCount(c.B, "drop_inbox_full", 0)
			}
		})
	}
}

func testPortEvents(t *testing.T, w *rig.World) {
	w.Once(t, "follow the interface", func(c *rig.Case) {
		ctx, cancel := context.WithTimeout(c.Context(), xrocetest.Patience)
		defer cancel()
		for _, step := range []struct {
			command string
			event   verbs.EventType
			up      bool
		}{
			{"address add 198.51.100.1/24 dev IFACE", verbs.EventAddressesChanged, true},
			{"link set IFACE down", verbs.EventPortDown, false},
			{"link set IFACE up", verbs.EventPortUp, true},
		} {
			xrocetest.IP(c.T, c.A.Host.Namespace, strings.Replace(step.command, "IFACE", c.A.Name(), 1))
			for event := (verbs.Event{}); event.Type != step.event; {
				event = rig.Must(c.A.Events().Wait(ctx))
			}
			if c.A.Port().Up != step.up {
				c.Errorf("after %q the port is %+v", step.command, c.A.Port())
			}
		}
	})
}

// However many share a frame, their answers must fit the room that a real one has.
func TestXDPAnswersEveryBundleOfShortREADs(t *testing.T) {
	rig.VethHooked(t).Once(t, "IPv6", func(c *rig.Case) {
		c.IPv6, c.Attr.Extensions = true, verbs.AllExtensions
		c.A.SetCongestion(congestion.None)
		a, b := c.Connect(verbs.RC)
		const seed, reads = pattern.Seed(4), 16
		seed.Fill(b.MR.Bytes())
		for length := 1; length <= 256; length++ {
			clear(a.MR.Bytes())
			var wrs []verbs.SendWR
			for i := range reads {
				wrs = append(wrs, verbs.SendWR{Op: verbs.Read, Local: a.MR.Slice(i*length, length), Remote: b.At(i * length)})
			}
			a.Post(wrs...)
			for range reads {
				a.Sent(0, verbs.Success)
			}
			c.Holds(a.Bytes(0, reads*length), seed)
		}
		if bundled := c.Counted(c.A, "rx_bundled"); bundled < 100*reads {
			c.Errorf("only %d responses came in bundles", bundled)
		}
		c.WantCount(c.B, "passed_to_library", 0)
	})
}
