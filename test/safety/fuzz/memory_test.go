package fuzz_test

import (
	"bytes"
	"testing"

	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

const (
	guardByte = 0xa5
	regionLen = 6000
	// Each MR has a guard on either side, and is aligned for atomics.
	stride    = 8192
	guardLen  = (stride - regionLen) / 2
	allRights = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic | verbs.RemoteFlushGlobal
)

// An arena is some MRs of one kind of memory, between guards.
type arena struct {
	bytes, pristine []byte
	// Peers may do anything to open, and only read readOnly. Receives and responses
	// land in local. Foreign is in another PD, and holds only guard bytes.
	open, readOnly, local, foreign *verbs.MR
}

// newArenas must make the PD's device's first allocation, so that the open MR lies
// across two of XDP's pages.
func newArenas(pd *verbs.PD) []*arena {
	const size, toBoundary = 4 * stride, 2*maps.PageSize - maps.FrameAreaSize
	device := rig.Must(pd.Alloc(toBoundary+size, 0)).Bytes()[toBoundary-stride/2:][:size]
	return []*arena{newArena(pd, device), newArena(pd, make([]byte, size))}
}

func newArena(pd *verbs.PD, memory []byte) *arena {
	a := &arena{bytes: memory, pristine: bytes.Repeat([]byte{guardByte}, len(memory))}
	register := func(pd *verbs.PD, i int, access verbs.Access) *verbs.MR {
		if i < 3 {
			clear(a.pristine[i*stride+guardLen:][:regionLen])
		}
		return rig.Must(pd.Register(memory[i*stride+guardLen:][:regionLen], access))
	}
	a.open = register(pd, 0, allRights|verbs.BindWindows)
	a.readOnly = register(pd, 1, verbs.RemoteRead)
	a.local = register(pd, 2, verbs.LocalWrite)
	a.foreign = register(rig.Must(pd.Device().NewPD()), 3, allRights)
	a.reset()
	return a
}

func (a *arena) reset() { copy(a.bytes, a.pristine) }

// checkGuards requires that only the open and the local MR have changed.
func (a *arena) checkGuards(t *testing.T) {
	clear(a.open.Bytes())
	clear(a.local.Bytes())
	if bytes.Equal(a.bytes, a.pristine) {
		return
	}
	for i := range a.bytes {
		if a.bytes[i] != a.pristine[i] {
			t.Fatalf("the byte at %d from the start of MR %d has become %#x", i%stride-guardLen, i/stride, a.bytes[i])
		}
	}
}

// showsGuard looks for bytes that no peer may read. No test sends four in a row.
func showsGuard(b []byte) bool {
	return bytes.Contains(b, []byte{guardByte, guardByte, guardByte, guardByte})
}
