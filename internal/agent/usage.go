package agent

import (
	"fmt"
	"slices"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

// socketCost covers a transmit socket: the rings of AF_XDP, and what the kernel
// keeps for each chunk and page of its UMEM.
const socketCost = 512 << 10

// usage is what one user holds.
type usage struct {
	connections, contexts int
	// memory is all that the kernel holds for the contexts, and not only device memory.
	memory int
	// unfreed is still counted in contexts and memory.
	unfreed []release
	budget  ipc.Budget
}

// A release is memory that was given back to the agent, but that a process may
// still have mapped. Not counting it would let a user take any amount.
type release struct {
	loader.Block
	isContext bool
}

func (u *usage) countUntilFreed(r release) {
	if !r.Tracked() {
		return
	}
	u.unfreed = append(u.unfreed, r)
	u.memory += r.Cost
	if r.isContext {
		u.contexts++
	}
}

// dropFreed stops counting what the kernel has freed.
func (u *usage) dropFreed() {
	if len(u.unfreed) == 0 {
		return
	}
	held := loader.HeldBlocks()
	u.unfreed = slices.DeleteFunc(u.unfreed, func(r release) bool {
		if held(r.Block) {
			return false
		}
		u.memory -= r.Cost
		if r.isContext {
			u.contexts--
		}
		return true
	})
}

// usage needs a.mu.
func (a *Agent) usage(uid uint32) *usage {
	if a.users[uid] == nil {
		a.users[uid] = &usage{}
	}
	return a.users[uid]
}

// register gives a tenant its slot and counts it against its user.
func (a *Agent) register(t *tenant) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.stopped {
		return fmt.Errorf("xroce is detaching from %s; attach it again", a.state.Name)
	}
	if t.peer.own {
		t.slot = maps.AgentSlot
	} else if err := a.takeSlot(t); err != nil {
		return err
	}
	a.tenants[t.slot] = t
	t.sendPort()
	return nil
}

// takeSlot goes round the slots, so that a dead context's QP numbers stay unused
// for as long as they can while its peers may still be sending.
func (a *Agent) takeSlot(t *tenant) error {
	user := a.usage(t.peer.UID)
	user.dropFreed()
	if user.contexts >= a.config.UserContexts {
		return ipc.NoMemory("user %d has %d contexts on %s, which is the limit; close some, or attach with a larger --user-contexts",
			t.peer.UID, user.contexts, a.state.Name)
	}
	slots := a.backend.slots(len(a.tenants))
	for range slots {
		a.lastSlot = (a.lastSlot + 1) % maps.Slot(slots)
		if a.lastSlot == maps.AgentSlot || a.tenants[a.lastSlot] != nil {
			continue
		}
		if err := a.chargeLocked(t, a.backend.contextCost(), "close some contexts"); err != nil {
			return err
		}
		t.slot = a.lastSlot
		user.contexts++
		return nil
	}
	return ipc.NoMemory("%s has %d contexts, which is all that a device can; close some", a.state.Name, maps.MaxContexts-1)
}

// unregister undoes register and every charge, but for what is yet to be freed.
func (a *Agent) unregister(t *tenant, releases []release) {
	a.admission.Freed()
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.tenants, t.slot)
	a.announceLeaving(t.slot)
	a.updatePort()
	if !t.peer.own {
		user := a.usage(t.peer.UID)
		user.contexts--
		user.memory -= t.memory
		for _, r := range releases {
			user.countUntilFreed(r)
		}
	}
}

// charge counts a segment's cost against a tenant's user.
func (a *Agent) charge(t *tenant, cost int) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.usage(t.peer.UID).dropFreed()
	return a.chargeLocked(t, cost, "register ordinary memory")
}

func (a *Agent) chargeLocked(t *tenant, cost int, remedy string) error {
	if t.peer.own {
		return nil
	}
	user := a.usage(t.peer.UID)
	if cost > a.config.UserMemory-user.memory {
		return ipc.NoMemory("user %d has %d MiB of memory on %s, and %d MiB more would pass the limit of %d MiB; %s, or attach with a larger --user-memory",
			t.peer.UID, user.memory>>20, a.state.Name, cost>>20, a.config.UserMemory>>20, remedy)
	}
	user.memory += cost
	t.memory += cost
	return nil
}

// refund undoes charge, once the kernel has freed the block's maps.
func (a *Agent) refund(t *tenant, block loader.Block) {
	if t.peer.own {
		return
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	user := a.usage(t.peer.UID)
	user.memory -= block.Cost
	t.memory -= block.Cost
	user.countUntilFreed(release{Block: block})
}
