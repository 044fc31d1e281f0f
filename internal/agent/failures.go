package agent

import (
	"slices"

	"github.com/xroce/xroce/internal/agent/describe"
	"github.com/xroce/xroce/internal/agent/history"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/maps"
)

// listFailures needs inspection.listing. It leaves keys out, since any user may read the list.
func (t *tenant) listFailures(exited bool) (found []protocol.QPFailure) {
	// An owner who has frozen the maps loses only their own entries.
	_ = t.look(func(state *maps.State) { found = describe.Context{State: state}.ListFailures() })
	holder := protocol.Holder{Interface: t.agent.name(), Context: t.slot, PID: t.peer.PID, Command: t.command}
	for i := range found {
		found[i].Holder = holder
		found[i].Exited = exited
	}
	return newest(found)
}

func newest(failures []protocol.QPFailure) []protocol.QPFailure {
	slices.SortStableFunc(failures, func(a, b protocol.QPFailure) int { return a.Time.Compare(b.Time) })
	return protocol.LastFailures(failures)
}

// keepFailures saves those of a context that is about to be freed.
func (t *tenant) keepFailures() {
	a, in := t.agent, &t.agent.inspection
	in.listing.Lock()
	defer in.listing.Unlock()
	found := t.listFailures(true)
	if len(found) == 0 || a.config.OnDemand && history.Add(a.index, found) == nil {
		return
	}
	// The order is that of closing, since a program can write any time into its records.
	in.failures = protocol.LastFailures(append(in.failures, found...))
}

func (a *Agent) failures() (all []protocol.QPFailure) {
	in := &a.inspection
	for _, c := range a.commonStatus().Contexts {
		t := a.openTenant(c.Slot)
		if t == nil {
			continue
		}
		err := t.whileAlive(func() error {
			in.listing.Lock()
			defer in.listing.Unlock()
			all = newest(append(all, t.listFailures(false)...))
			return nil
		})
		if err != nil { // It is about to join the rest.
			<-t.reclaimed
		}
	}
	in.listing.Lock()
	defer in.listing.Unlock()
	return newest(append(all, in.failures...))
}
