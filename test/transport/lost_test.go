package transport_test

import (
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

// A registration cache deregisters some time after the program has freed the memory.
func testMemoryThatLeavesItsMR(t *testing.T, w *rig.World) {
	const readWrite, fixed = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_FIXED
	remap := func(mem []byte, protection int) {
		rig.Must(unix.MmapPtr(-1, 0, unsafe.Pointer(&mem[0]), uintptr(len(mem)), protection, fixed))
	}
	for name, lose := range map[string]func(*rig.Case, []byte){
		"replaced":  func(_ *rig.Case, mem []byte) { remap(mem, readWrite) },
		"unmapped":  func(_ *rig.Case, mem []byte) { remap(mem, unix.PROT_NONE) }, // the runtime might fill a real hole
		"protected": func(c *rig.Case, mem []byte) { c.Check(unix.Mprotect(mem, unix.PROT_NONE)) },
	} {
		// lostMR has two pages, and has lost the second.
		lostMR := func(c *rig.Case, n *rig.Node) *verbs.MR {
			mem := c.Map(-1, 2*page)
			mr := rig.Keep(c, rig.Must(n.PD.Register(mem, rig.Rights)))
			lose(c, mem[page:])
			c.Cleanup(func() {
				c.Check(unix.Mprotect(mem, readWrite))
				c.Untouched(mem[page:])
			})
			return mr
		}
		for _, op := range []verbs.Op{verbs.Write, verbs.Read, verbs.FetchAdd, verbs.CompareSwap, verbs.AtomicWrite} {
			w.Once(t, name+"/"+op.String(), func(c *rig.Case) {
				a, _ := c.Connect(verbs.RC)
				mr := lostMR(c, c.B)
				reach(a, op, mr.Region().At(page-8), verbs.Success)
				reach(a, op, mr.Region().At(page), verbs.ErrRemoteAccess)
			})
		}
		w.Once(t, name+"/through a window", func(c *rig.Case) {
			a, b := c.Connect(verbs.RC)
			window := b.NewWindow(verbs.Type1)
			b.MR = lostMR(c, c.B)
			reach(a, verbs.Write, b.Bind(window, page, page, verbs.RemoteWrite).At(0), verbs.ErrRemoteAccess)
			c.Check(window.Close())
		})
		for _, service := range rig.Services {
			w.Once(t, name+"/a receive of "+service.String(), func(c *rig.Case) {
				a, b := c.Connect(service)
				b.RecvInto(verbs.RecvWR{ID: 2, Local: lostMR(c, c.B).Slice(page, page)})
				a.Post(send(a, 1, 8))
				b.Received(2, verbs.ErrLocalProtection)
			})
		}
		for _, op := range []verbs.Op{verbs.Write, verbs.Read} {
			w.Once(t, name+"/the buffer of a "+op.String(), func(c *rig.Case) {
				a, b := c.Connect(verbs.RC)
				b.MR.Bytes()[0] = 1
				a.Post(verbs.SendWR{Op: op, Local: lostMR(c, c.A).Slice(page, 8), Remote: b.At(0)})
				a.Sent(0, verbs.ErrLocalProtection)
			})
		}
	}
}
