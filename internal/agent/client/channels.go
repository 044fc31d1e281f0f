package client

import (
	"context"
	"fmt"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/link/shm"
	"github.com/xroce/xroce/maps"
)

// openShared returns the link to the device's other contexts.
func (c *control) openShared(own maps.Slot) (*shm.Link, error) {
	l, err := shm.New(own, c.meet)
	if err != nil {
		return nil, fmt.Errorf("open the link within the host: %w", err)
	}
	c.shared.Store(l)
	return l, nil
}

func (c *control) listenForPeers(session *Session) {
	tell := func(hear func(*shm.Link, maps.Slot)) func(maps.Slot) {
		return func(slot maps.Slot) {
			if l := c.shared.Load(); l != nil {
				hear(l, slot)
			}
		}
	}
	protocol.Invited.Handle(session.Conn, tell((*shm.Link).Invited))
	protocol.Left.Handle(session.Conn, tell((*shm.Link).Left))
}

// meet can take seconds, so unlike other calls it does not hold up a change of agent.
func (c *control) meet(ctx context.Context, peer maps.Slot) (shm.End, error) {
	side, files, err := protocol.Meet.CallForFiles(ctx, c.current().Conn, peer)
	if err != nil {
		return shm.End{}, err
	}
	if len(files) != 2 {
		ipc.CloseFiles(files)
		return shm.End{}, fmt.Errorf("the agent sent %d descriptors for a channel", len(files))
	}
	return shm.End{Memory: files[0], Bell: files[1], Second: side.Second}, nil
}
