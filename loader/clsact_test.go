package loader

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/testenv"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func emptyProgram(t *testing.T) resident {
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.SchedCLS, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 0), asm.Return()}})
	check(t, err)
	t.Cleanup(func() { _ = program.Close() })
	id, err := programID(program)
	check(t, err)
	return resident{program, id}
}

// Any kernel has clsact, though xroce uses it only where there is no tcx.
func TestClsactGoesFirstAndLeavesOtherFilters(t *testing.T) {
	for name, others := range map[string]struct {
		commands []string
		priority uint16
	}{
		"at a high priority":           {[]string{"qdisc add dev xr0 clsact"}, 40000},
		"at priority 1":                {[]string{"qdisc add dev xr0 clsact"}, 1},
		"on an ingress qdisc":          {[]string{"qdisc add dev xr0 ingress"}, 7},
		"behind a u32 at the very top": {[]string{"qdisc add dev xr0 clsact", "filter add dev xr0 ingress pref 1 u32 match u32 1 1"}, 3},
	} {
		t.Run(name, func(t *testing.T) {
			host := testenv.StartPair(t, testenv.Options{}).A
			for _, command := range others.commands {
				check(t, host.Command(t.Context(), "tc", strings.Fields(command)...).Run())
			}
			c := clsact(host.Index)
			other, old, next := emptyProgram(t), emptyProgram(t), emptyProgram(t)
			filter := c.filter(others.priority, other.program)
			filter.Handle = 1
			for _, step := range []struct {
				do   func() error
				want []ebpf.ProgramID
			}{
				{func() error { return netlink.FilterAdd(filter) }, []ebpf.ProgramID{other.id}},
				{func() error { return c.add(old.program) }, []ebpf.ProgramID{old.id, other.id}},
				{func() error { return c.replace(old.program, next.program) }, []ebpf.ProgramID{next.id, other.id}},
				{func() error { return c.remove(next.program) }, []ebpf.ProgramID{other.id}},
			} {
				check(t, host.Do(func() error {
					err := step.do()
					got, listErr := c.programs()
					if !slices.Equal(got, step.want) {
						t.Errorf("the programs are %v, want %v", got, step.want)
					}
					return errors.Join(err, listErr)
				}))
			}
		})
	}
}

func TestOnlyTheModesProgramIsLoaded(t *testing.T) {
	host := testenv.StartPair(t, testenv.Options{}).A
	for mode, want := range map[Mode]string{Auto: bpf.XDPProgXroceIngress, Native: bpf.XDPProgXroceReceive} {
		device, err := Load()
		check(t, err)
		var attachment *Attachment
		check(t, host.Do(func() (err error) {
			attachment, err = device.Attach(host.Index, AttachOptions{Mode: mode})
			return err
		}))
		for name, slot := range device.programs.slots {
			if loaded := slot.program != nil; loaded != (name == want || name == bpf.XDPProgXroceLocal) {
				t.Errorf("in %s mode, whether %s is loaded is %v", mode, name, loaded)
			}
		}
		check(t, errors.Join(attachment.Close(), device.Close()))
	}
}
