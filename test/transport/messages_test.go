// Package transport_test uses the verbs API at both ends, over a simulated link
// or a real one.
package transport_test

import (
	"encoding/binary"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

var dataOps = map[verbs.QPType][]verbs.Op{
	verbs.RC:           {verbs.Send, verbs.SendImm, verbs.Write, verbs.WriteImm, verbs.Read},
	verbs.XRCInitiator: {verbs.Send, verbs.SendImm, verbs.Write, verbs.WriteImm, verbs.Read},
	verbs.UC:           {verbs.Send, verbs.SendImm, verbs.Write, verbs.WriteImm},
	verbs.UD:           {verbs.Send, verbs.SendImm},
}

// move has a carry out one operation, and checks the data, the bytes after it and
// the completions. Both MRs must be zero, and are zero again afterwards.
func move(c *rig.Case, a, b *rig.End, op verbs.Op, size int) {
	c.Helper()
	const imm, guard = 0xfeedf00d, 64
	source, sink, start := a, b, 0
	if op == verbs.Read {
		source, sink = b, a
	} else if a.Config().Type == verbs.UD {
		start = verbs.GRHLen
	}
	seed, receives := pattern.Seed(size), op != verbs.Read && op != verbs.Write
	seed.Fill(source.Bytes(0, size))
	if receives {
		b.Recv(2, 0, start+size)
	}
	b.Synchronize()
	if got := a.Do(verbs.SendWR{ID: 1, Op: op, Local: a.MR.Slice(0, size), Remote: b.At(0), Imm: imm}); got.Op != op || got.Len != size {
		c.Fatalf("%s of %d bytes completed as %+v", op, size, got)
	}
	if receives {
		got := b.Received(2, verbs.Success)
		if got.Len != start+size || (got.Imm == imm && got.Flags&verbs.HasImm != 0) != (op != verbs.Send) {
			c.Fatalf("%s of %d bytes was received as %+v", op, size, got)
		}
	} else if a.Config().Type == verbs.UC {
		// Only a later SEND tells that the WRITE has landed.
		b.Recv(3, 0, 0)
		a.Do(verbs.SendWR{Op: verbs.Send})
		b.Received(3, verbs.Success)
	}
	b.Synchronize()
	c.Holds(sink.Bytes(start, size), seed)
	c.Untouched(sink.Bytes(start+size, guard))
	clear(source.Bytes(0, size))
	clear(sink.Bytes(0, start+size))
}

func moveAroundEachMTU(t *testing.T, w *rig.World) {
	for _, service := range rig.Services {
		for mtu := wire.MinMTU; mtu <= wire.MaxMTU; mtu *= 2 {
			w.Each(t, fmt.Sprintf("%s/%d", service, mtu), func(c *rig.Case) {
				c.Attr.MTU = mtu
				a, b := c.Connect(service)
				for _, size := range []int{0, 1, int(mtu) - 1, int(mtu), int(mtu) + 1, 2 * int(mtu), 2*int(mtu) + 1} {
					if service == verbs.UD && size > int(wire.MaxMTU) {
						break
					}
					for _, op := range dataOps[service] {
						move(c, a, b, op, size)
					}
				}
			})
		}
	}
}

func TestSizesOnASimulatedLink(t *testing.T) { moveAroundEachMTU(t, rig.Simulated(t)) }
func TestSizesOnAVeth(t *testing.T)          { moveAroundEachMTU(t, rig.Veth(t)) }

func word(e *rig.End, offset int) uint64 { return binary.NativeEndian.Uint64(e.Bytes(offset, 8)) }

// write returns a WRITE between the same offsets of two MRs, having filled its source.
func write(a, b *rig.End, id uint64, offset, length int) verbs.SendWR {
	pattern.Seed(id).Fill(a.Bytes(offset, length))
	return verbs.SendWR{ID: id, Op: verbs.Write, Local: a.MR.Slice(offset, length), Remote: b.At(offset)}
}

// send returns a SEND from the start of the MR, having filled that.
func send(a *rig.End, id uint64, length int) verbs.SendWR {
	pattern.Seed(id).Fill(a.Bytes(0, length))
	return verbs.SendWR{ID: id, Op: verbs.Send, Local: a.MR.Slice(0, length)}
}

func testWorkRequests(t *testing.T, w *rig.World) {
	w.Each(t, "scatter and gather", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		data := make([]byte, 3001)
		pattern.Seed(1).Fill(data)
		copy(a.Bytes(9000, 1), data)
		copy(a.Bytes(5000, 1500), data[1:])
		copy(a.Bytes(0, 1500), data[1501:])
		b.RecvInto(verbs.RecvWR{Local: b.MR.Slice(8000, 1023), More: []verbs.Buffer{{}, b.MR.Slice(100, 4000)}})
		a.Do(verbs.SendWR{Op: verbs.Send, Local: a.MR.Slice(9000, 1), More: []verbs.Buffer{a.MR.Slice(5000, 1500), a.MR.Slice(0, 1500)}})
		b.Received(0, verbs.Success)
		c.Holds(slices.Concat(b.Bytes(8000, 1023), b.Bytes(100, 1978)), 1)
		c.Untouched(b.Bytes(2078, 5922))

		pattern.Seed(2).Fill(b.MR.Bytes())
		a.Do(verbs.SendWR{Op: verbs.Read, Local: a.MR.Slice(30000, 7), More: []verbs.Buffer{a.MR.Slice(20000, 2500)}, Remote: b.At(0)})
		c.Holds(slices.Concat(a.Bytes(30000, 7), a.Bytes(20000, 2500)), 2)
	})
	w.Each(t, "inline data is copied when posted", func(c *rig.Case) {
		c.Attr.MTU = wire.MinMTU
		a, b := c.NewEnd(c.A, verbs.QPConfig{MaxInline: verbs.MaxInline}), c.NewEnd(c.B, verbs.QPConfig{})
		c.Join(a, b)
		data := make([]byte, verbs.MaxInline)
		pattern.Seed(1).Fill(data)
		a.Post(verbs.SendWR{Op: verbs.Send, Inline: data})
		clear(data)
		c.Settle() // so that what arrives is a resend
		b.Recv(0, 0, len(data))
		b.Received(0, verbs.Success)
		c.Holds(b.Bytes(0, len(data)), 1)
	})
	w.Once(t, "a place in the queue is free once polled", func(c *rig.Case) {
		a, b := c.NewEnd(c.A, verbs.QPConfig{SendDepth: 3}), c.NewEnd(c.B, verbs.QPConfig{})
		c.Join(a, b)
		loud, quiet := verbs.SendWR{ID: 1, Op: verbs.Write}, verbs.SendWR{Op: verbs.Write, Flags: verbs.Unsignaled}
		for _, room := range []int{3, 2, 1} {
			n, err := a.PostSend(loud, quiet, quiet, quiet)
			if c.Is("a full queue", err, verbs.ErrQueueFull); n != room {
				c.Fatalf("%d requests were taken, want %d", n, room)
			}
			c.Settle()
		}
		for range 3 {
			a.Sent(1, verbs.Success)
		}
		a.Quiet()
	})
	w.Each(t, "a fence waits for READs", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		pattern.Seed(7).Fill(b.MR.Bytes())
		overwrite := write(a, b, 2, 30000, 8)
		overwrite.Flags = verbs.Fence
		a.Post(verbs.SendWR{ID: 1, Op: verbs.Read, Local: a.MR.Slice(32768, 32768), Remote: b.At(0)}, overwrite)
		a.Sent(1, verbs.Success)
		a.Outcome(overwrite, verbs.Success)
		c.Holds(a.Bytes(32768, 32768), 7)
		c.Holds(b.Bytes(30000, 8), 2)
	})
	w.Each(t, "READs keep to their depth", func(c *rig.Case) {
		c.Attr.MaxReads, c.Attr.MaxPeerReads = 2, 2
		a, b := c.Connect(verbs.RC)
		for i := range 20 {
			a.Post(verbs.SendWR{ID: uint64(i), Op: verbs.FetchAdd, Local: a.MR.Slice(8*i, 8), Remote: b.At(0), Operand: 3})
		}
		c.WantCount(c.A, "tx_packets", 2)
		for i := range 20 {
			if a.Sent(uint64(i), verbs.Success); word(a, 8*i) != uint64(3*i) {
				c.Fatalf("atomic %d returned %d", i, word(a, 8*i))
			}
		}
	})
}

func TestRetries(t *testing.T) {
	w := rig.Simulated(t)
	for _, retries := range []uint8{0, 3, 7} {
		w.Once(t, fmt.Sprint("silence,", retries), func(c *rig.Case) {
			c.Attr.Retries = retries
			a, b := c.Connect(verbs.RC)
			var times []time.Duration
			c.Tap(func(_ *rig.Node, p *wire.Packet) bool {
				if len(p.Payload) > 0 { // The rest are probes.
					times = append(times, c.Net.Now())
				}
				return false
			})
			a.Post(write(a, b, 1, 0, 8))
			a.Sent(1, verbs.ErrRetryExceeded)
			if len(times) != int(retries)+1 {
				c.Errorf("sent %d times", len(times))
			}
			timeout := 4096 * time.Nanosecond << c.Attr.Timeout
			for i, at := range append(times[1:], c.Net.Now()) {
				if wait := at - times[i]; wait < timeout || wait > 4*timeout {
					c.Errorf("waited %v with a timeout of %v", wait, timeout)
				}
			}
		})
	}
	w.Once(t, "no timeout", func(c *rig.Case) {
		c.Attr.Timeout = 0
		a, b := c.Connect(verbs.RC)
		c.Tap(func(*rig.Node, *wire.Packet) bool { return false })
		a.Post(write(a, b, 1, 0, 8))
		c.Net.Run(time.Hour)
		a.Quiet()
		c.WantCount(c.A, "tx_packets", 1)
	})
	w.Each(t, "RNR retries run out", func(c *rig.Case) {
		c.Attr.RNRRetries, c.Attr.MinRNRTimer = 3, 20
		a, b := c.Connect(verbs.RC)
		start := c.Net.Now()
		a.Post(send(a, 1, 3000))
		a.Sent(1, verbs.ErrRNRRetryExceeded)
		if took := c.Net.Now() - start; took < 3*10240*time.Microsecond {
			c.Errorf("gave up after %v", took)
		}
		c.WantCount(c.B, "nak_rnr", 4)
		b.WantState(verbs.ReadyToSend)
	})
	w.Each(t, "RNR retries of 7 never do", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		a.Post(send(a, 1, 3000))
		c.Await("100 RNR NAKs", func() bool { c.Settle(); return c.Counted(c.B, "nak_rnr") > 100 })
		b.Recv(2, 0, 3000)
		a.Sent(1, verbs.Success)
		b.Received(2, verbs.Success)
		c.Holds(b.Bytes(0, 3000), 1)
	})
}

// What the responder's refusals do to the requester is in test/xdp, packet by packet.
func testFailureAndFlush(t *testing.T, w *rig.World) {
	for _, f := range []struct {
		name     string
		spoil    func(a, b *rig.End, wr *verbs.SendWR)
		status   verbs.Status
		peerLeft verbs.State
	}{
		{"L_Key", func(_, _ *rig.End, wr *verbs.SendWR) { wr.Local.Key ^= 1 }, verbs.ErrLocalProtection, verbs.ReadyToSend},
		{"local range", func(a, _ *rig.End, wr *verbs.SendWR) { wr.Local = a.MR.Slice(len(a.MR.Bytes())-7, 8) }, verbs.ErrLocalProtection, verbs.ReadyToSend},
		{"bind", func(a, _ *rig.End, wr *verbs.SendWR) {
			*wr = verbs.SendWR{Op: verbs.Bind, Bind: &verbs.Binding{Window: a.NewWindow(verbs.Type2)}}
		}, verbs.ErrBind, verbs.ReadyToSend},
		{"invalidate", func(a, _ *rig.End, wr *verbs.SendWR) { *wr = verbs.SendWR{Op: verbs.Invalidate, Remote: a.At(0)} }, verbs.ErrLocalOperation, verbs.ReadyToSend},
		{"R_Key", func(_, _ *rig.End, wr *verbs.SendWR) { wr.Remote.Key ^= 1 }, verbs.ErrRemoteAccess, verbs.Error},
		{"alignment", func(_, b *rig.End, wr *verbs.SendWR) { wr.Op, wr.Remote = verbs.FetchAdd, b.At(12) }, verbs.ErrRemoteInvalidRequest, verbs.Error},
		{"receive's L_Key", func(_, b *rig.End, wr *verbs.SendWR) {
			b.RecvInto(verbs.RecvWR{Local: b.MR.Slice(8, 4), More: []verbs.Buffer{{Len: 4}}})
			wr.Op = verbs.Send
		}, verbs.ErrRemoteOperation, verbs.Error},
	} {
		w.Each(t, f.name, func(c *rig.Case) {
			a, b := c.Connect(verbs.RC)
			a.Recv(5, 0, 8)
			bad, later := write(a, b, 2, 8, 8), write(a, b, 3, 16, 8)
			f.spoil(a, b, &bad)
			bad.ID, bad.Flags, later.Flags = 2, verbs.Unsignaled, verbs.Unsignaled
			a.Post(write(a, b, 1, 0, 8), bad, later)
			a.Sent(1, verbs.Success)
			a.Sent(2, f.status)
			a.Sent(3, verbs.ErrFlushed)
			a.Received(5, verbs.ErrFlushed)

			a.Post(write(a, b, 4, 24, 8))
			a.Sent(4, verbs.ErrFlushed)
			a.Recv(6, 0, 8)
			a.Received(6, verbs.ErrFlushed)
			a.Quiet()
			a.WantState(verbs.Error)
			b.WantStateAfterPeerFailed(f.peerLeft)
			c.Holds(b.Bytes(0, 8), 1)
			c.Untouched(b.MR.Bytes()[8:])

			// Reset is the way out.
			a.Move(verbs.Reset)
			b.Move(verbs.Reset)
			c.Join(a, b)
			a.Do(write(a, b, 7, 0, 3000))
			c.Holds(b.Bytes(0, 3000), 7)
		})
	}
	w.Each(t, "a READ needs a writable buffer", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		a.Post(verbs.SendWR{ID: 1, Op: verbs.Read, Local: c.NewMR(c.A.PD, 8, 0).Slice(0, 8), Remote: b.At(0)})
		a.Sent(1, verbs.ErrLocalProtection)
	})
	w.Each(t, "a buffer is deregistered under its READ", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		pattern.Seed(1).Fill(b.MR.Bytes())
		mr := rig.Must(c.A.PD.Register(a.MR.Bytes(), verbs.LocalWrite))
		a.Post(verbs.SendWR{ID: 1, Op: verbs.Read, Local: mr.Slice(0, 5000), Remote: b.At(0)})
		c.Check(mr.Close())
		a.Sent(1, verbs.ErrLocalProtection)
		c.Untouched(a.MR.Bytes())
	})
}

func TestWindow(t *testing.T) {
	const qps, size, vethRing = 32, 1 << 20, 256
	w := rig.Simulated(t)
	start := func(c *rig.Case, op verbs.Op) (finish func()) {
		c.Attr.MTU, c.Attr.Timeout, c.Size = wire.MaxMTU, 17, 64
		source, target := c.NewMR(c.A.PD, size, rig.Rights), rig.Keep(c, rig.Must(c.B.PD.Register(make([]byte, size), rig.Rights)))
		var ends []*rig.End
		for range qps {
			a, b := c.Connect(verbs.RC)
			b.RecvInto(verbs.RecvWR{Local: target.Slice(0, size)})
			ends = append(ends, a)
		}
		for _, a := range ends {
			a.Post(verbs.SendWR{Op: op, Local: source.Slice(0, size), Remote: target.Region().At(0)})
		}
		return func() {
			for _, a := range ends {
				a.Sent(0, verbs.Success)
			}
		}
	}
	for _, op := range []verbs.Op{verbs.Write, verbs.Send, verbs.Read} {
		w.Once(t, op.String()+"/fits a ring", func(c *rig.Case) {
			defer func(delay time.Duration) { c.Net.Delay = delay }(c.Net.Delay)
			c.Net.Delay = 200 * time.Microsecond // A longer one is path, and in no ring.
			inFlight, most := map[*rig.Node]int{}, 0
			c.Tap(func(from *rig.Node, _ *wire.Packet) bool {
				inFlight[from]++
				most = max(most, inFlight[from])
				c.Net.After(c.Net.Delay, func() { inFlight[from]-- })
				return true
			})
			start(c, op)()
			if most > vethRing {
				c.Errorf("%d frames were on their way at once", most)
			}
		})
		w.Once(t, op.String()+"/fits a stopped peer's inbox", func(c *rig.Case) {
			finish := start(c, op)
			c.B.Sim.Stop()
			c.Net.Run(300 * time.Millisecond)
			c.B.Sim.Resume()
			finish()
			c.WantCount(c.B, "drop_inbox_full", 0)
			c.WantCount(c.A, "retransmits", 0)
		})
	}
}
