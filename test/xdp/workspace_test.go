package xdp_test

import (
	"testing"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

func (a attached) openMap(name string) *ebpf.Map {
	ids, _ := rig.Must(a.program.Info()).MapIDs()
	for _, id := range ids {
		if m := rig.Keep(a.Case, rig.Must(ebpf.NewMapFromID(id))); rig.Must(m.Info()).Name == name {
			return m
		}
	}
	a.Fatalf("the program has no map %s", name)
	return nil
}

// On PREEMPT_RT one run of the program can interrupt another on the same CPU.
func TestAClaimedWorkspaceIsLeftAlone(t *testing.T) {
	rig.VethIn(t, loader.Native).Once(t, "WRITE", func(c *rig.Case) {
		p := probeAttached(c)
		workspace := p.openMap(bpf.XDPMapXrWorkspace)
		frame := p.frame(p.header(0x0a, 8), message(1, 8))
		run := func(claimed byte) link.Verdict {
			perCPU := make([][]byte, ebpf.MustPossibleCPU())
			for cpu := range perCPU {
				perCPU[cpu] = make([]byte, workspace.ValueSize())
				perCPU[cpu][0] = claimed
			}
			c.Check(workspace.Put(uint32(0), perCPU))
			verdict, _, err := p.run(frame, len(frame))
			c.Check(err)
			return verdict
		}
		p.wantVerdict(run(1), link.Drop)
		c.WantCount(c.B, "drop_lock_busy", 1)
		c.Untouched(p.qp.MR.Bytes())

		p.wantVerdict(run(0), link.Reply)
		c.Holds(p.qp.Bytes(0, 8), 1)
	})
}

// After a takeover, an application's local program has a workspace of its own, but
// the same phases.
func TestAPhaseUnderWayIsLeftAlone(t *testing.T) {
	rig.InKernel(t).Once(t, "WRITE", func(c *rig.Case) {
		p := probeResponder(c, verbs.RC)
		phases := &c.B.Sim.State().Context.Phases
		frame := p.frame(p.header(0x0a, 8), message(1, 8))
		for _, want := range []link.Verdict{link.Drop, link.Reply} {
			for cpu := range phases {
				phases[cpu].Count++
			}
			p.wantVerdict(p.inject(frame), want)
		}
		c.WantCount(c.B, "drop_lock_busy", 1)
	})
}
