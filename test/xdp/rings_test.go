package xdp_test

import (
	"testing"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/test/rig"
)

// The kernel refuses a ring that is not whole pages, and arm64's can be 64 KiB.
func TestRingsFitEveryPageSize(t *testing.T) {
	rings := 0
	for name, m := range rig.Must(bpf.LoadXDP()).Maps {
		if m.InnerMap != nil {
			m = m.InnerMap
		}
		if m.Type != ebpf.RingBuf {
			continue
		}
		rings++
		if m.MaxEntries%(64<<10) != 0 {
			t.Errorf("%s has a ring of %d bytes", name, m.MaxEntries)
		}
	}
	if rings == 0 {
		t.Error("the program has no rings")
	}
}
