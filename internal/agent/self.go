package agent

import (
	"errors"
	"fmt"

	"github.com/xroce/xroce/internal/control"
	"github.com/xroce/xroce/internal/control/ipc"
	"github.com/xroce/xroce/verbs"
)

// openSelf opens the context in maps.AgentSlot, which owns QP1. The agent asks
// for it as any application would, over a connection to itself.
func (a *Agent) openSelf() (*verbs.Device, error) {
	client, server, err := ipc.Pair()
	if err != nil {
		return nil, err
	}
	if err := a.admit(server, true); err != nil {
		return nil, errors.Join(err, client.Close())
	}
	session, err := control.Greet(client, a.name(), control.ContextSession)
	if err != nil {
		return nil, err
	}
	context, err := control.OpenOn(session)
	if err != nil {
		return nil, err
	}
	device, err := verbs.NewDevice(context)
	if err != nil {
		return nil, fmt.Errorf("open the agent's own context: %w", err)
	}
	return device, nil
}
