package agent

import (
	"errors"
	"fmt"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce"
)

// openSelf opens the context in maps.AgentSlot, which owns QP1. The agent asks
// for it as any application would, over a connection to itself.
func (a *Agent) openSelf() (*gsi, error) {
	near, far, err := ipc.Pair()
	if err != nil {
		return nil, err
	}
	if err := a.admit(far, true); err != nil {
		return nil, errors.Join(err, near.Close())
	}
	session, err := client.Greet(near, a.name(), protocol.ContextSession)
	if err != nil {
		return nil, err
	}
	context, err := client.OpenOn(session)
	if err != nil {
		return nil, err
	}
	self, err := openGSI(roce.New(context))
	if err != nil {
		return nil, fmt.Errorf("open the agent's own context: %w", err)
	}
	return self, nil
}
