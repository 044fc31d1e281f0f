package loader

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
)

// A Relay is a socket filter that only jumps to another. A socket is charged for its
// filter's length, and net.core.optmem_max may allow as little as 20 KiB.
type Relay struct {
	program *ebpf.Program
	// target is emptied by the kernel once no descriptor has it open.
	target *ebpf.Map
}

func newRelay(to *ebpf.Program) (*Relay, error) {
	target, err := newMap(&ebpf.MapSpec{Name: "xroce_relay", Type: ebpf.ProgramArray, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	if err != nil {
		return nil, err
	}
	r := &Relay{target: target}
	r.program, err = ebpf.NewProgram(&ebpf.ProgramSpec{
		Name: "xroce_relay", Type: ebpf.SocketFilter, License: "Dual MIT/GPL",
		Instructions: asm.Instructions{
			asm.LoadMapPtr(asm.R2, target.FD()),
			asm.Mov.Imm(asm.R3, 0),
			asm.FnTailCall.Call(),
			asm.Mov.Imm(asm.R0, 0),
			asm.Return(),
		},
	})
	if err == nil {
		err = target.Put(uint32(0), to)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("load a socket filter: %w", err), r.Close())
	}
	return r, nil
}

// FD is the descriptor to attach.
func (r *Relay) FD() int { return r.program.FD() }

// Close makes the filter drop everything.
func (r *Relay) Close() error { return errors.Join(r.program.Close(), r.target.Close()) }
