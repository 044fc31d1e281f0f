package loader

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/roce/setup"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// mapPrefix starts the name of each of a device's maps.
const mapPrefix = "xr_"

// scratchMaps hold nothing that lasts, so each build has its own, of any size.
var scratchMaps = []string{bpf.XDPMapXrWorkspace, bpf.XDPMapXrReplies}

// A LayoutError says that the attached program keeps its state in a form that
// this build cannot use.
type LayoutError struct{ difference string }

func (e *LayoutError) Error() string {
	return "the attached xroce lays out its shared state differently from this build (" + e.difference + ")"
}

// stateMaps are the maps, by name, that pass from one program to the next.
type stateMaps map[string]*ebpf.Map

func (s stateMaps) close() {
	for _, m := range s {
		_ = m.Close() // only a descriptor
	}
}

// findState returns nil if the interface runs no xroce program.
func findState(index int) (stateMaps, error) {
	h, err := openHook(index)
	if err != nil {
		return nil, err
	}
	defer h.close()
	left, err := h.residents()
	if len(left) == 0 {
		return nil, err
	}
	defer left.close()
	return stateOf(left.first().program)
}

func stateOf(program *ebpf.Program) (_ stateMaps, err error) {
	info, err := program.Info()
	if err != nil {
		return nil, fmt.Errorf("inspect the attached program: %w", err)
	}
	state := stateMaps{}
	defer func() {
		if err != nil {
			state.close()
		}
	}()
	ids, _ := info.MapIDs()
	for _, id := range ids {
		if err := state.add(id); err != nil {
			return nil, fmt.Errorf("inspect map %d of the attached program: %w", id, err)
		}
	}
	return state, state.checkLayout()
}

func (s stateMaps) add(id ebpf.MapID) error {
	m, err := ebpf.NewMapFromID(id)
	if err != nil {
		return err
	}
	info, err := m.Info()
	if err != nil || !strings.HasPrefix(info.Name, mapPrefix) || slices.Contains(scratchMaps, info.Name) {
		return errors.Join(err, m.Close())
	}
	s[info.Name] = m
	return nil
}

// checkLayout relies only on what every layout has: its version comes first.
func (s stateMaps) checkLayout() error {
	m := s[bpf.XDPMapXrDevice]
	if m == nil || m.ValueSize() < 4 || m.ValueSize()%4 != 0 {
		return &LayoutError{"it has no version"}
	}
	words := make([]uint32, m.ValueSize()/4)
	if err := m.Lookup(uint32(0), words); err != nil {
		return fmt.Errorf("read the attached program's settings: %w", err)
	}
	if int(words[0]) != maps.LayoutVersion {
		return &LayoutError{fmt.Sprintf("version %d, not %d", words[0], maps.LayoutVersion)}
	}
	return nil
}

// Inherit makes a Device on the maps of the xroce program that an interface of the
// calling thread's network namespace runs, and has the kernel accept this build's
// program for the mode. It returns nil if the interface runs none. It changes
// nothing, so an agent may still be alive there.
func Inherit(index int, mode Mode) (*Device, error) {
	state, err := findState(index)
	if state == nil || err != nil {
		return nil, err
	}
	defer state.close()
	if mode, err = LikelyMode(index, mode); err != nil {
		return nil, err
	}
	d, err := load(state, mode)
	if errors.Is(err, ebpf.ErrMapIncompatible) {
		return nil, &LayoutError{err.Error()}
	} else if err != nil {
		return nil, err
	}
	if _, err := d.Program(mode); err != nil {
		return nil, errors.Join(err, d.Close())
	}
	return d, nil
}

// LikelyMode returns the mode that was asked for or, for Auto, the one that it would try first.
func LikelyMode(index int, asked Mode) (Mode, error) {
	if asked != Auto {
		return asked, nil
	}
	survey, err := SurveyInterface(index)
	if err != nil {
		return Auto, err
	}
	return survey.Auto, nil
}

// ProgramExists says no without CAP_SYS_ADMIN.
func ProgramExists(id ebpf.ProgramID) bool {
	next, err := ebpf.ProgramGetNextID(id - 1)
	return err == nil && next == id
}

// LeftoverOwners returns who still uses the program that a dead agent left on an
// interface of the calling thread's network namespace.
func LeftoverOwners(index int) ([]Owner, error) {
	state, err := findState(index)
	if state == nil || err != nil {
		return nil, err
	}
	defer state.close()
	var owners []Owner
	err = visitOwners(state[bpf.XDPMapXrOwners], func(slot maps.Slot, record bpf.XDPOwner) error {
		if record.Live == 0 || slot == maps.AgentSlot {
			return nil
		}
		shared, err := place{outer: state[bpf.XDPMapXrContexts], index: uint32(slot)}.find()
		if shared == nil {
			return err
		}
		if mapped(shared) {
			owners = append(owners, ownerFrom(record))
		}
		return shared.Close()
	})
	return owners, err
}

func visitOwners(owners *ebpf.Map, visit func(maps.Slot, bpf.XDPOwner) error) error {
	for slot := range maps.Slot(maps.MaxContexts) {
		var record bpf.XDPOwner
		if err := owners.Lookup(uint32(slot), &record); err != nil {
			return fmt.Errorf("read the owner of context %d: %w", slot, err)
		}
		if err := visit(slot, record); err != nil {
			return err
		}
	}
	return nil
}

// Inherited is what the previous agent of an inherited Device had set up.
type Inherited struct {
	Contexts  []*Context
	Addresses map[netip.Addr]wire.VLAN
	Groups    map[netip.Addr][]wire.QPN
}

// Adopt makes an inherited Device this process's to write. It clears away the
// previous agent's own context, its capture, and contexts that it had only half
// made or half closed. The caller must know that no agent is alive.
func (d *Device) Adopt() (Inherited, error) {
	inherited := Inherited{Addresses: map[netip.Addr]wire.VLAN{}, Groups: map[netip.Addr][]wire.QPN{}}
	if err := d.Resume(); err != nil {
		return inherited, err
	}
	// The previous agent's sockets have gone with it.
	if err := d.changeFirewall(func(f *bpf.XDPFirewall) { f.Listening = false }); err != nil {
		return inherited, err
	}
	err := visitOwners(d.objects.XrOwners, func(slot maps.Slot, record bpf.XDPOwner) error {
		c, err := d.recoverContext(slot, record)
		if c == nil || err != nil {
			return err
		}
		if record.Live == 0 || slot == maps.AgentSlot {
			return c.Close()
		}
		inherited.Contexts = append(inherited.Contexts, c)
		return nil
	})
	if err == nil && d.Capturing() {
		err = d.StopCapture()
	}
	if err != nil {
		return inherited, err
	}

	var key bpf.XDPGid
	var address bpf.XDPAddress
	var group bpf.XDPGroup
	addresses, groups := d.objects.XrAddresses.Iterate(), d.objects.XrGroups.Iterate()
	for addresses.Next(&key, &address) {
		inherited.Addresses[netip.AddrFrom16(key.Bytes).Unmap()] = wire.VLAN(address.Vlan)
	}
	for groups.Next(&key, &group) {
		addr := netip.AddrFrom16(key.Bytes).Unmap()
		for _, qpn := range group.Qpns[:group.Count] {
			inherited.Groups[addr] = append(inherited.Groups[addr], wire.QPN(qpn))
		}
	}
	return inherited, errors.Join(addresses.Err(), groups.Err())
}

// hasMaps asks bpf/census.h.
func (d *Device) hasMaps(slot maps.Slot) (bool, error) {
	census, err := d.programs.get(bpf.XDPProgXroceCensus)
	if err != nil {
		return false, err
	}
	const ethernetHeader = 14 // which the program does not see
	found, err := census.Run(&ebpf.RunOptions{Data: binary.NativeEndian.AppendUint32(make([]byte, ethernetHeader), uint32(slot))})
	if err != nil {
		return false, fmt.Errorf("look for the maps of context %d: %w", slot, err)
	}
	return found != 0, nil
}

// recoverContext returns nil for a slot that has no maps.
func (d *Device) recoverContext(slot maps.Slot, record bpf.XDPOwner) (*Context, error) {
	if used, err := d.hasMaps(slot); !used {
		return nil, err
	}
	c := &Context{Slot: slot, Secret: maps.Secret(record.Secret), device: d, owner: record, segments: map[maps.Segment]Block{}}
	places := c.places()
	for segment := maps.Segment(1); int(segment) < maps.MaxSegments; segment++ {
		places = append(places, place{outer: d.objects.XrMemory, index: setup.SegmentIndex(slot, segment)})
	}
	found := make([]*ebpf.Map, len(places))
	err := together(places, func(i int, p place) (err error) {
		found[i], err = p.find()
		return err
	})
	copy(c.inner[:], found)
	for i, m := range found[ownMaps:] {
		if m != nil {
			block, blockErr := segmentBlock(m)
			c.segments[maps.Segment(1+i)] = block
			err = errors.Join(err, blockErr, m.Close())
		}
	}
	if err != nil {
		return nil, errors.Join(err, c.closeMaps())
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.contexts[slot] = c
	return c, nil
}
