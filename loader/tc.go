package loader

import (
	"errors"
	"fmt"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/hostnet/rtlink"
)

// An ingress is the programs at tc ingress of an interface in the calling thread's
// network namespace. A program that accepts a packet hides it from those behind, and
// ours hands on all but its own, so it goes first.
type ingress interface {
	// programs lists them in the order in which they run.
	programs() ([]ebpf.ProgramID, error)
	add(next *ebpf.Program) error
	replace(old, next *ebpf.Program) error
	remove(old *ebpf.Program) error
}

// probeIngress prefers tcx, which came with Linux 6.6, and which no user of tc(8) can undo.
func probeIngress(index int) ingress {
	if _, err := tcx(index).programs(); errors.Is(err, unix.EINVAL) || errors.Is(err, ebpf.ErrNotSupported) {
		return clsact(index)
	}
	return tcx(index)
}

// tcPrograms lists everyone's, in the order in which they run.
func (h *hook) tcPrograms() (ids []ebpf.ProgramID, err error) {
	err = h.namespace.Do(func() error {
		ids, err = h.ingress.programs()
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("list the programs at tc ingress: %w", err)
	}
	return ids, nil
}

// swapTC keeps the interface marked for as long as it has a program.
func (h *hook) swapTC(old, next *ebpf.Program) error {
	if next == nil {
		if err := h.namespace.Do(func() error { return h.ingress.remove(old) }); err != nil {
			return err
		}
		return rtlink.Unmark(h.socket, h.index)
	}
	id, err := programID(next)
	if err != nil {
		return err
	}
	if err := rtlink.Mark(h.socket, h.index, uint32(id)); err != nil {
		return err
	}
	if old != nil {
		return h.namespace.Do(func() error { return h.ingress.replace(old, next) })
	}
	if err := h.namespace.Do(func() error { return h.ingress.add(next) }); err != nil {
		return errors.Join(err, rtlink.Unmark(h.socket, h.index))
	}
	return nil
}

// tcx is an interface's index. It attaches without a BPF link, which would end with
// the process.
type tcx int

func (t tcx) programs() (ids []ebpf.ProgramID, err error) {
	query := link.QueryOptions{Target: int(t), Attach: ebpf.AttachTCXIngress}
	result, err := link.QueryPrograms(query)
	for errors.Is(err, unix.ENOSPC) { // another was attached between counting and listing
		result, err = link.QueryPrograms(query)
	}
	if err != nil {
		return nil, err
	}
	for _, program := range result.Programs {
		ids = append(ids, program.ID)
	}
	return ids, nil
}

func (t tcx) attach(program *ebpf.Program, where link.Anchor) error {
	return link.RawAttachProgram(link.RawAttachProgramOptions{Target: int(t), Program: program, Attach: ebpf.AttachTCXIngress, Anchor: where})
}

func (t tcx) add(next *ebpf.Program) error { return t.attach(next, link.Head()) }

func (t tcx) replace(old, next *ebpf.Program) error { return t.attach(next, link.ReplaceProgram(old)) }

func (t tcx) remove(old *ebpf.Program) error {
	return link.RawDetachProgram(link.RawDetachProgramOptions{Target: int(t), Program: old, Attach: ebpf.AttachTCXIngress})
}
