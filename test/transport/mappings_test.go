package transport_test

import (
	"os"
	"path/filepath"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

var page = os.Getpagesize()

// holedMR returns an on-demand MR of three pages, whose second is gone. It is
// only made unreachable, since the runtime might map something into a real hole.
func holedMR(c *rig.Case, n *rig.Node) *verbs.MR {
	mem := c.Map(-1, 3*page)
	mr := rig.Keep(c, rig.Must(n.PD.Register(mem, rig.Rights|verbs.OnDemand)))
	c.Check(unix.Mprotect(mem[page:][:page], unix.PROT_NONE))
	return mr
}

func residentPages(c *rig.Case, mem []byte) (n int) {
	pages := make([]byte, len(mem)/page)
	if _, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&mem[0])), uintptr(len(mem)), uintptr(unsafe.Pointer(&pages[0]))); errno != 0 {
		c.Fatal(errno)
	}
	for _, p := range pages {
		n += int(p & 1)
	}
	return n
}

func testOnDemand(t *testing.T, w *rig.World) {
	w.Each(t, "a sparse mapping stays sparse", func(c *rig.Case) {
		const size = 16 << 30
		a, _ := c.Connect(verbs.RC)
		mem := c.Map(-1, size)
		c.Check(unix.Madvise(mem, unix.MADV_NOHUGEPAGE))
		mr := rig.Keep(c, rig.Must(c.B.PD.Register(mem, rig.Rights|verbs.OnDemand)))
		for _, op := range []verbs.Op{verbs.Write, verbs.FetchAdd, verbs.Read} {
			reach(a, op, mr.Region().At(size-8), verbs.Success)
			c.Holds(a.Bytes(0, 8), 1)
		}
		if n := residentPages(c, mem); n != 1 {
			c.Errorf("%d pages are resident", n)
		}
	})
	for _, op := range []verbs.Op{verbs.Write, verbs.Read, verbs.FetchAdd, verbs.CompareSwap, verbs.AtomicWrite} {
		w.Each(t, op.String()+" meets a hole", func(c *rig.Case) {
			a, b := c.Connect(verbs.RC)
			mr := holedMR(c, c.B)
			reach(a, op, mr.Region().At(page-8), verbs.Success)
			reach(a, op, mr.Region().At(page), verbs.ErrRemoteAccess)
			c.WantEvents(c.B, b.Event(verbs.EventAccessError))
			b.WantState(verbs.Error)
		})
	}
	for _, op := range []verbs.Op{verbs.Write, verbs.Read} {
		w.Each(t, "a long "+op.String()+" meets a hole", func(c *rig.Case) {
			a, b := c.Connect(verbs.RC)
			later := write(a, b, 2, c.Size-8, 8)
			later.Flags = verbs.Fence
			a.Post(verbs.SendWR{ID: 1, Op: op, Local: a.MR.Slice(0, 3*page), Remote: holedMR(c, c.B).Region().At(0)}, later)
			a.Sent(1, verbs.ErrRemoteAccess)
			a.Sent(2, verbs.ErrFlushed)
			c.Untouched(b.MR.Bytes())
		})
		w.Each(t, "the buffer of a "+op.String()+" has a hole", func(c *rig.Case) {
			a, b := c.Connect(verbs.RC)
			a.Post(write(a, b, 1, 0, 8), verbs.SendWR{ID: 2, Op: op, Local: holedMR(c, c.A).Slice(0, 3*page), Remote: b.At(0)})
			a.Sent(1, verbs.Success)
			a.Sent(2, verbs.ErrLocalProtection)
		})
	}
	w.Each(t, "a receive has a hole", func(c *rig.Case) {
		a, b := c.Connect(verbs.RC)
		b.RecvInto(verbs.RecvWR{ID: 2, Local: holedMR(c, c.B).Slice(0, 3*page)})
		wr := send(a, 1, 3*page)
		a.Post(wr)
		a.Outcome(wr, verbs.ErrRemoteOperation)
		b.Received(2, verbs.ErrLocalProtection)
	})
	w.Each(t, "UC loses only the message", func(c *rig.Case) {
		a, b := c.Connect(verbs.UC)
		reach(a, verbs.Write, holedMR(c, c.B).Region().At(page), verbs.Success)
		c.Settle()
		b.WantState(verbs.ReadyToSend)
		clear(a.MR.Bytes())
		move(c, a, b, verbs.Send, 8)
	})
}

// dirtyPages asks the page cache how much of a file has yet to reach its disk.
func dirtyPages(c *rig.Case, file *os.File) uint64 {
	var stat unix.Cachestat_t
	c.Check(unix.Cachestat(uint(file.Fd()), &unix.CachestatRange{}, &stat, 0))
	return stat.Dirty + stat.Writeback
}

func flushPersistently(t *testing.T, w *rig.World) {
	const size = 64 << 10
	for name, flush := range map[string]verbs.SendWR{
		"range":  {FlushScope: verbs.FlushPersistent, FlushLen: size - 100},
		"region": {FlushScope: verbs.FlushPersistent | verbs.FlushGlobal | verbs.FlushWholeRegion},
	} {
		w.Each(t, name, func(c *rig.Case) {
			// The temporary directory may be in memory, where no page is ever clean.
			cache := filepath.Join(rig.Must(os.UserCacheDir()), "xroce")
			c.Check(os.MkdirAll(cache, 0o755))
			file := rig.Must(os.CreateTemp(cache, "flush"))
			defer os.Remove(file.Name())
			defer file.Close()
			c.Check(file.Truncate(size))
			mr := rig.Keep(c, rig.Must(c.B.PD.Register(c.Map(int(file.Fd()), size), rig.Rights|verbs.RemoteFlushPersistent)))

			a, b := c.Connect(verbs.RC)
			wr := write(a, b, 1, 0, size-100)
			wr.Remote = mr.Region().At(100)
			flush.ID, flush.Op, flush.Remote = 2, verbs.Flush, wr.Remote
			a.Post(wr, flush)
			a.Sent(1, verbs.Success)
			a.Sent(2, verbs.Success)
			if n := dirtyPages(c, file); n != 0 {
				c.Errorf("%d pages are not on the disk", n)
			}
			c.Holds(rig.Must(os.ReadFile(file.Name()))[100:], 1)
		})
	}
}

func TestPersistentFlushOnAVeth(t *testing.T) { flushPersistently(t, rig.Veth(t)) }

func TestPersistentFlush(t *testing.T) {
	w := rig.Simulated(t)
	flushPersistently(t, w)
	w.Each(t, "needs a file", func(c *rig.Case) {
		_, err := c.B.PD.Register(c.NewMR(c.B.PD, page, 0).Bytes(), verbs.RemoteFlushPersistent)
		c.Is("memory with no file", err, verbs.ErrInvalid)
	})
}
