package agent

import (
	"os"

	"github.com/xroce/xroce/internal/agent/cgroup"
	"github.com/xroce/xroce/loader"
)

// allocate runs create, which makes maps of that cost, within the memory limits
// of the tenant's cgroup. A nil MapMaker stands for this process.
func (t *tenant) allocate(cost int, create func(loader.MapMaker) error) error {
	a := t.agent
	if a.cgroups == nil || t.peer.own {
		return create(nil)
	}
	program, err := t.cgroup()
	if err != nil {
		a.warn("cannot read the limits on a program's memory", err)
		return create(nil)
	}
	grant, err := a.admission.Admit(t.alive, program, cost)
	if err != nil {
		return err
	}
	defer grant.Done()
	if grant.Payer == nil {
		return create(nil)
	}
	notJoined := func(err error) { a.warn("cannot join a program's cgroup, so the agent's pays for its memory", err) }
	procs, err := os.OpenFile(grant.Payer.Path("cgroup.procs"), os.O_WRONLY, 0)
	if err != nil {
		notJoined(err)
		return create(nil)
	}
	defer procs.Close()
	return create(func(requests []loader.MapRequest) ([]*os.File, error) {
		return makeMapsIn(t.alive, procs, requests, notJoined)
	})
}

// cgroup returns the agent's own for a process whose PID or cgroup lies outside
// the agent's namespaces.
func (t *tenant) cgroup() (cgroup.Group, error) {
	group, err := t.agent.cgroups.Of(t.peer.PID)
	if err == nil {
		return group, nil
	}
	t.agent.warn("cannot see a program's cgroup, so the agent's pays for its memory", err)
	return t.agent.cgroups.Of(os.Getpid())
}
