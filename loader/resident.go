package loader

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/hostnet/rtlink"
)

// programPrefix starts the name of every xroce program, whatever its version.
const programPrefix = "xroce"

// hookModes are in the order in which a packet meets them.
var hookModes = []Mode{Native, Generic, TC}

// A resident is an xroce program on an interface, with a descriptor of its own.
type resident struct {
	program *ebpf.Program
	id      ebpf.ProgramID
}

// residents has one entry, but for two during a move between XDP and tc.
type residents map[Mode]resident

// first returns the one that gets the packets, if any.
func (r residents) first() resident {
	for _, mode := range hookModes {
		if found, ok := r[mode]; ok {
			return found
		}
	}
	return resident{}
}

func (r residents) forget(mode Mode) {
	_ = r[mode].program.Close() // only a descriptor, or nil
	delete(r, mode)
}

func (r residents) close() {
	for mode := range r {
		r.forget(mode)
	}
}

func programID(program *ebpf.Program) (ebpf.ProgramID, error) {
	info, err := program.Info()
	if err != nil {
		return 0, fmt.Errorf("inspect a BPF program: %w", err)
	}
	id, _ := info.ID()
	return id, nil
}

func openProgram(id ebpf.ProgramID) (program *ebpf.Program, name string, err error) {
	if program, err = ebpf.NewProgramFromID(id); err != nil {
		return nil, "", err
	}
	info, err := program.Info()
	if err != nil {
		return nil, "", errors.Join(err, program.Close())
	}
	return program, info.Name, nil
}

// admit adds a program of the link if that is xroce's.
func (r residents) admit(link netlink.Link, mode Mode, id ebpf.ProgramID) error {
	program, name, err := openProgram(id)
	switch {
	case errors.Is(err, unix.ENOENT): // it has just gone
		return nil
	case errors.Is(err, unix.EPERM) && mode == TC && !rtlink.Marked(link):
		return nil
	case errors.Is(err, unix.EPERM):
		return fmt.Errorf("%s runs BPF program %d, and inspecting it takes CAP_SYS_ADMIN; run this as root", link.Attrs().Name, id)
	case err != nil:
		return fmt.Errorf("inspect BPF program %d on %s: %w", id, link.Attrs().Name, err)
	case !strings.HasPrefix(name, programPrefix):
		return program.Close()
	}
	r.forget(mode)
	r[mode] = resident{program, id}
	return nil
}

// residents returns the xroce programs on the interface. The caller closes them.
func (h *hook) residents() (residents, error) {
	link, err := h.link()
	if err != nil {
		return nil, err
	}
	ids, err := h.tcPrograms()
	if errors.Is(err, unix.EPERM) && !rtlink.Marked(link) {
		err = nil
	}
	found := residents{}
	for _, id := range ids {
		err = errors.Join(err, found.admit(link, TC, id))
	}
	if id, mode := xdpOccupant(link); id != 0 {
		err = errors.Join(err, found.admit(link, mode, id))
	}
	if err != nil {
		found.close()
		return nil, err
	}
	return found, nil
}

// seat makes next the resident in a mode, in place of any that is there. The two modes
// of XDP exclude each other, so a move between those leaves a short gap.
func (h *hook) seat(r residents, mode Mode, next resident) error {
	rival := map[Mode]Mode{Native: Generic, Generic: Native}[mode]
	old, contested := r[rival]
	if contested {
		if err := h.swap(rival, old.program, nil); err != nil {
			return err
		}
	}
	if err := h.swap(mode, r[mode].program, next.program); err != nil {
		if contested {
			err = errors.Join(err, h.swap(rival, nil, old.program))
		}
		return err
	}
	r.forget(rival)
	r.forget(mode)
	r[mode] = next
	return nil
}

// evict takes off the resident in a mode, if there is one.
func (h *hook) evict(r residents, mode Mode) error {
	old, ok := r[mode]
	if !ok {
		return nil
	}
	err := h.swap(mode, old.program, nil)
	if mode == TC && errors.Is(err, unix.ENOENT) { // someone else has taken it off
		err = rtlink.Unmark(h.socket, h.index)
	}
	// It went with its interface, or is no longer the XDP program.
	if err != nil && !errors.Is(err, unix.ENODEV) && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("remove the %s program: %w", mode.hook(), err)
	}
	r.forget(mode)
	return nil
}

// evictAllBut takes off the residents in other modes. With Auto that is all.
func (h *hook) evictAllBut(r residents, kept Mode) (err error) {
	for _, mode := range hookModes {
		if mode != kept {
			err = errors.Join(err, h.evict(r, mode))
		}
	}
	return err
}

// RemoveLeftover removes the program that a dead agent left on an interface of
// the calling thread's network namespace, and reports whether there was one.
// The caller must know that no agent is alive there.
func RemoveLeftover(index int) (bool, error) {
	h, err := openHook(index)
	if err != nil {
		return false, err
	}
	defer h.close()
	left, err := h.residents()
	if err != nil {
		return false, err
	}
	defer left.close()
	if len(left) == 0 {
		return false, rtlink.Unmark(h.socket, index) // a mark can outlast its program
	}
	err = h.awaitingLink(func() error { return h.evictAllBut(left, Auto) })
	return err == nil, err
}

// Runs reports whether an interface of the calling thread's network namespace has
// one of the programs. One that is gone has none.
func Runs(index int, programs []ebpf.ProgramID) (bool, error) {
	h, err := openHook(index)
	if err != nil {
		return false, err
	}
	defer h.close()
	var ids []ebpf.ProgramID
	link, err := h.link()
	if err == nil {
		ids, err = h.tcPrograms()
	}
	if errors.Is(err, unix.ENODEV) {
		return false, nil
	}
	if err != nil {
		return false, fmt.Errorf("read interface %d: %w", index, err)
	}
	xdp, _ := xdpOccupant(link)
	return slices.ContainsFunc(programs, func(id ebpf.ProgramID) bool { return id == xdp || slices.Contains(ids, id) }), nil
}
