package transport_test

import (
	"slices"
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

// reach tries an operation on 8 bytes of B's memory, which are seed 1's after a WRITE.
func reach(a *rig.End, op verbs.Op, remote verbs.Remote, want verbs.Status) {
	pattern.Seed(1).Fill(a.Bytes(0, 8))
	wr := verbs.SendWR{Op: op, Local: a.MR.Slice(0, 8), Remote: remote}
	a.Post(wr)
	a.Outcome(wr, want)
}

// stranger is reach over a new connection, which a refusal may end.
func stranger(c *rig.Case, op verbs.Op, remote verbs.Remote, want verbs.Status) {
	a, _ := c.Connect(verbs.RC)
	reach(a, op, remote, want)
}

func testWindows(t *testing.T, w *rig.World) {
	w.Each(t, "type 1", func(c *rig.Case) {
		_, b := c.Connect(verbs.RC)
		c.Check(b.MR.Reregister(c.B.PD, b.MR.Bytes(), 1<<40, verbs.LocalWrite|verbs.BindWindows))
		window := b.NewWindow(verbs.Type1)
		stranger(c, verbs.Write, window.Region().At(0), verbs.ErrRemoteAccess)

		first := b.Bind(window, 1000, 16, verbs.RemoteWrite)
		stranger(c, verbs.Write, first.At(-1), verbs.ErrRemoteAccess)
		stranger(c, verbs.Write, first.At(9), verbs.ErrRemoteAccess)
		stranger(c, verbs.Read, first.At(0), verbs.ErrRemoteAccess)
		c.Untouched(b.MR.Bytes())
		stranger(c, verbs.Write, first.At(8), verbs.Success)
		c.Holds(b.Bytes(1008, 8), 1)
		c.Is("closing the MR", b.MR.Close(), verbs.ErrBusy)

		second := b.Bind(window, 1000, 16, verbs.RemoteWrite)
		stranger(c, verbs.Write, first.At(0), verbs.ErrRemoteAccess)
		stranger(c, verbs.Write, second.At(0), verbs.Success)
		b.Bind(window, 0, 0, 0)
		stranger(c, verbs.Write, second.At(0), verbs.ErrRemoteAccess)
		c.Check(b.MR.Close())
	})
	for name, revoke := range map[string]func(c *rig.Case, a, b *rig.End, w *verbs.Window){
		"local invalidate": func(_ *rig.Case, _, b *rig.End, w *verbs.Window) {
			b.Do(verbs.SendWR{Op: verbs.Invalidate, Remote: w.Region().At(0)})
		},
		"SEND with invalidate": func(c *rig.Case, a, b *rig.End, w *verbs.Window) {
			b.Recv(1, 0, 0)
			a.Do(verbs.SendWR{Op: verbs.SendInvalidate, Remote: w.Region().At(0)})
			if got := b.Received(1, verbs.Success); got.Flags != verbs.HasInvalidated || got.Invalidated != w.Region().Key {
				c.Errorf("completion %+v", got)
			}
		},
		"reset": func(c *rig.Case, a, b *rig.End, _ *verbs.Window) {
			a.Move(verbs.Reset)
			b.Move(verbs.Reset)
			c.Join(a, b)
		},
	} {
		w.Each(t, "type 2 and "+name, func(c *rig.Case) {
			a, b := c.Connect(verbs.RC)
			window := b.NewWindow(verbs.Type2)
			var region verbs.Region
			for _, offset := range []int{1000, 2000} {
				region = b.Bind(window, offset, 16, verbs.RemoteWrite|verbs.ZeroBased)
				stranger(c, verbs.Write, region.At(0), verbs.ErrRemoteAccess)
				reach(a, verbs.Write, verbs.Remote{Addr: 8, Key: region.Key}, verbs.Success)
				c.Holds(b.Bytes(offset+8, 8), 1)
				revoke(c, a, b, window)
			}
			reach(a, verbs.Write, region.At(0), verbs.ErrRemoteAccess)
			c.Untouched(b.Bytes(2000, 8))
			c.Check(b.MR.Close())
		})
	}
	w.Each(t, "a SEND after the bind may carry its key", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		window := b.NewWindow(verbs.Type2)
		key := window.NextKey()
		a.Recv(1, 0, 0)
		b.Post(
			verbs.SendWR{Op: verbs.Bind, Bind: &verbs.Binding{Window: window, Key: key, MR: b.MR, Addr: b.MR.Addr(), Len: 8, Access: verbs.RemoteWrite}},
			verbs.SendWR{Op: verbs.SendImm, Imm: uint32(key)},
		)
		reach(a, verbs.Write, verbs.Remote{Addr: b.MR.Addr(), Key: verbs.Key(a.Received(1, verbs.Success).Imm)}, verbs.Success)
	})
	for name, key := range map[string]func(b *rig.End) verbs.Key{
		"an MR":           func(b *rig.End) verbs.Key { return b.MR.Key() },
		"a type 1 window": func(b *rig.End) verbs.Key { return b.Bind(b.NewWindow(verbs.Type1), 0, 8, verbs.RemoteWrite).Key },
	} {
		w.Each(t, "a peer cannot invalidate "+name, func(c *rig.Case) {
			a, b := c.Connect(verbs.RC)
			remote := verbs.Remote{Addr: b.MR.Addr(), Key: key(b)}
			b.Recv(1, 0, 0)
			a.Do(verbs.SendWR{Op: verbs.SendInvalidate, Remote: remote})
			b.Received(1, verbs.ErrLocalAccess)
			b.WantState(verbs.Error)
			a.WantState(verbs.ReadyToSend)
			stranger(c, verbs.Write, remote, verbs.Success)
		})
	}
}

func testBadBinds(t *testing.T, w *rig.World) {
	mrWith := func(access verbs.Access) func(*rig.Case, *rig.End, *verbs.Binding) {
		return func(c *rig.Case, b *rig.End, _ *verbs.Binding) {
			c.Check(b.MR.Reregister(c.B.PD, b.MR.Bytes(), b.MR.Addr(), access))
		}
	}
	for name, spoil := range map[string]func(*rig.Case, *rig.End, *verbs.Binding){
		"MR lends nothing":   mrWith(verbs.LocalWrite),
		"MR is not writable": mrWith(verbs.BindWindows),
		"before the MR":      func(_ *rig.Case, _ *rig.End, b *verbs.Binding) { b.Addr-- },
		"past the MR":        func(c *rig.Case, _ *rig.End, b *verbs.Binding) { b.Len = uint64(c.Size) + 1 },
		"type 2 of no bytes": func(_ *rig.Case, _ *rig.End, b *verbs.Binding) { b.Len = 0 },
		"type 2 still bound": func(_ *rig.Case, e *rig.End, b *verbs.Binding) { e.Bind(b.Window, 0, 8, verbs.RemoteRead) },
		"closed window":      func(c *rig.Case, _ *rig.End, b *verbs.Binding) { c.Check(b.Window.Close()) },
		"closed MR":          func(c *rig.Case, _ *rig.End, b *verbs.Binding) { c.Check(b.MR.Close()) },
		"zero-based type 1": func(_ *rig.Case, e *rig.End, b *verbs.Binding) {
			b.Window, b.Access = e.NewWindow(verbs.Type1), verbs.ZeroBased
		},
		"MR of another PD": func(c *rig.Case, _ *rig.End, b *verbs.Binding) {
			b.MR = c.NewMR(rig.Keep(c, rig.Must(c.B.NewPD())), 8, rig.Rights)
			b.Addr = b.MR.Addr()
		},
	} {
		w.Once(t, name, func(c *rig.Case) {
			_, b := c.Connect(verbs.RC)
			binding := verbs.Binding{Window: b.NewWindow(verbs.Type2), MR: b.MR, Addr: b.MR.Addr(), Len: 8, Access: verbs.RemoteWrite}
			spoil(c, b, &binding)
			b.Post(verbs.SendWR{ID: 1, Op: verbs.Bind, Bind: &binding})
			b.Sent(1, verbs.ErrBind)
		})
	}
}

func testRegistration(t *testing.T, w *rig.World) {
	for name, access := range map[string]verbs.Access{"chosen address": 0, "zero-based": verbs.ZeroBased} {
		w.Each(t, name, func(c *rig.Case) {
			const iova = 1<<64 - 4096
			a, b := c.Connect(verbs.RC)
			mr := rig.Keep(c, rig.Must(c.B.PD.RegisterAt(b.Bytes(800, 4096), iova, rig.Rights|access)))
			if (mr.Addr() == 0) != (access != 0) || mr.Addr() != 0 && mr.Addr() != iova {
				c.Fatalf("the address is %#x", mr.Addr())
			}
			reach(a, verbs.Write, mr.Region().At(4088), verbs.Success)
			c.Holds(b.Bytes(800+4088, 8), 1)
			b.RecvInto(verbs.RecvWR{Local: mr.Slice(8, 100)})
			a.Do(send(a, 2, 100))
			b.Received(0, verbs.Success)
			c.Holds(b.Bytes(808, 100), 2)
			reach(a, verbs.Write, verbs.Remote{Addr: b.MR.Addr() + 800, Key: mr.Key()}, verbs.ErrRemoteAccess)
		})
	}
	w.Each(t, "re-registration", func(c *rig.Case) {
		mr, heap := c.NewMR(c.B.PD, 8, rig.Rights), make([]byte, 8)
		old := mr.Region()
		c.Is("bad rights", mr.Reregister(c.B.PD, heap, 64, verbs.RemoteWrite), verbs.ErrInvalid)
		stranger(c, verbs.Write, old.At(0), verbs.Success)

		c.Check(mr.Reregister(c.B.PD, heap, 64, rig.Rights))
		stranger(c, verbs.Write, old.At(0), verbs.ErrRemoteAccess)
		stranger(c, verbs.Write, mr.Region().At(0), verbs.Success)
		c.Holds(heap, 1)

		pd := rig.Must(c.B.NewPD())
		c.Check(mr.Reregister(pd, heap, 64, rig.Rights))
		stranger(c, verbs.Write, mr.Region().At(0), verbs.ErrRemoteAccess)
		c.Is("closing the new PD", pd.Close(), verbs.ErrBusy)
		c.Check(mr.Close())
		c.Check(pd.Close())
	})
	w.Each(t, "closing finishes what XDP accepted", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		mr := rig.Must(c.B.PD.Register(b.MR.Bytes(), rig.Rights))
		c.B.Sim.Stop()
		defer c.B.Sim.Resume()
		wr := write(a, b, 1, 0, 3000)
		wr.Remote.Key = mr.Key()
		a.Post(wr)
		c.Settle()
		c.Check(mr.Close())
		c.Holds(b.Bytes(0, 3000), 1)
		a.Sent(1, verbs.Success)
	})
	w.Each(t, "closing cancels a READ", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		mr := rig.Must(c.B.PD.Register(b.MR.Bytes(), rig.Rights))
		c.B.Sim.Stop()
		a.Post(verbs.SendWR{ID: 1, Op: verbs.Read, Local: a.MR.Slice(0, c.Size), Remote: mr.Region().At(0)})
		c.Settle()
		c.Check(mr.Close())
		pattern.Seed(1).Fill(b.MR.Bytes())
		c.B.Sim.Resume()
		a.Sent(1, verbs.ErrRemoteAccess)
		c.Untouched(a.MR.Bytes())
	})
	w.Once(t, "device memory starts zeroed", func(c *rig.Case) {
		for _, size := range []int{1, 5000, 100, 7 << 20, 5000, 9 << 20, 7 << 20} {
			mr := rig.Must(c.B.PD.Alloc(size, 0))
			c.Untouched(mr.Bytes())
			pattern.Seed(1).Fill(mr.Bytes())
			c.Check(mr.Close())
		}
	})
	w.Once(t, "keys and first PSNs follow no pattern", func(c *rig.Case) {
		// Among 32 random steps, half being repeats is beyond chance.
		var tags, psns []uint32
		var last verbs.Key
		var lastPSN verbs.PSN
		c.Size = 8
		for range 32 {
			e := c.NewEnd(c.B, verbs.QPConfig{})
			tags, psns = append(tags, uint32(e.MR.Key()-last)), append(psns, uint32((e.Endpoint().PSN-lastPSN)&wire.MaxPSN))
			last, lastPSN = e.MR.Key(), e.Endpoint().PSN
		}
		for _, steps := range [][]uint32{tags, psns} {
			if len(slices.Compact(slices.Sorted(slices.Values(steps)))) < 16 {
				c.Errorf("the steps are %x", steps)
			}
		}
	})
}
