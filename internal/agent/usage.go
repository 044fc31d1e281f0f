package agent

import (
	"fmt"
	"slices"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

// usage is what one user holds.
type usage struct {
	connections, contexts, memory int
	// debts are still counted in contexts and memory.
	debts  []debt
	budget ipc.Budget
}

// A debt is memory that was given back to the agent, but that a process may still
// have mapped. Forgiving it then would let a user take any amount.
type debt struct {
	loader.Block
	isContext bool
}

func (u *usage) owe(d debt) {
	u.debts = append(u.debts, d)
	u.memory += d.Size
	if d.isContext {
		u.contexts++
	}
}

// settle stops counting what the kernel has freed.
func (u *usage) settle() {
	u.debts = slices.DeleteFunc(u.debts, func(d debt) bool {
		if d.Held() {
			return false
		}
		u.memory -= d.Size
		if d.isContext {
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

// enrol gives a tenant its slot and counts it against its user.
func (a *Agent) enrol(t *tenant) error {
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
	if user.settle(); user.contexts >= a.config.UserContexts {
		return ipc.NoMemory("user %d has %d contexts on %s, which is the limit; close some, or attach with a larger --user-contexts",
			t.peer.UID, user.contexts, a.state.Name)
	}
	for range maps.MaxContexts {
		a.lastSlot = (a.lastSlot + 1) % maps.Slot(maps.MaxContexts)
		if a.lastSlot == maps.AgentSlot || a.tenants[a.lastSlot] != nil {
			continue
		}
		if err := a.chargeLocked(t, maps.FirstSegmentSize); err != nil {
			return err
		}
		t.slot = a.lastSlot
		user.contexts++
		return nil
	}
	return ipc.NoMemory("%s has %d contexts, which is all that a device can; close some", a.state.Name, maps.MaxContexts-1)
}

// dismiss undoes enrol and every charge, but for the debts.
func (a *Agent) dismiss(t *tenant, debts []debt) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.tenants, t.slot)
	a.updatePort()
	if !t.peer.own {
		user := a.usage(t.peer.UID)
		user.contexts--
		user.memory -= t.memory
		for _, d := range debts {
			user.owe(d)
		}
	}
}

// charge counts bytes of device memory against a tenant's user.
func (a *Agent) charge(t *tenant, bytes int) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.usage(t.peer.UID).settle()
	return a.chargeLocked(t, bytes)
}

func (a *Agent) chargeLocked(t *tenant, bytes int) error {
	if t.peer.own {
		return nil
	}
	user := a.usage(t.peer.UID)
	if bytes > 0 && bytes > a.config.UserMemory-user.memory {
		return ipc.NoMemory("user %d has %d MiB of device memory on %s, and %d MiB more would pass the limit of %d MiB; register ordinary memory, or attach with a larger --user-memory",
			t.peer.UID, user.memory>>20, a.state.Name, bytes>>20, a.config.UserMemory>>20)
	}
	user.memory += bytes
	t.memory += bytes
	return nil
}

// refund undoes charge.
func (a *Agent) refund(t *tenant, bytes int) {
	_ = a.charge(t, -bytes) // giving back never passes the limit
}

// refundLater undoes charge once the kernel has freed the block.
func (a *Agent) refundLater(t *tenant, block loader.Block) {
	a.mu.Lock()
	defer a.mu.Unlock()
	_ = a.chargeLocked(t, -block.Size) // giving back never passes the limit
	if !t.peer.own {
		a.usage(t.peer.UID).owe(debt{Block: block})
	}
}
