package agent

import (
	"fmt"

	"github.com/xroce/xroce/maps"
)

// usage is what one user holds.
type usage struct{ connections, contexts, memory int }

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
	if user.contexts >= a.config.UserContexts {
		return fmt.Errorf("user %d has %d contexts on %s, which is the limit; close some, or attach with a larger --user-contexts",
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
	return fmt.Errorf("%s has %d contexts, which is all that a device can; close some", a.state.Name, maps.MaxContexts-1)
}

// dismiss undoes enrol and every charge.
func (a *Agent) dismiss(t *tenant) {
	a.mu.Lock()
	defer a.mu.Unlock()
	delete(a.tenants, t.slot)
	a.updatePort()
	if !t.peer.own {
		user := a.usage(t.peer.UID)
		user.contexts--
		user.memory -= t.memory
	}
}

// charge counts bytes of device memory against a tenant's user.
func (a *Agent) charge(t *tenant, bytes int) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.chargeLocked(t, bytes)
}

func (a *Agent) chargeLocked(t *tenant, bytes int) error {
	if t.peer.own {
		return nil
	}
	user := a.usage(t.peer.UID)
	if bytes > a.config.UserMemory-user.memory {
		return fmt.Errorf("user %d has %d MiB of device memory on %s, and %d MiB more would pass the limit of %d MiB; register ordinary memory, or attach with a larger --user-memory",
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
